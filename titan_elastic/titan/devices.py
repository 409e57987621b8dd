"""Checks that this rank's device computes. It runs in the trainer's own process, right before that takes the device."""

import contextlib
import os
import signal

import torch
from torchtitan.tools import utils

from titan_elastic.job.background import brief, in_background
from titan_elastic.job.known_inputs import Missing
from titan_elastic.job.signals import die_with_parent
from titan_elastic.titan import ON_CPU

_SIZE = 512
_TERMS = 256
"""A sum of this many terms of -1, 0 or 1 is exact even in bfloat16, in any order."""


def trouble_with_device(seconds: float, *, deterministic: bool = False) -> str | None:
    """Multiplies matrices on this rank's device, and says what went wrong. Raises Missing if the rank has no device."""
    if deterministic:  # TorchTitan sets this later, and it has to precede the first product.
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    try:
        device = utils.get_local_device()
    except ValueError as error:
        raise Missing(f"There are more ranks than devices: {error}") from None
    try:
        wrong = in_background(lambda: _wrong_types(device), "device-check").result(seconds)
    except TimeoutError:
        return f"{device} did not multiply two matrices within {seconds:g} s, half of comm.init_timeout_seconds"
    except RuntimeError as error:
        return f"{device} cannot multiply two matrices: {brief(error)}"
    return f"{device} gives a wrong product of two matrices, in {' and '.join(wrong)}" if wrong else None


def fork_can_use_device(seconds: float) -> bool:
    """Tries this rank's device in a fork, which leaves this process as it was.

    A fork cannot use the device once its parent has started CUDA or HIP, as an import or a recipe may have done. It
    then raises, crashes or hangs.
    """
    if ON_CPU:
        return True
    parent = os.getpid()
    if not (child := os.fork()):
        works = False
        try:
            die_with_parent(parent, signal.SIGKILL)
            works = trouble_with_device(seconds) is None
        except Missing:
            works = True  # No other way to start would find a device. The trainer says so.
        finally:
            os._exit(0 if works else 1)
    ended = in_background(lambda: os.waitpid(child, 0)[1], "fork-check")
    try:
        return ended.result(seconds) == 0
    except TimeoutError:
        with contextlib.suppress(ProcessLookupError):
            os.kill(child, signal.SIGKILL)
        return False


def gpu_names() -> list[str]:
    """Names each device that torch sees. Raises Missing if the driver fails."""
    try:
        count = 0 if ON_CPU else utils.device_module.device_count()
        return [utils.device_module.get_device_name(index) for index in range(count)]
    except RuntimeError as error:
        raise Missing(f"torch cannot use the GPUs: {brief(error)}") from None


def why_no_gpu() -> str:
    """Says what is known of the reason why torch uses no GPU."""
    made_for = f"ROCm {torch.version.hip}" if torch.version.hip else torch.version.cuda and f"CUDA {torch.version.cuda}"
    return f"torch {torch.__version__}, which is built for {made_for or 'the CPU alone'}, can use none"


def _wrong_types(device: torch.device) -> list[str]:
    """Checks each product as Freivalds does, with integers on the CPU, so that no matrix kernel vouches for itself."""
    types = [torch.float32]
    if not ON_CPU:
        utils.device_module.set_device(device)  # Else this thread would open a context on the first GPU.
        types += [torch.bfloat16] if device.type == "cuda" and torch.cuda.is_bf16_supported() else []
    generator = torch.Generator().manual_seed(0)  # Its own, so that the run's random numbers stay as they are.
    left, right = (torch.randint(-1, 2, shape, generator=generator) for shape in ((_SIZE, _TERMS), (_TERMS, _SIZE)))
    weights = torch.randint(1, 1 << 20, (_SIZE,), generator=generator)
    expected = (left * (right * weights).sum(1)).sum(1)

    def is_right(dtype: torch.dtype) -> bool:
        product = torch.matmul(left.to(device, dtype), right.to(device, dtype)).cpu().float()
        return torch.equal(product, product.round().clamp(-_TERMS, _TERMS)) and torch.equal(
            (product.long() * weights).sum(1), expected
        )

    return [str(dtype).removeprefix("torch.") for dtype in types if not is_right(dtype)]
