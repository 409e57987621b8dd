import functools
import os
import subprocess
import sys

import pytest

from tests.conftest import CALLERS_DEVICES


@functools.cache
def gpu_name():
    """Asks another process, since this one hides the GPUs. Empty where there is none."""
    if not any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg"))):
        return ""
    program = "import torch; torch.cuda.is_available() and print(torch.cuda.get_device_name())"
    command = [sys.executable, "-c", program]
    name = subprocess.check_output(command, env=os.environ | CALLERS_DEVICES, text=True).strip()
    if not name and os.path.exists("/dev/nvidiactl") and CALLERS_DEVICES["CUDA_VISIBLE_DEVICES"]:
        raise pytest.UsageError("torch cannot use this machine's GPU. For the CPU, set CUDA_VISIBLE_DEVICES to nothing")
    return name


def pytest_report_header():
    return f"tests/device: on {gpu_name() or 'the CPU, since torch finds no GPU'}"


@pytest.fixture(params=["gloo", "nccl"])
def backend(request):
    if request.param == "nccl" and not gpu_name():
        pytest.skip("NCCL needs a GPU")
    return request.param
