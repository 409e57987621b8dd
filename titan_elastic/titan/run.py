"""Builds the trainer and runs it until it stops."""

import logging
import re
import warnings
from typing import NoReturn

from torchtitan.observability import structured_logger
from torchtitan.observability.logging import init_logger

from titan_elastic.config.schema import Settings
from titan_elastic.job.background import brief
from titan_elastic.job.data_waits import Patience
from titan_elastic.job.process import DATA_WEIGHTS, Enter
from titan_elastic.protocol.exits import Stop
from titan_elastic.runtime import nccl
from titan_elastic.runtime.ranks import SiblingLost
from titan_elastic.titan import arithmetic
from titan_elastic.titan.metrics import name_wandb_run
from titan_elastic.titan.recipe import prepare_launch

logger = logging.getLogger(__name__)
_TIMED_OUT = re.compile(r"timed out|timeout", re.IGNORECASE)


def train(settings: Settings, enter: Enter, patience: Patience) -> NoReturn:
    """Trains until Stop, or an error, is raised. `enter` joins the job, once the input is sound."""
    init_logger()
    logging.captureWarnings(True)
    for name in ("torchft", "torchft_quorums", "torchft_errors", "torchtitan.config.configurable"):
        logging.getLogger(name).setLevel(logging.ERROR)  # They say nothing that the history does not.
    warnings.filterwarnings("ignore", "torch.distributed is disabled")  # DCP, for a replica of one rank.
    structured_logger.init_structured_logger(source="training", output_dir=settings.job.dump_folder, enable=False)
    warnings.filterwarnings("ignore", "To get the last learning rate")  # TorchTitan, loading a schedule.
    config = prepare_launch(settings, patience)
    corpus = config.dataloader.corpus
    process = enter({DATA_WEIGHTS: corpus.weights}, corpus.signature)
    if settings.job.description:
        logger.info("Job: %s", settings.job.description)
    if settings.model.assets is None:
        logger.info("model.hf_assets_path is not set, so the tokens are bytes")
    if settings.metrics.enable_wandb and settings.fault_tolerance.enable:
        rank = process.rank if settings.metrics.save_for_all_ranks else None
        name_wandb_run(process.folder.name, process.location.folder, process.replica, rank)
    nccl.prepare_process(settings.fault_tolerance)
    arithmetic.choose_threads(settings)
    trainer = None
    try:
        trainer = config.build(process=process)
        trainer.train()
    except Stop:
        if trainer:
            trainer.leave()
            trainer.summarize_data()
        raise
    except RuntimeError as error:
        if isinstance(error, SiblingLost) or not _TIMED_OUT.search(str(error)):
            raise
        setting = "comm.train_timeout_seconds" if trainer and trainer.has_committed else "comm.init_timeout_seconds"
        raise SiblingLost(f"Another rank of this replica did not answer within {setting}: {brief(error)}") from error
    finally:
        if trainer:
            trainer.leave()
            trainer.metrics_processor.close()
    raise AssertionError("training ends by raising Stop")
