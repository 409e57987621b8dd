"""What this plugin knows of TorchTitan's insides. tests/contract/test_torchtitan.py fails when any of it moves."""

import contextlib
import functools
import json
import logging
import pickle
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from torchtitan.components.optim import ema
from torchtitan.distributed.cuda_graph import NUM_CUDA_GRAPH_WARMUP_STEPS
from torchtitan.models.base.model import BaseModel
from torchtitan.models.base.module import Module
from torchtitan.models.common.aux_loss import AuxLoss
from torchtitan.models.common.decoder import Decoder
from torchtitan.observability import metrics

_PICKLED = "__hugging_face__"
_SLICES = "remainder_slices"
Around = Callable[[Any, Callable[[], None]], None]
"""Is given what TorchTitan is about to initialise, and the call that does it."""


def loader_position(loader: Any) -> Any:
    """Says where a one-rank GrainDataLoader stands, as JSON."""
    return _without_pickles(loader.state_dict()["dp_rank_0"])


def seek_loader(loader: Any, position: Any) -> None:
    loader.load_state_dict({"version": 1, "dp_world_size": 1, "dp_rank_0": _with_pickles(position)})


def iterator_position(iterator: Any) -> Any:
    """Says where a Grain iterator stands, as JSON. A loader's position is that of its dataset's iterator."""
    return _without_pickles(iterator.get_state())


def seek_iterator(iterator: Any, position: Any) -> None:
    iterator.set_state(_with_pickles(position))


def epochs_behind(position: Any, samples_in_stream: int | None) -> float:
    """Says how far into its data a position is. A streaming source counts only whole epochs."""
    if samples_in_stream:
        return float(_find(position, "next_index") or 0) / samples_in_stream
    return float(_find(position, "epoch") or 0)


def follow_schedule(lr_schedulers: Any, step: int) -> None:
    """Moves the schedule to `step`, and sets the optimizer's rate, which loading a schedule leaves as it was."""
    lr_schedulers.load_state_dict({"last_epoch": step})
    for scheduler in lr_schedulers:
        for group, rate in zip(scheduler.optimizer.param_groups, scheduler.get_last_lr(), strict=True):
            group["lr"] = rate


def restart_metrics_window(metrics_processor: Any) -> None:
    """Starts the metrics' window again.

    The window's length is taken from step numbers, which jump when state is loaded.
    """
    metrics_processor.step_last_log = None


def is_empty_validation(error: ValueError) -> bool:
    """Says whether the validator found no batch, or no counted label. It has no exception type for that."""
    return str(error).startswith(("Validation ran zero batches", "Validation ran on zero valid tokens"))


@contextlib.contextmanager
def undated_metrics_folder() -> Iterator[None]:
    """Keeps the date out of the metrics folder's name.

    TorchTitan opens a folder for each minute in which a trainer starts, and TensorBoard a series for each folder.
    """
    clock = metrics.datetime
    metrics.datetime = SimpleNamespace(now=lambda: SimpleNamespace(strftime=lambda _: ""))
    try:
        yield
    finally:
        metrics.datetime = clock


@contextlib.contextmanager
def metric_loggers(tensorboard: type, wandb: type) -> Iterator[None]:
    """Has TorchTitan build its TensorBoard and W&B loggers from these classes."""
    own = metrics.TensorBoardLogger, metrics.WandBLogger
    metrics.TensorBoardLogger, metrics.WandBLogger = tensorboard, wandb
    try:
        yield
    finally:
        metrics.TensorBoardLogger, metrics.WandBLogger = own


def logged_figures(logged: dict[str, Any]) -> tuple[float, float | None]:
    """Gives the gradient norm and the MFU, as a share, of a step's metrics. A quantised model has no MFU."""
    return logged["grad_norm"], logged["mfu(%)"] / 100 if "mfu(%)" in logged else None


def ending_step_line(ending: str) -> contextlib.AbstractContextManager[None]:
    """Gives a context in which the line that TorchTitan logs for a step gets an ending."""

    def extend(record: logging.LogRecord) -> bool:
        if "step: " in str(record.msg):
            record.msg = f"{record.msg}{ending}"
        return True

    return _replaced(metrics.logger, "filters", [*metrics.logger.filters, extend])


