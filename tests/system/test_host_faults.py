"""A host that lacks a mount, or the way to its peers, on real mounts and in network namespaces."""

import contextlib
import os
import subprocess
import threading
from types import SimpleNamespace

import pytest

from tests.harness import DEMO, PATIENCE, ROOT, flags
from tests.launching import BIN
from tests.programs import need
from titan_elastic import spool
from titan_elastic.config import environment
from titan_elastic.config.schema import Settings
from titan_elastic.job.known_inputs import Missing
from titan_elastic.job.roster import Entry, Roster
from titan_elastic.launch import health

pytestmark = pytest.mark.system


@contextlib.contextmanager
def mounted(disk, point):
    for folder in (disk, point):
        folder.mkdir(exist_ok=True)
    subprocess.run([need("mount", root=True), "--bind", disk, point], check=True)
    try:
        yield
    finally:
        subprocess.run([need("umount"), "--lazy", point], check=True)


def replica(settings, prefix=(), **environ):
    command = [*prefix, BIN / "titan-elastic", "replica", f"--job.config_file={DEMO}", *flags(settings)]
    return subprocess.run(command, env=os.environ | environ, cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE)


@pytest.mark.parametrize("key", ["job.dump_folder", "checkpoint.folder"])
def test_a_run_does_not_start_again_below_a_mount_that_is_missing(new_job, tmp_path, key):
    disk, point = tmp_path / "disk", tmp_path / "point"
    job, settings = new_job(), {"job.dump_folder": tmp_path / "run", key: point / "run", "training.steps": 2}
    with mounted(disk, point):
        job.start(settings=settings).finish()
    settings["training.steps"] = 3
    # The run folder knows its checkpoints' mount on any host. Only the user's home knows the run folder's.
    home = {"XDG_STATE_HOME": str(tmp_path / "another home")} if key == "checkpoint.folder" else {}
    rank, host = job.start(settings=settings, environ=home), replica(settings, **home)
    assert (rank.wait(), host.returncode) == (1, 1)
    assert all(f"nothing is mounted at {point}" in output for output in (rank.output, host.stderr))
    assert not list(point.iterdir())


def test_storage_that_refuses_a_write_is_found_and_storage_that_fails_is_left_to_the_ranks(mount):
    storage = mount()
    settings = Settings().replace("job", dump_folder=str(storage.path / "run"))
    for trouble in ("", "EIO", "ENOSPC", "short"):
        with storage.failing(trouble):
            health.check_storage(settings)
    for path in storage.behind.iterdir():
        path.unlink()
    subprocess.run([need("chattr"), "+i", storage.behind], check=True)
    try:
        with pytest.raises(Missing, match="no file can be written"):
            health.check_storage(settings)
    finally:
        subprocess.run([need("chattr"), "-i", storage.behind], check=True)


@pytest.mark.parametrize(
    ("cut", "live", "faulty"),
    [
        (2, 2, True),
        *(pytest.param(*case, marks=pytest.mark.soak) for case in [(1, 2, False), (2, 1, False)]),
    ],
    ids=["cut from both", "cut from one", "one is dead"],
)
def test_a_host_is_at_fault_if_it_reaches_none_of_several_replicas_that_train(network, tmp_path, cut, live, faulty):
    me, *peers = (network.add(name) for name in ("me", "a", "b"))
    me.block(*(f"ip saddr {peer.address}" for peer in peers[:cut]))
    server, over = SimpleNamespace(handlers={}, is_closed=True), threading.Event()
    rosters = [
        Roster(tmp_path, Entry(replica=n, incarnation="x", door=f"{peer.address}:9", started=0, settings={}), server)
        for n, peer in enumerate(peers, 1)
    ]

    def train():
        for step in range(10**6):
            for roster in rosters[:live]:
                roster.record(0, step)
            if over.wait(0.1):
                return

    assert spool.flush(PATIENCE)
    (steps := threading.Thread(target=train)).start()
    settings = {"job.dump_folder": tmp_path, "fault_tolerance.enable": True, "resilience.health_check_command": "false"}
    try:
        done = replica(settings, me.prefix, **{environment.LIGHTHOUSE: f"http://{me.address}:29510"})
    finally:
        over.set()
        steps.join()
    assert done.returncode == 1
    assert ("reaches none of the replicas" if faulty else "health_check_command") in done.stderr
