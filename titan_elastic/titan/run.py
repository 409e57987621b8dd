"""Builds the trainer and runs it until it stops."""

import logging
import sys
import warnings
from collections.abc import Callable

from torchtitan.observability import structured_logger
from torchtitan.observability.logging import init_logger

from titan_elastic.config.schema import Settings
from titan_elastic.job.process import Process
from titan_elastic.policy.exits import Stop
from titan_elastic.titan.recipe import build_config

logger = logging.getLogger(__name__)


def train(settings: Settings, enter: Callable[[str], Process]) -> None:
    """Ends by raising Stop, or an error. `enter` joins the job, given the data's identity, once the input is sound."""
    init_logger()
    logging.captureWarnings(True)
    for name in ("torchft", "torchft_quorums", "torchft_errors", "torchtitan.config.configurable"):
        logging.getLogger(name).setLevel(logging.ERROR)  # They say nothing that the history does not.
    warnings.filterwarnings("ignore", "torch.distributed is disabled")  # DCP, for a replica of one rank.
    structured_logger.init_structured_logger(source="training", output_dir=settings.job.dump_folder, enable=False)
    config = build_config(settings)
    process = enter(config.dataloader.source.identity)
    if settings.job.description:
        logger.info("Job: %s", settings.job.description)
    if settings.model.hf_assets_path is None:
        logger.info("model.hf_assets_path is not set, so the tokens are bytes")
    trainer = config.build(process=process)
    try:
        trainer.train()
    except Stop:
        trainer.leave()
        trainer.summarize_data()
        raise
    finally:
        trainer.leave()
        trainer.metrics_processor.close()
        sys.stdout.flush()
