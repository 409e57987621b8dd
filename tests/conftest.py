import contextlib
import os

import pytest
from hypothesis import settings

from tests.harness import Job

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")

CALLERS_DEVICES = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0")}
# Nothing may leave this machine, and the caller's own job must not leak in.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    WANDB_MODE="disabled",
    CUDA_VISIBLE_DEVICES="",
    OMP_NUM_THREADS="1",
    RUST_LOG="warn",
)
for name in list(os.environ):
    if name.startswith(("TORCHFT_", "TITAN_ELASTIC_", "SLURM_", "OTEL_", "KUBERNETES_", "JOB_COMPLETION_")):
        del os.environ[name]


@pytest.fixture(autouse=True, scope="session")
def own_state_folder(tmp_path_factory):
    """Keeps the notes of mounts out of the caller's home."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture
def collector():
    """Makes OTLP receivers on loopback."""
    from tests.collector import Collector

    with contextlib.ExitStack() as stack:
        yield lambda *arguments: stack.enter_context(contextlib.closing(Collector(*arguments)))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A Hub on loopback, at which this process's client points, with an empty cache."""
    from tests.hub import Hub, use_hub

    with contextlib.closing(Hub()) as made:
        use_hub(made.address, tmp_path / "hub-cache", monkeypatch.setattr)
        yield made


@pytest.fixture
def new_job(tmp_path):
    jobs = []

    def make(name="run", **options):
        jobs.append(Job(tmp_path / name, **options))
        return jobs[-1]

    yield make
    for job in jobs:
        job.close()


@pytest.fixture
def network(tmp_path):
    from tests.hosts import Network

    with Network(tmp_path) as made:
        yield made


@pytest.fixture
def mount(tmp_path):
    """Makes mounts that fail at will, each of the folder `behind`, or else of a new one."""
    from tests.mounts import Mount

    with contextlib.ExitStack() as stack:
        yield lambda name="mount", behind=None: stack.enter_context(
            contextlib.closing(Mount(tmp_path / name, behind or tmp_path / f"{name}-behind"))
        )
