"""`titan-elastic doctor`: what stands between this machine and a run, and what to do about it."""

import os
import platform
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from titan_elastic.config import environment, versions
from titan_elastic.config.errors import BadInput
from titan_elastic.config.resolve import resolve, with_lighthouse
from titan_elastic.config.schema import Settings
from titan_elastic.config.weights import hf_weights, initial_weights
from titan_elastic.job import pretrained
from titan_elastic.job.background import brief, in_background
from titan_elastic.launch import hardware, health
from titan_elastic.launch.mounts import check_mounts
from titan_elastic.launch.preflight import check_files, check_writable
from titan_elastic.launch.settings import read_settings
from titan_elastic.protocol.exits import Stop
from titan_elastic.runtime.lighthouse_check import check_lighthouse, too_old
from titan_elastic.storage.directory import CheckpointDirectory, checkpoint_location, folder_of
from titan_elastic.storage.manifest import Manifest

_PATIENCE_SECONDS = 5


def examine_setup(argv: Sequence[str]) -> int:
    """Runs and prints every check. Gives the exit code: 1 if anything is wrong."""
    settings = resolve(read_settings(argv), None, lambda text: print(f"warning: {text}")) if argv else None
    checks: dict[str, Callable[[], str]] = {"Python": lambda: f"{platform.python_version()} on {platform.system()}"}
    checks |= {package: partial(_version, package) for package in (*versions.EXACTLY, *versions.BELOW)}
    checks |= {"Host": partial(_host, settings)} if settings else {}  # The site's hook may need idle GPUs.
    checks |= {"Devices": partial(_devices, settings), "Lighthouse": partial(_lighthouse, settings)}
    if settings:
        checks |= {"Checkpoints": partial(_checkpoints, settings), "Run folder and data": partial(_files, settings)}
        checks |= {"Model": partial(_model, settings)}
    failed = False
    for name, check in checks.items():
        try:
            print(f"ok       {name}: {check()}", flush=True)
        except BadInput as error:
            failed = True
            print(f"PROBLEM  {name}: {error}", flush=True)
    if not settings:
        print("With --job.config_file FILE, the checkpoint folder, the data and the model are checked too.")
    return int(failed)


def _version(package: str) -> str:
    if problem := versions.problem_with(package):
        raise BadInput(problem)
    return str(versions.installed(package))


def _host(settings: Settings) -> str:
    try:
        check_mounts(settings)
        health.check_storage(settings)
        peers = health.check_peers(settings)
        health.run_hook(settings)
    except (Stop, OSError) as error:
        raise BadInput(str(error)) from None
    hook = ", and resilience.health_check_command passes" if settings.resilience.health_check_command else ""
    return f"no mount is known to be missing, {peers} hosts of the job answer{hook}"


def _devices(settings: Settings | None) -> str:
    if not hardware.cpu_was_asked() and (hardware.signs_of_a_gpu() or hardware.visible_gpus()):
        versions.check_versions()
        from titan_elastic.titan import devices

        names = devices.gpu_names()
        for rank in range(len(names)):
            os.environ["LOCAL_RANK"] = str(rank)
            if trouble := devices.trouble_with_device(health.check_seconds(settings or Settings())):
                raise BadInput(trouble)
        if names:
            return f"{len(names)} x {', '.join(sorted(set(names)))}, and each multiplies matrices correctly"
        if trouble := health.unused_gpu():
            raise BadInput(trouble)
    if settings and settings.fault_tolerance.enable and settings.fault_tolerance.process_group == "nccl":
        raise BadInput('there is no GPU, and fault_tolerance.process_group is "nccl". Use "gloo"')
    return f"no GPU, so training runs on {hardware.usable_cores()} CPU cores"


def _lighthouse(settings: Settings | None) -> str:
    if not (address := environment.lighthouse_address()):
        if settings:
            with_lighthouse(settings, None)
        return f"{environment.LIGHTHOUSE} is not set; the launcher, or a lone replica, starts its own"
    try:
        found = check_lighthouse(environment.locate(address), _PATIENCE_SECONDS)
    except OSError as error:
        raise BadInput(
            f"nothing answers at {address} ({error}). Run `titan-elastic lighthouse --bind 0.0.0.0:PORT` there, "
            f"open the port to this host, or correct {environment.LIGHTHOUSE}"
        ) from None
    if found == "too_old":
        raise BadInput(too_old(address))
    if found == "no_lighthouse":
        raise BadInput(f"what listens at {address} does not answer as a lighthouse. Correct {environment.LIGHTHOUSE}")
    return f"{address} answers" + ("" if found == "serves" else ", and its version cannot be told")


def _checkpoints(settings: Settings) -> str:
    if not settings.checkpoint.enable:
        return "off"
    location = checkpoint_location(settings)
    if "://" not in location:
        check_writable("checkpoint.folder", Path(location))
    newest = _newest_checkpoint(location)
    return f"{location}, {f'newest at step {newest.step}' if newest else 'none yet'}"


def _newest_checkpoint(location: str) -> Manifest | None:
    try:
        found = in_background(lambda: CheckpointDirectory(location).survey(), "doctor").result(4 * _PATIENCE_SECONDS)
    except Exception as error:
        raise BadInput(
            f"cannot list {location} ({brief(error)}). Check checkpoint.folder, and for S3 the credentials, "
            'AWS_ENDPOINT_URL, and that "titan-elastic[s3]" is installed'
        ) from None
    return next((checkpoint.manifest for checkpoint in reversed(found) if checkpoint.manifest), None)


def _files(settings: Settings) -> str:
    check_files(settings.replace("checkpoint", enable=False))
    return "found"


def _model(settings: Settings) -> str:
    """Builds the trainer's config as a replica would, and rehearses the load of the first weights."""
    first = initial_weights(settings) if settings.checkpoint.enable else None
    if not (first or settings.model.assets):
        return f"{settings.model.name} {settings.model.flavor}, with bytes as tokens"
    try:
        pretrained.pretrained_config(settings)  # Before the slow imports.
        versions.check_versions()
        from titan_elastic.titan.checkpoints import hf_load, weight_fit
        from titan_elastic.titan.models import hf_match
        from titan_elastic.titan.recipe import build_config

        config = build_config(settings)
        summary = f"{len(config.model.layers)} layers of width {config.model.dim}, with room for the tokenizer"
        location = checkpoint_location(settings)
        if (
            settings.checkpoint.enable
            and settings.checkpoint.load_step != 0
            and (newest := _newest_checkpoint(location))
        ):
            if settings.checkpoint.load_step in (None, -1):
                hf_match.check_resume(config.model, newest.model, settings, f"{location}/{folder_of(newest.step)}")
            return summary
        if not first:
            return summary
        origin = hf_weights(settings)
        tensors = hf_load.rehearse(config, origin, settings) if origin else weight_fit.rehearse(config.model, first)
        return f"{summary}; the {tensors} tensors in {first} fit"
    except Stop as outage:
        raise BadInput(outage.why.message) from None
