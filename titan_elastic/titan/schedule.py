"""Changes the peak and the length of the learning rate's schedule while a trainer runs."""

from typing import Any

from titan_elastic.titan import upstream


class Schedule:
    """After a change, the rates are those of a trainer that was built with the new values."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._peaks = [float(group["initial_lr"]) for group in self._groups()]
        self._now = max(self._peaks), engine.config.training.steps

    def change(self, peak: float, steps: int) -> None:
        """`peak` is the highest of the groups' rates. The others keep their ratio to it."""
        if (peak, steps) == self._now:
            return
        self._now, highest = (peak, steps), max(self._peaks)
        for group, own in zip(self._groups(), self._peaks, strict=True):
            group["initial_lr"] = peak if own == highest else peak * own / highest
        optim, config = self._engine.optim, self._engine.config
        config.training.steps, step = steps, optim.lr_schedulers.state_dict()["last_epoch"]
        optim.lr_schedulers = config.optim.lr_scheduler.build(optimizers=optim.optimizers, training_steps=steps)
        upstream.follow_schedule(optim.lr_schedulers, step)

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._engine.optim.optimizers for group in optimizer.param_groups]
