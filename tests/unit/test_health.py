"""Whose fault a refusal is, and the checks of a host. The GPUs are files that stand in for /dev and /sys."""

import contextlib
import os
import shlex
import sys
from datetime import timedelta
from types import SimpleNamespace

import psutil
import pytest

from tests.harness import DEMO, PATIENCE, flags, free_port, wait_until
from tests.launching import all_gone
from titan_elastic import spool
from titan_elastic.config import environment
from titan_elastic.config.errors import BadInput
from titan_elastic.config.resolve import resolve, shared_settings
from titan_elastic.job.folder import RunFolder
from titan_elastic.job.known_inputs import KnownInputs
from titan_elastic.job.outcome import Report, take_report
from titan_elastic.job.roster import Entry, Roster
from titan_elastic.launch import blame, hardware, health, mounts
from titan_elastic.launch.early_checks import preflight_unless_away, wait_for_settings
from titan_elastic.launch.settings import read_settings
from titan_elastic.protocol.exits import Exit, Stop, host_fault, refusal
from titan_elastic.protocol.members import VERSION, MemberState, admit
from titan_elastic.protocol.requeues import code_of
from titan_elastic.runtime.extension import torchft_extension
from titan_elastic.runtime.lighthouse import Lighthouse
from titan_elastic.storage.directory import note_folder

SLURM, KUBERNETES = {"SLURM_JOB_ID": "7"}, {"KUBERNETES_SERVICE_HOST": "cluster"}


