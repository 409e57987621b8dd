"""The product of matrices with which a rank checks its device. Here that is the CPU."""

import threading

import pytest
import torch

from tests.harness import DEMO, PATIENCE
from titan_elastic.launch import hardware
from titan_elastic.launch.doctor import examine_setup
from titan_elastic.titan import devices
from titan_elastic.titan.devices import trouble_with_device


def test_a_sound_device_passes_in_bfloat16_too_and_the_runs_random_numbers_stay(monkeypatch):
    before, matmul = torch.get_rng_state(), torch.matmul
    assert trouble_with_device(PATIENCE) is None
    monkeypatch.setattr(torch, "matmul", lambda left, right: matmul(left.bfloat16(), right.bfloat16()))
    assert trouble_with_device(PATIENCE) is None
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("error", [1, -64, 0.001, float("nan"), float("inf")])
def test_one_wrong_element_is_found(monkeypatch, error):
    def matmul(left, right, original=torch.matmul):
        product = original(left, right)
        product[-1, 7] += error
        return product

    monkeypatch.setattr(torch, "matmul", matmul)
    assert "wrong product" in trouble_with_device(PATIENCE)


def test_a_device_that_fails_or_hangs_is_named(monkeypatch):
    def fail(*_):
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")

    monkeypatch.setattr(torch, "matmul", fail)
    assert "cpu cannot multiply two matrices: RuntimeError: CUDA error" in trouble_with_device(PATIENCE)
    over = threading.Event()
    monkeypatch.setattr(torch, "matmul", lambda *_: over.wait() and fail())
    assert "did not multiply" in trouble_with_device(0.01)
    over.set()


def test_the_doctor_runs_the_checks_of_a_host(tmp_path, monkeypatch, capsys):
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev" / "nvidia0").touch()
    monkeypatch.setattr(hardware, "ROOT", tmp_path)
    monkeypatch.setenv("LOCAL_RANK", "0")
    arguments = [f"--job.config_file={DEMO}", f"--job.dump_folder={tmp_path / 'run'}"]
    assert examine_setup([*arguments, "--resilience.health_check_command=true"]) == 0, capsys.readouterr().out
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert examine_setup([*arguments, "--resilience.health_check_command=false"]) == 1
    output = capsys.readouterr().out
    assert "PROBLEM  Host" in output and "PROBLEM  Devices: There is a GPU" in output
    monkeypatch.setattr(devices, "gpu_names", lambda: ["stand-in"] * 2)
    assert examine_setup([]) == 0 and "2 x stand-in" in capsys.readouterr().out
    monkeypatch.setattr(torch, "matmul", lambda left, right: left @ right + 1)
    assert examine_setup([]) == 1 and "wrong product" in capsys.readouterr().out
