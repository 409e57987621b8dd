"""Replicas that share no file system, and a shared one that loses files or has no hard links."""

import contextlib
import json
import shutil
import subprocess

import pytest

from tests.harness import FOREVER, semi_sync, wait_until
from tests.launching import BIN
from tests.s3 import S3
from titan_elastic.history.verify import examine

pytestmark = pytest.mark.system
SECRET = {"TITAN_ELASTIC_SECRET": "the secret of this one job"}
AS_USERS_RUN = {
    "training.steps": FOREVER,
    "checkpoint.interval": 25,
    "checkpoint.async_mode": "async",
    "fault_tolerance.digest_interval": 100,
    "resilience.inprocess_restart": True,
    "resilience.enable_ft_package": True,
}


class Sites:
    """Each site is a `Job` with a folder of its own, and all use the first one's lighthouse."""

    def __init__(self, new_job, settings=None, environ=None):
        self._new_job, self._settings = new_job, AS_USERS_RUN | (settings or {})
        self._environ = SECRET | (environ or {})
        self.all = []

    def add(self):
        lighthouse = self.all[0].address if self.all else None
        self.all.append(self._new_job(f"site-{len(self.all)}", size=2, settings=self._settings, lighthouse=lighthouse))
        return self.all[-1]

    def start(self, site, replica, **options):
        return site.start(replica, environ=self._environ, **options)

    def command(self, name, *more):
        folders = [site.folder for site in self.all]
        return subprocess.run([BIN / "titan-elastic", name, *folders, *more], capture_output=True, text=True)


def job_of(site):
    return (site.folder / "job" / "id").read_text()


def test_own_disks_each_get_the_checkpoints_and_a_total_loss_resumes_from_the_newest(new_job):
    sites = Sites(new_job)
    first, second = sites.add(), sites.add()
    replicas = [sites.start(first, 0), sites.start(second, 1)]
    copies = [site.wait_for("checkpoint.saved", step=25) for site in (first, second)]
    assert copies[0]["digest"] == copies[1]["digest"] and copies[0]["directory"] != copies[1]["directory"]
    assert job_of(first) == job_of(second)
    replicas[0].kill()
    second.wait_for("checkpoint.saved", step=lambda step: step > max(first.checkpoints()))
    replicas[1].kill()
    whole = max(event["step"] for event in second.events("checkpoint.saved"))

    sites.start(first, 0), sites.start(second, 1)
    first.wait_for_members([0, 1])
    (loaded,) = second.events("checkpoint.loaded")
    assert loaded["step"] >= whole and not first.events("checkpoint.loaded")
    assert first.wait_for("checkpoint.saved", step=lambda step: step >= loaded["step"])["step"] == loaded["step"]

    first.replicas[-1].kill()
    fresh = sites.add()
    sites.start(fresh, 0)
    fresh.wait_for("checkpoint.saved")
    fresh.wait_for_members([0, 1])
    assert job_of(fresh) == job_of(second)
    fresh.stop(), second.stop()

    verified = sites.command("verify")
    assert verified.returncode == 0, verified.stdout
    assert examine(second.folder)[1].word == "cannot tell"
    assert json.loads(sites.command("report", "--json").stdout) and sites.command("status").returncode == 0


def test_the_folder_of_another_job_is_refused_though_it_has_the_secret(new_job):
    sites = Sites(new_job, {"fault_tolerance.start_timeout_seconds": 0})
    ours, other = sites.add(), sites.add()
    sites.start(other, 1)
    other.wait_for("step.committed")
    other.stop()
    its_own = job_of(other)
    sites.start(ours, 0)
    ours.wait_for("step.committed")
    intruder = sites.start(other, 1)
    assert intruder.wait() == 2 and "serves another job" in intruder.output
    assert job_of(other) == its_own != job_of(ours)

    (other.folder / "job" / "id").unlink()  # Its checkpoints still tell whose it is.
    intruder = sites.start(other, 1)
    assert intruder.wait() == 2 and "serves another job" in intruder.output
    ours.wait_for_members([0])
    assert not ours.events("replica.healed")


@pytest.mark.soak
def test_one_bucket_gets_one_copy_and_an_empty_host_founds_the_job_from_it(new_job, tmp_path):
    (tmp_path / "s3").mkdir()
    with contextlib.closing(S3(tmp_path / "s3")) as s3:
        s3.up()
        sites = Sites(new_job, {"checkpoint.folder": "s3://bucket/run", "checkpoint.keep_latest_k": 2}, s3.environ)
        first, second, empty = sites.add(), sites.add(), sites.add()
        replicas = [sites.start(first, 0), sites.start(second, 1)]
        first.wait_for("checkpoint.saved")
        assert not second.events("checkpoint.saved")
        replicas[0].kill()
        newest = second.wait_for("checkpoint.saved")["step"]
        replicas[1].kill()

        sites.start(empty, 0), sites.start(second, 1)
        assert empty.wait_for("checkpoint.loaded")["step"] >= newest
        empty.wait_for_members([0, 1])
        empty.wait_for("checkpoint.deleted", reason="checkpoint.keep_latest_k")
        empty.stop(), second.stop()
    assert job_of(first) == job_of(second) == job_of(empty)
    verified = sites.command("verify")
    assert verified.returncode == 0, verified.stdout