@pytest.fixture(autouse=True)
def host(tmp_path, monkeypatch):
    """A host with no GPU and an empty /etc/fstab. It gives a function that puts files in its /dev and /sys."""
    before = dict(os.environ)
    monkeypatch.setattr(hardware, "ROOT", tmp_path / "root")
    monkeypatch.setattr(mounts, "FSTAB", tmp_path / "fstab")
    monkeypatch.setattr("titan_elastic.job.roster._DYING_SECONDS", 0)
    os.environ["PATH"] = str(tmp_path / "root" / "bin")

    def put(files):
        for name, text in files.items():
            (path := tmp_path / "root" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
            path.chmod(0o755)

    yield put
    os.environ.clear()
    os.environ.update(before)


def settings_of(tmp_path, more=None, config=DEMO):
    return read_settings([f"--job.config_file={config}", *flags({"job.dump_folder": tmp_path / "run"} | (more or {}))])


def start(tmp_path, more=None, config=DEMO, ranks=None):
    """Gives the exit of the checks that `replica` makes, or None if they pass."""
    blame.note_scheduler()
    try:
        health.check_host(wait_for_settings(lambda: settings_of(tmp_path, more, config)), ranks)
    except BadInput as error:
        return Exit(outcome="fatal", reason="bad_input", message=str(error))
    except Stop as stop:
        return stop.why
    return None


@pytest.fixture(
    params=[
        "job.dump_folder",
        "checkpoint.folder",
        "training.dataset_path",
        "model.from_config",
        "resilience.health_check_command",
        "config",
    ]
)
def lacking(request, tmp_path):
    """Makes a start for which one path is missing, or cannot be made."""
    (tmp_path / "file").touch()
    path = tmp_path / ("file" if "folder" in request.param else "mnt") / "absent"
    more, config = ({}, path) if request.param == "config" else ({request.param: path}, DEMO)
    return lambda: start(tmp_path, more, config)


@pytest.mark.parametrize(
    ("environ", "code", "words"),
    [
        ({}, 78, "absent"),
        (SLURM, 1, "If every host says so"),
        (KUBERNETES, 1, "If every host says so"),
    ],
    ids=["by hand", "Slurm", "Kubernetes"],
)
def test_a_missing_path_is_bad_input_only_with_no_scheduler(lacking, environ, code, words):
    os.environ.update(environ)
    why = lacking()
    assert (code_of(why), why.reason == "host_fault") == (code, code == 1) and words in why.message


def test_a_restart_blames_the_host_for_a_folder_and_waits_for_data(tmp_path):
    os.environ["TORCHELASTIC_RESTART_COUNT"] = "1"
    (tmp_path / "file").touch()
    assert start(tmp_path, {"job.dump_folder": tmp_path / "file" / "run"}).reason == "host_fault"
    assert start(tmp_path, {"training.dataset_path": tmp_path / "absent"}) is None


def test_a_missing_path_is_the_hosts_fault_once_the_lighthouse_hears_from_a_replica(tmp_path):
    typo = {"training.dataset_path": tmp_path / "absent"}
    os.environ[environment.LIGHTHOUSE] = f"http://127.0.0.1:{free_port()}"
    assert start(tmp_path) is None, "a lighthouse that is not up yet is nobody's fault"
    with contextlib.closing(Lighthouse("127.0.0.1:0", 60_000)) as lighthouse:
        os.environ[environment.LIGHTHOUSE] = address = f"http://{lighthouse.address}"
        assert start(tmp_path, typo).reason == "bad_input"
        torchft_extension().LighthouseClient(address, timedelta(seconds=PATIENCE)).heartbeat("another")
        why = start(tmp_path, typo)
    assert why.reason == "host_fault" and "Other replicas are running" in why.message


def test_a_run_on_built_in_data_does_not_wait_for_a_path_that_it_has_never_read(tmp_path):
    (tmp_path / "run" / "job" / "members").mkdir(parents=True)
    KnownInputs(RunFolder(settings_of(tmp_path))).note([])
    assert start(tmp_path, {"training.dataset_path": tmp_path / "typo"}).reason == "bad_input"


def test_what_no_other_host_would_mend_stays_bad_input_under_a_scheduler(tmp_path):
    os.environ.update(SLURM)
    (data := tmp_path / "a.jsonl").write_text('{"body": "no text"}\n')
    for more in ({"training.steps": "many"}, {"training.dataset_path": data}, {"checkpoint.folder": "gs://a/b"}):
        assert code_of(start(tmp_path, more)) == 78, more


def test_launch_tells_a_typo_as_bad_input_inside_an_allocation_too_and_a_batch_script_does_not(tmp_path):
    os.environ.update(SLURM)
    settings = settings_of(tmp_path, {"training.dataset_path": tmp_path / "absent"})
    with pytest.raises(BadInput, match="matches no"):
        preflight_unless_away(settings)
    blame.note_scheduler()
    with pytest.raises(Stop, match="matches no"):
        preflight_unless_away(settings)


def test_a_checkpoint_directory_that_the_run_has_saved_to_is_no_typo(tmp_path):
    (tmp_path / "file").touch()
    more = {"checkpoint.folder": tmp_path / "file" / "saves"}
    note_folder(settings_of(tmp_path, more))
    assert spool.flush(PATIENCE)
    assert start(tmp_path, more).reason == "host_fault"
    assert start(tmp_path, {"checkpoint.folder": tmp_path / "file" / "typo"}).reason == "bad_input"


@pytest.mark.parametrize(
    "more",
    [
        {"model.hf_assets_path": "/absent/tokenizer"},
        {"checkpoint.initial_load_path": "/absent/weights"},
        {"fault_tolerance.advertise_interface": "absent0"},
    ],
    ids=lambda more: next(iter(more)),
)
def test_what_only_the_trainer_looks_for_is_the_hosts_fault_under_a_scheduler(tmp_path, more):
    os.environ[blame.SCHEDULED] = "1"
    assert blame.exit_for(BadInput("refused"), settings_of(tmp_path, more)).reason == "host_fault"
    assert blame.exit_for(BadInput("refused"), settings_of(tmp_path)).reason == "bad_input"


def test_data_that_stayed_away_is_the_hosts_fault_under_a_scheduler_only_if_its_path_is_absent(tmp_path):
    why = Exit(outcome="failed", reason="data_unavailable")
    (folder := tmp_path / "data").mkdir()
    settings = settings_of(tmp_path, {"training.dataset_path": folder})
    assert blame.reconsider(why, settings) == why
    os.environ[blame.SCHEDULED] = "1"
    assert blame.reconsider(why, settings).reason == "host_fault"
    (folder / "a.jsonl").touch()
    assert blame.reconsider(why, settings) == why


def roster_objection(folder, replica, settings, of_the_job=None):
    server = SimpleNamespace(handlers={}, is_closed=True, ask=lambda *_: "first")
    Roster(folder, Entry(replica=0, incarnation="first", door="", started=0, settings=of_the_job or {}), server)
    assert spool.flush(PATIENCE)
    newcomer = Entry(replica=replica, incarnation="new", door="", started=1, settings=settings)
    return Roster(folder, newcomer, server).objection()


def test_of_all_refusals_only_other_settings_exit_78(tmp_path):
    senior = {"protocol": VERSION, "replica": 0, "incarnation": "first", "job": "a", "has_state": True}
    codes = {}
    for other in ({"settings": "x"}, {"secret": "x"}, {"job": "x"}, {"protocol": 1}, {"replica": 0}):
        newcomer = MemberState(**senior | {"replica": 1, "incarnation": "new", "has_state": False} | other)
        objection = admit([MemberState(**senior), newcomer])[1]["new"]
        codes[objection.kind] = code_of(refusal(1, objection))
    assert codes == {"settings_or_ranks": 78, "secret": 1, "other_job": 1, "protocol": 1, "duplicate": 1}
    for replica, code in ((1, 78), (0, 1)):
        why = refusal(replica, roster_objection(tmp_path / str(code), replica, {"optimizer.lr": 1}))
        assert (code_of(why), why.reason, why.code) == (code, "refused", 2)


def test_a_host_that_has_lost_a_gpu_does_not_end_the_job(tmp_path, host):
    host({f"dev/nvidia{index}": "" for index in range(7)})
    del os.environ["CUDA_VISIBLE_DEVICES"]
    os.environ.update(KUBERNETES)
    why = start(tmp_path, {"parallelism.tensor_parallel_degree": 2}, ranks=7)
    assert why.reason == "host_fault" and "7 GPUs" in why.message
    assert start(tmp_path, ranks=7) is None
    more = {"training.global_batch_size": 64, "resilience.decrease_batch_size_if_needed": True}
    more |= {"fault_tolerance.group_size": 2}

    def shared(ranks, other=None):
        return shared_settings(resolve(settings_of(tmp_path, more | (other or {})), ranks, warn=lambda _: None))

    rate, batch = {"optimizer.lr": 7}, {"training.global_batch_size": 128}
    for case, (own, code) in enumerate(
        [(shared(7), 1), (shared(8, rate), 78), (shared(7, rate), 78), (shared(8, batch), 78)]
    ):
        why = refusal(1, roster_objection(tmp_path / str(case), 1, own, shared(8)))
        assert code_of(blame.reconsider(why, settings_of(tmp_path))) == code, why.message


def test_of_two_replicas_that_differ_in_ranks_the_host_with_fewer_gpus_is_at_fault(tmp_path):
    def verdict(ranks, peer_ranks, counted):
        more = {"parallelism.tensor_parallel_degree": 2, "fault_tolerance.group_size": 2}
        own, peers = (resolve(settings_of(tmp_path, more), n, warn=lambda _: None) for n in (ranks, peer_ranks))
        folder = tmp_path / f"{ranks}-{counted}"
        why = refusal(1, roster_objection(folder, 1, shared_settings(own), shared_settings(peers)))
        why = blame.compare_ranks(blame.reconsider(why, own), counted)
        return code_of(why), why.refused_for or why.reason

    assert verdict(4, 8, 4) == (78, "settings_or_ranks"), "no scheduler could try another host"
    os.environ.update({blame.SCHEDULED: "1", blame.COUNTED: "1"})
    assert verdict(6, 8, 6) == (1, "host_fault")
    assert verdict(8, 6, 8) == (1, "more_ranks")
    assert verdict(14, 16, 16) == (1, "settings_or_ranks"), "the replica's other host has lost them"


def test_the_fault_of_a_host_explains_a_replicas_end_and_not_what_it_did_to_a_sibling(tmp_path):
    for pid, why in enumerate([Exit(outcome="failed", reason="error"), host_fault("no GPU")]):
        (path := tmp_path / f"report-0-{pid}").write_text(Report(why=why).model_dump_json())
        os.utime(path, (pid, pid))
    assert take_report(tmp_path, 0).why.reason == "host_fault"


@pytest.mark.parametrize("key", ["job.dump_folder", "checkpoint.folder"])
def test_an_empty_mount_point_in_fstab_is_no_new_run(tmp_path, key):
    (point := tmp_path / "a disk").mkdir()
    more, entry = {key: point / "run"}, "server:/x {} nfs {} 0 0\n".format
    escaped = str(point).replace(" ", r"\040")
    mounts.FSTAB.write_text(f"# A comment\nproc /proc proc defaults\n{entry(escaped, 'rw,noauto')}")
    assert start(tmp_path, more) is None
    mounts.FSTAB.write_text(entry(escaped, "rw,nofail"))
    why = start(tmp_path, more)
    assert why.reason == "host_fault" and f"nothing is mounted at {point}" in why.message
    assert not list(point.iterdir())
    (point / "other files").touch()
    assert start(tmp_path, more) is None, "the entry is stale"


def hook(program):
    return {"resilience.health_check_command": shlex.join([sys.executable, "-S", "-c", program, "$HOME; *"])}


def test_the_sites_hook_runs_without_a_shell_and_the_end_of_its_output_is_in_the_message(tmp_path):
    assert start(tmp_path, hook("print('fine')")) is None
    why = start(tmp_path, hook("import sys; print('x' * 99999, flush=True); sys.exit(sys.argv[1][::-1])"))
    assert why.reason == "host_fault" and "exited with 1" in why.message
    assert why.message.endswith("xxx * ;EMOH$") and len(why.message) < 2000
    assert "No closing quotation" in start(tmp_path, {"resilience.health_check_command": "check 'a"}).message


def test_a_hook_that_hangs_is_ended_with_its_children(tmp_path, monkeypatch):
    def deadline(hook, seconds=None, wait=health.subprocess.Popen.wait):
        if seconds:
            wait_until(lambda: psutil.Process(hook.pid).children(), "the hook's child")
            started.extend([psutil.Process(hook.pid), *psutil.Process(hook.pid).children()])
        return wait(hook, seconds and 0.01)

    started = []
    monkeypatch.setattr(health.subprocess.Popen, "wait", deadline)
    why = start(tmp_path, hook("import os, signal; os.fork(); signal.pause()"))
    assert why.reason == "host_fault" and "did not end within 150 s" in why.message
    wait_until(lambda: len(started) == 2 and all_gone(started), "the hook's end")


def pci(vendor, kind):
    return {
        "sys/bus/pci/devices/0000:17:00.0/vendor": f"{vendor}\n",
        "sys/bus/pci/devices/0000:17:00.0/class": f"{kind}\n",
    }


def amd(kind):
    """A processor, and three partitions of one PCI device, of which this process may open two."""
    nodes = {
        f"sys/class/kfd/kfd/topology/nodes/{node}/properties": (
            f"simd_count {simds}\nlocation_id {0x1700 + node - 1 if simds else 0}\ndomain 0\ndrm_render_minor {minor}\n"
        )
        for node, (simds, minor) in enumerate([(0, 0), (1216, 128), (1216, 136), (1216, 144)])
    }
    return {"dev/kfd": "", "dev/dri/renderD128": "", "dev/dri/renderD136": ""} | nodes | pci("0x1002", kind)


AMD = amd("0x120000")
NVIDIA = {"dev/nvidiactl": "", "dev/nvidia0": "", "dev/nvidia3": ""}


@pytest.mark.parametrize(
    ("files", "environ", "sign", "visible"),
    [
        ({"dev/nvidiactl": ""} | pci("0x1a03", "0x030000"), {}, None, []),
        (pci("0x10de", "0x068000"), {}, None, []),
        (pci("0x10de", "0x030200"), {}, "0000:17:00.0", []),
        (pci("0x1002", "0x120000"), {}, "0000:17:00.0", []),
        ({}, {"SLURM_JOB_GPUS": "0,1"}, "SLURM_JOB_GPUS", []),
        (NVIDIA, {}, "nvidia0", ["0", "1"]),
        (NVIDIA | {"bin/nvidia-smi": "#!/bin/sh\necho GPU-a"}, {}, "nvidia0", ["GPU-a"]),
        (NVIDIA | {"bin/nvidia-smi": "#!/bin/sh\nexit 9"}, {"ROCR_VISIBLE_DEVICES": ""}, "nvidia0", ["0", "1"]),
        (NVIDIA, {"CUDA_VISIBLE_DEVICES": "NoDevFiles"}, "nvidia0", []),
        (AMD, {}, "kfd", ["0", "1"]),
        (AMD, {"ROCR_VISIBLE_DEVICES": "5"}, "kfd", ["0"]),
        (AMD, {"HIP_VISIBLE_DEVICES": "1", "CUDA_VISIBLE_DEVICES": "0,1"}, "kfd", ["1"]),
    ],
)
def test_a_gpu_is_noticed_with_or_without_a_driver(host, files, environ, sign, visible):
    host(files)
    del os.environ["CUDA_VISIBLE_DEVICES"]
    os.environ.update(environ)
    assert sign in hardware.signs_of_a_gpu() if sign else hardware.signs_of_a_gpu() is None
    assert hardware.visible_gpus() == visible and not hardware.cpu_was_asked()


@pytest.mark.parametrize(
    ("line", "visible"),
    [("hip: Optional[str] = None", []), ("hip: Optional[str] = '6.4.43482'", ["0", "1"]), ("hip = '5.7'", ["0", "1"])],
)
def test_amd_graphics_count_as_a_gpu_only_for_a_rocm_build_of_torch(host, monkeypatch, line, visible):
    version = f"__all__ = ['cuda', 'hip']\ncuda: Optional[str] = None\n{line}\n"
    host(amd("0x030000") | {"site/torch/__init__.py": "raise SystemExit('imported')", "site/torch/version.py": version})
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.syspath_prepend(hardware.ROOT / "site")
    del os.environ["CUDA_VISIBLE_DEVICES"]
    assert (hardware.visible_gpus(), bool(hardware.signs_of_a_gpu())) == (visible, bool(visible))


def test_amd_graphics_that_cannot_be_opened_are_still_a_gpu_for_a_rocm_build_of_torch(host, monkeypatch):
    host({name: text for name, text in amd("0x030000").items() if "renderD" not in name})
    monkeypatch.setattr(hardware, "_torch_is_for_rocm", lambda: True)
    del os.environ["CUDA_VISIBLE_DEVICES"]
    assert "kfd" in hardware.signs_of_a_gpu() and not hardware.visible_gpus() and not hardware.cpu_was_asked()
    os.environ["HIP_VISIBLE_DEVICES"] = "-1"
    assert hardware.cpu_was_asked()


def test_replicas_divide_amd_gpus_under_both_names(host):
    host(AMD)
    parts = [hardware.Machine(["4", "5"], 2, 1).part(place, 2) for place in range(2)]
    assert [(part["HIP_VISIBLE_DEVICES"], part["CUDA_VISIBLE_DEVICES"]) for part in parts] == [("4", "4"), ("5", "5")]


def test_an_empty_mask_asks_for_the_cpu_unless_a_scheduler_has_granted_gpus():
    assert hardware.cpu_was_asked(scheduled=True)
    os.environ["SLURM_STEP_GPUS"] = "0"
    assert hardware.cpu_was_asked() and not hardware.cpu_was_asked(scheduled=True)
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    assert hardware.cpu_was_asked(scheduled=True)