def no_word_of_first_step() -> contextlib.AbstractContextManager[None]:
    """Gives a context in which `Trainer.train` does not name its first step. It does so before any load or heal."""

    def is_other(record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith("Training starts at step")

    logger = logging.getLogger("torchtitan.trainer")
    return _replaced(logger, "filters", [*logger.filters, is_other])


def routing_counts(modules: list[Any]) -> list[Any]:
    """Gives the counts that forward passes add to, and that hooks on the optimizer turn into the experts' bias."""
    counts = [m.router.tokens_per_expert_E for m in modules if getattr(m, "load_balance_coeff", None) is not None]
    return counts + [m.required_bias_histogram_EB for m in modules if hasattr(m, "required_bias_histogram_EB")]


def largest_logits(modules: list[Any]) -> list[list[Any]]:
    """Gives the lists that forward passes append to. A hook on the optimizer scales the attention's weights by them."""
    return [m.max_attention_logits_H for m in modules if hasattr(m, "max_attention_logits_H")]


def records_logits(attention_config: Any) -> bool:
    """Says whether an attention's forward pass appends to one of those lists. The class is not imported for this."""
    return any(kind.__qualname__ == "QKClipFlexInnerAttention.Config" for kind in type(attention_config).__mro__)


def captures_passes(engine: Any) -> bool:
    """Says whether the engine replays its passes from a CUDA graph, in which no hook runs."""
    return bool(engine._forward_backward_cuda_graph_enabled)


def steps_until_warm(engine: Any) -> int:
    """Counts a process's slow steps. A CUDA graph is captured after some that run without it."""
    return 1 + (NUM_CUDA_GRAPH_WARMUP_STEPS if captures_passes(engine) else 0)


def free_gradients(engine: Any) -> None:
    """Does as the engine does before its passes. A graph of one microbatch adds to gradients that must stay."""
    engine.optim.zero_grad(set_to_none=not engine._cuda_graph_per_microbatch_group_enabled)


def update_without_step(optim: Any, loss: Any) -> None:
    """Clips the gradients and checks the numbers, with their collectives. No optimizer, hook or schedule runs."""
    with _replaced(optim, "optimizers", SimpleNamespace(step=lambda: None)):
        optim._update(loss)


def clip_gradients(optim: Any) -> Any:
    """Does the first part of `optim.step`, and gives the norm. A collective of all ranks."""
    arguments = (optim.parameters, optim.config.max_norm)
    return optim.gradient_clipper.clip_grad_norm_(*arguments, parallelism_context=optim.parallelism_context)


def clip_ahead_of_step(optim: Any) -> None:
    """Clips the gradients, and has the next `optim.step` leave that out."""
    norm, clipper = clip_gradients(optim), optim.gradient_clipper

    def once(*_: Any, **__: Any) -> Any:
        optim.gradient_clipper = clipper
        return norm

    optim.gradient_clipper = SimpleNamespace(clip_grad_norm_=once)


def step_optimizers(optim: Any, step: int) -> None:
    """Does the rest of `optim.step`, with its hooks, and with no check of the loss."""
    optim.optimizers.step()
    optim.lr_schedulers.step()
    if optim.ema is not None:
        optim.ema.step(step)


def no_warning_from_averages() -> contextlib.AbstractContextManager[None]:
    return _replaced(ema.logger, "disabled", True)


def around_model_init(around: Around) -> contextlib.AbstractContextManager[None]:
    """Gives a context in which `around` stands between the engine and each part of the model that it initialises."""
    own = BaseModel.init_weights

    def init_weights(model: Any, **arguments: Any) -> None:
        around(model, functools.partial(own, model, **arguments))

    return _replaced(BaseModel, "init_weights", init_weights)


def around_parameter_init(around: Around) -> contextlib.AbstractContextManager[None]:
    """Gives a context in which `around` stands between a module and each parameter that it initialises."""
    own = Module._init_param

    def init_param(module: Any, name: str, parameter: Any) -> None:
        around(parameter, functools.partial(own, module, name, parameter))

    return _replaced(Module, "_init_param", init_param)


def initialises_each_parameter_alone(model: Any) -> bool:
    """Says whether a model leaves its parameters to their `param_init`. Code of its own may read or change them."""
    modules = [module for module in model.modules() if isinstance(module, Module)]
    return type(model).init_weights is BaseModel.init_weights and all(
        type(module).init_states in (Module.init_states, Decoder.init_states)
        and type(module)._init_self_parameters is Module._init_self_parameters
        and type(module)._init_param is Module._init_param
        and (module._param_init is not None or not hasattr(module, "reset_parameters"))
        for module in modules
    )


def auxiliary_loss_resets(modules: list[Any]) -> list[Callable[[], None]]:
    """Gives the calls that reset the auxiliary losses.

    Some of these losses count over the passes of a step, and that count is in their gradient.
    """
    return [reset for m in modules if isinstance(m, AuxLoss) for reset in (m.instance_acc.zero_, m._reset_accumulators)]


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    own = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, own)


def _without_pickles(state: Any) -> Any:
    """Converts a loader's state to JSON's types.

    A Hugging Face stream's state comes pickled. Only bytes that this process made are ever unpickled.
    """
    if isinstance(state, bytes):
        return {_PICKLED: json.loads(json.dumps(pickle.loads(state), default=int))}
    if isinstance(state, dict):
        return {key: _without_pickles(value) for key, value in state.items()}
    if isinstance(state, list | tuple):
        return [_without_pickles(item) for item in state]
    return state.item() if hasattr(state, "item") else state


def _with_pickles(state: Any) -> Any:
    if isinstance(state, dict) and _SLICES in state:
        # Grain compares these with a tuple. As lists, they make it drop a document.
        state = state | {_SLICES: {feature: tuple(ends) for feature, ends in state[_SLICES].items()}}
    if isinstance(state, dict):
        return pickle.dumps(state[_PICKLED]) if _PICKLED in state else {k: _with_pickles(v) for k, v in state.items()}
    return [_with_pickles(item) for item in state] if isinstance(state, list) else state


def _find(state: Any, key: str) -> Any:
    if not isinstance(state, dict):
        return None
    if key in state:
        return state[key]
    return next((found for value in state.values() if (found := _find(value, key)) is not None), None)