@pytest.mark.soak
def test_diloco_on_two_ranks_outlasts_a_total_loss_with_disks_of_its_own(new_job):
    sites = Sites(new_job, semi_sync() | {"checkpoint.interval": 8})
    first, second, empty = sites.add(), sites.add(), sites.add()
    replicas = [sites.start(first, 0, ranks=2), sites.start(second, 1, ranks=2)]
    step = first.wait_for("checkpoint.saved")["step"]
    replicas[0].kill()
    newest = second.wait_for("checkpoint.saved", step=lambda saved: saved > step + 8)["step"]
    replicas[1].kill()
    sites.start(empty, 0, ranks=2), sites.start(second, 1, ranks=2)
    assert second.wait_for("checkpoint.loaded")["step"] >= newest
    empty.wait_for("checkpoint.saved", count=2)
    empty.stop(), second.stop()
    verified = sites.command("verify")
    assert verified.returncode == 0, verified.stdout


def test_a_replica_that_missed_the_end_leaves_the_result_in_a_common_directory_alone(new_job, tmp_path):
    settings = {"training.steps": 30, "checkpoint.last_save_model_only": True, "checkpoint.folder": tmp_path / "all"}
    sites = Sites(new_job, settings | {"fault_tolerance.start_timeout_seconds": 0})
    early, late = sites.add(), sites.add()
    sites.start(early, 0).finish()
    sites.start(late, 1).finish()
    assert late.outcome(1) == ["finished", "finished"] and not late.events("step.committed")
    assert sorted(path.name for path in (tmp_path / "all").glob("s*")) == ["step-25", "step-30"]


def test_a_shared_folder_with_no_hard_links_gets_back_its_purged_id_and_secret(new_job, mount, tmp_path):
    job = new_job("behind/run", size=2, settings=AS_USERS_RUN)
    views = [{"job.dump_folder": mount(f"host-{n}", tmp_path / "behind").path / "run"} for n in range(2)]
    job.start(0, views[0])
    second = job.start(1, views[1])
    job.wait_for("checkpoint.saved")
    files = [job.folder / "job" / name for name in ("id", "secret", "folder-id")] + [job.folder / "checkpoint" / ".id"]
    before = [path.read_text() for path in files]
    second.kill()
    for path in files:
        path.unlink()
    job.start(1, views[1])
    job.wait_for_members([0, 1])
    wait_until(lambda: all(path.exists() and path.read_text() for path in files), "the files")
    assert [path.read_text() for path in files[:2]] == before[:2] and not job.events("replica.refused")
    step = job.wait_for_members([0, 1])["step"]
    job.wait_for("checkpoint.saved", step=lambda saved: saved > step)
    job.stop()
    job.assert_valid()


@pytest.mark.soak
def test_a_run_folder_that_was_copied_to_a_second_site_gets_checkpoints_of_its_own(new_job):
    sites = Sites(new_job)
    first, second = sites.add(), sites.add()
    sites.start(first, 0), sites.start(first, 1)
    first.wait_for("checkpoint.saved")
    first.stop()
    shutil.copytree(first.folder, second.folder)
    step = max(first.checkpoints())
    sites.start(first, 0), sites.start(second, 1)
    second.wait_for("checkpoint.saved", patience=200, replica=1, step=lambda saved: saved > step)
    first.stop(), second.stop()
    verified = sites.command("verify")
    assert verified.returncode == 0, verified.stdout


@pytest.mark.soak
def test_a_copied_run_folder_with_a_common_directory_gets_an_id_of_its_own_and_the_directory_does_not(
    new_job, tmp_path
):
    sites = Sites(new_job, {"checkpoint.folder": tmp_path / "all"})
    first, second = sites.add(), sites.add()
    sites.start(first, 0), sites.start(first, 1)
    first.wait_for("checkpoint.saved")
    first.stop()
    shutil.copytree(first.folder, second.folder)
    directory = (tmp_path / "all" / ".id").read_text()
    sites.start(first, 0), sites.start(second, 1)
    wait_until(lambda: all(list(site.folder.glob("job/peers/*")) for site in sites.all), "the peers' addresses", 200)
    first.stop(), second.stop()
    assert len({(site.folder / "job" / "folder-id").read_text() for site in sites.all}) == 2
    assert (tmp_path / "all" / ".id").read_text() == directory
