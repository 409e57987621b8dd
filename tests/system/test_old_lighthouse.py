"""The real lighthouse of torchft 0.2.0, which drops the member states."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from tests.harness import FOREVER, ROOT, free_port, wait_until
from tests.programs import get, running
from titan_elastic.cli import main
from titan_elastic.runtime.extension import torchft_extension

pytestmark = pytest.mark.system
# `torchft_lighthouse`, without the import of torch.
LIGHTHOUSE = "from titan_elastic.runtime.extension import torchft_extension as e; e().lighthouse_main()"


@pytest.fixture(scope="module")
def old_torchft(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchft-0.2.0")
    install = [ROOT / ".uv" / "bin" / "uv", "pip", "install", "--quiet", "--python", sys.executable, "--no-deps"]
    subprocess.run([*install, "--target", folder, "torchft==0.2.0"], check=True, timeout=300)
    return folder


@pytest.fixture
def address():
    return f"127.0.0.1:{free_port()}"


@pytest.fixture
def serve(old_torchft, address, tmp_path):
    (script := tmp_path / "torchft_lighthouse.py").write_text(LIGHTHOUSE)

    def start(*, old):
        environ = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [old_torchft, ROOT] if old else [ROOT]))}
        command = [sys.executable, script, "--bind", address, "--min_replicas", "1"]
        return running(command, tmp_path / "lighthouse.log", env=environ)

    return start


@pytest.mark.parametrize("old", [True, False])
def test_the_doctor_tells_an_old_lighthouse_from_a_good_one_and_leaves_its_job_alone(
    serve, address, old, monkeypatch, capsys
):
    monkeypatch.setenv("TORCHFT_LIGHTHOUSE", address)
    patience = timedelta(seconds=60)
    with serve(old=old), ThreadPoolExecutor() as pool:
        wait_until(lambda: get(f"http://{address}/status")[0] == 200, "the lighthouse")
        client = torchft_extension().LighthouseClient(f"http://{address}", patience)
        before = client.quorum("trainer", patience)
        doctor = pool.submit(main, ["doctor"])
        quorums = [client.quorum("trainer", patience) for _ in iter(doctor.done, True)]
        quorums.append(client.quorum("trainer", patience))
        assert {quorum.quorum_id for quorum in quorums} == {before.quorum_id}
        assert get(f"http://{address}/status")[1].partition("Heartbeats")[2].count("<li") == 1
    line = next(line for line in capsys.readouterr().out.splitlines() if "Lighthouse:" in line)
    if old:
        assert doctor.result() == 1
        assert line.startswith("PROBLEM") and "too old" in line and "titan-elastic lighthouse" in line
    else:
        assert (doctor.result(), line) == (0, f"ok       Lighthouse: {address} answers")


def test_a_replica_says_that_its_lighthouse_is_too_old(serve, address, new_job):
    job = new_job(size=1, ranks=2, lighthouse=address)
    with serve(old=True):
        replica = job.start()
        assert replica.wait() == 2
    assert f"error: Replica 0 cannot join: the lighthouse at {address} is too old" in replica.output
    assert "titan-elastic lighthouse" in replica.output and "Traceback" not in replica.output
    assert job.outcome() == ["fatal", "bad_input"]


def test_a_job_outlasts_an_old_lighthouse_that_takes_the_place_of_its_own(serve, address, new_job):
    job = new_job(size=1, lighthouse=address, settings={"training.steps": FOREVER})
    with serve(old=False):
        job.start()
        job.wait_for_members([0])
    with serve(old=True):
        job.wait_for("run.warning", message=lambda message: "too old" in message)
    with serve(old=False):
        job.wait_for_members([0])
        job.stop()
    job.assert_valid()
