"""TorchTitan's validator, on the job's model, under the monitor, and with its result in the history.

All members validate at the same step, so an error that ended one would end them all, with the steps since the last
save. A validation that fails is therefore skipped.
"""

import logging
from dataclasses import dataclass
from typing import Any

from torchtitan.components.validator import Validator

from titan_elastic.history import events
from titan_elastic.job.background import brief
from titan_elastic.job.process import Process
from titan_elastic.protocol.intervals import crosses
from titan_elastic.runtime.ranks import Ranks, SiblingLost
from titan_elastic.titan import upstream
from titan_elastic.titan.data.held_out import HeldOut, NoValidation
from titan_elastic.titan.state import TrainingState

logger = logging.getLogger(__name__)
FILE_WAIT_SECONDS = 10.0
REMOTE_WAIT_SECONDS = 30.0
"""The longest wait for one held-out batch: from `validation.dataset_path`, and from data that may be remote."""


class MonitoredValidator(Validator):
    @dataclass(kw_only=True, slots=True)
    class Config(Validator.Config):
        length: int | None = None
        tokens: int | None = None
        """`length` is that of a sequence, and `tokens` are those in a batch. Unset, both are as in training."""

    previous = 0
    """The step before the last commit."""

    def watch(self, process: Process, state: TrainingState, ranks: Ranks, *, has_loss: bool) -> None:
        self._process, self._state, self._ranks = process, state, ranks
        self.seq_len: int = self.config.length or self.seq_len
        self.num_tokens_per_microbatch: int = self.config.tokens or self.num_tokens_per_microbatch
        seconds = FILE_WAIT_SECONDS if process.settings.validation.dataset_path else REMOTE_WAIT_SECONDS
        self.dl_config: HeldOut = HeldOut(self.dl_config, seconds, process, ranks)
        log = self.metrics_processor.log_validation

        def log_validation(loss: float, step: int, **more: Any) -> None:
            log(loss=loss, step=step, **more)
            if has_loss:
                process.history.emit(events.VALIDATION_FINISHED, loss=loss, lineage=state.progress.lineage)

        self.metrics_processor.log_validation = log_validation

    def should_validate(self, step: int) -> bool:
        return not self.previous or crosses(self.previous, step, self.config.freq)

    def validate(self, model_parts: list[Any], step: int) -> None:
        """Validates, or warns that it could not. A collective of all ranks."""
        with self._process.monitor.section("validation"):
            with self._state.shared_model():
                problem = self._attempt(model_parts, step)
            self._state.rewind_random_state()
            if (problem := self._ranks.first(problem)) and self._ranks.leads:
                message = f"The validation at step {step} has no result, since {problem}"
                logger.warning(message)
                self._process.history.emit(events.RUN_WARNING, message=message)
        if not problem:
            self._process.monitor.validated()

    def _attempt(self, model_parts: list[Any], step: int) -> str | None:
        """Runs TorchTitan's validation, which puts the model back into training mode. Says what went wrong."""
        try:
            super().validate(model_parts, step)
        except NoValidation as error:
            return f"its data cannot be had: {error}"
        except SiblingLost:
            raise
        except Exception as error:
            if isinstance(error, ValueError) and upstream.is_empty_validation(error):
                return "its batches hold no counted label. Raise validation.steps, or give it more data"
            logger.exception("The validation failed")
            return f"it failed: {brief(error)}"
        finally:
            self.dl_config.rewind()
        return None
