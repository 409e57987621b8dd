"""A rank does not join from a host that is at fault. No GPU is used: a file stands in for its device node."""

import shlex
import sys

import pytest

from tests.harness import NO_CHECKPOINTS

SHORT = NO_CHECKPOINTS | {"training.steps": 2}


def has_a_gpu_node(root):
    from titan_elastic.launch import hardware

    (root / "dev").mkdir(parents=True, exist_ok=True)
    (root / "dev" / "nvidia0").touch()
    hardware.ROOT = root


def miscomputes(rank):
    """One element of each of that rank's products is off by one."""
    import os

    import torch

    def matmul(left, right, original=torch.matmul):
        product = original(left, right)
        product[3, 5] += os.environ["RANK"] == str(rank)
        return product

    torch.matmul = matmul


def test_a_host_whose_gpu_torch_cannot_use_trains_on_the_cpu_only_if_asked(new_job, tmp_path):
    job = new_job(settings=SHORT, hooks=[(has_a_gpu_node, tmp_path / "root")])
    replica = job.start(environ={"CUDA_VISIBLE_DEVICES": "NoDevFiles"})
    assert replica.wait() == 1 and "dev/nvidia0" in replica.output and "Traceback" not in replica.output
    assert job.outcome() == ["failed", "host_fault"] and not job.events("replica.started")
    job.run().assert_valid()


def test_a_wrong_product_is_the_fault_of_its_host_alone_and_is_not_restarted(new_job):
    job = new_job(ranks=2, settings=SHORT | {"resilience.inprocess_restart": True}, hooks=[(miscomputes, 1)])
    first = job.start(only=[0], environ={"LOCAL_WORLD_SIZE": "1"})
    second = job.start(
        only=[1], environ={"LOCAL_WORLD_SIZE": "1", "LOCAL_RANK": "0", "MASTER_PORT": first.environ["MASTER_PORT"]}
    )
    assert (first.wait(), second.wait()) == (1, 1) and "wrong product of two matrices" in second.output
    reasons = [
        "host_fault" in (job.scratch / f"report-0-{host.processes[0].pid}").read_text() for host in (first, second)
    ]
    assert reasons == [False, True] and job.outcome() == ["failed", "host_fault"]
    assert not job.events("replica.restarted") and not job.events("replica.started")


@pytest.mark.parametrize("code", [3, pytest.param(0, marks=pytest.mark.soak)])
def test_the_sites_hook_runs_once_on_a_host(new_job, tmp_path, code):
    program = f"print('ECC errors', file=open({str(tmp_path / 'calls')!r}, 'a')); raise SystemExit({code})"
    command = shlex.join([sys.executable, "-c", program])
    job = new_job(ranks=2, settings=SHORT | {"resilience.health_check_command": command})
    assert job.start().wait() == bool(code)
    assert job.outcome()[1] == ("host_fault" if code else "finished")
    assert (tmp_path / "calls").read_text() == "ECC errors\n"
