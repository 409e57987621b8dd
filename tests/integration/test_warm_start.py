"""A replica takes a throwaway step before anyone waits for it, and initialises no weights that a heal replaces."""

import json
import os
import signal
import time
from pathlib import Path

import pytest
import torch

from tests.harness import FOREVER, NO_CHECKPOINTS, semi_sync, wait_until
from tests.integration.test_models import SMALL, first_layers
from titan_elastic.config import environment
from titan_elastic.runtime.state import xxh3_of

SOAK, SLOW = pytest.mark.soak, pytest.mark.slow
COLD = {"fault_tolerance.warm_up": False}
AVERAGED = {"ema.decays": [0.9]}
EXPERTS = SMALL | {"model.name": "deepseek_v3", "model.flavor": "debugmodel"}
TENSOR, PIPELINE = ({f"parallelism.{kind}_parallel_degree": 2} for kind in ("tensor", "pipeline"))
SUPERVISED = {"resilience.inprocess_restart": True, "resilience.enable_ft_package": True}


def note(name, value):
    with Path(os.environ[environment.LAUNCH_FOLDER], name).open("ab", buffering=0) as file:
        file.write(json.dumps(value).encode() + b"\n")


def notes(job, name):
    path = job.scratch / name
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def before_passes(action):
    """Calls `action` with the engine before all passes, the throwaway ones too."""
    from torchtitan.training_engine import TrainingEngine

    def forward_backward(engine, real=TrainingEngine.forward_backward, **arguments):
        action(engine)
        return real(engine, **arguments)

    TrainingEngine.forward_backward = forward_backward


def hold_first_pass(until):
    """As a compilation would."""

    def hold(_):
        if not until.exists():
            note("held", os.getpid())
        while not until.exists():
            time.sleep(0.01)

    before_passes(hold)


def note_initialisers():
    def trunc_normal_(tensor, *more, real=torch.nn.init._no_grad_trunc_normal_, **named):
        note("initialised", int(os.environ["RANK"]))
        return real(tensor, *more, **named)

    torch.nn.init._no_grad_trunc_normal_ = trunc_normal_


def note_one_time_work():
    """Notes each sharding that DTensor works out in a real step, and each function that is compiled there."""
    from torch.distributed.tensor._sharding_prop import ShardingPropagator

    from titan_elastic.titan.trainer import ElasticTrainer

    in_steps = []

    def train_step(trainer, data, real=ElasticTrainer.train_step):
        in_steps.append(True)
        real(trainer, data)

    def propagate(propagator, schema, real=ShardingPropagator._propagate_tensor_meta_non_cached):
        note("in steps" if in_steps else "before steps", str(schema.op))
        return real(propagator, schema)

    def backend(graph, _):
        note("in steps" if in_steps else "before steps", "compile")
        return graph

    ElasticTrainer.train_step, ShardingPropagator._propagate_tensor_meta_non_cached = train_step, propagate
    torch.compile = lambda function, real=torch.compile, **options: real(function, fullgraph=True, backend=backend)


def compile_regions():
    """As on a GPU."""
    from titan_elastic.titan.models import cpu_model

    def adapt_config(config, real=cpu_model.adapt_config):
        regions = config.model.local_compile_regions
        real(config)
        config.model.local_compile_regions = regions

    cpu_model.adapt_config = adapt_config


def note_traces():
    """Notes what the warm-up has changed. Its passes draw random numbers and change a buffer, as a model's may."""
    from titan_elastic.titan.trainer import ElasticTrainer

    def everything(trainer):
        engine, state = trainer.engine, trainer.state
        buffers = {f"{n} {name}": b for n, part in enumerate(engine.model_parts) for name, b in part.named_buffers()}
        tensors = state.distributed() | {f"live {name}": t for name, t in (state.live() | buffers).items()}
        shards = {name: t.to_local() if hasattr(t, "to_local") else t for name, t in tensors.items()}
        shards["generator"] = torch.get_rng_state()
        return {name: xxh3_of([(name, shard)]) for name, shard in shards.items()} | {
            "record": state.record(),
            "counters": engine.state_dict(),
            "rates": [group["lr"] for optimizer in engine.optim.optimizers for group in optimizer.param_groups],
            "gradients": [parameter.grad is None for parameter in engine.optim.parameters],
            "metrics": [trainer.metrics_processor.step_last_log, trainer.metrics_processor.ntokens_since_last_log],
        }

    def warm_up(trainer, batch, real=ElasticTrainer._warm_up):
        trainer.engine.model_parts[0].register_buffer("passes", torch.zeros(1), persistent=False)
        before = everything(trainer)
        real(trainer, batch)
        note("traces", [name for name, value in everything(trainer).items() if value != before[name]])

    ElasticTrainer._warm_up = warm_up
    before_passes(lambda engine: engine.warming_up and engine.model_parts[0].passes.add_(torch.rand(())))


def fail_in_passes(which):
    def fail(engine):
        if which == "all" or (engine.warming_up and which == "throwaway"):
            raise ValueError("out of memory")
        if engine.warming_up:
            time.sleep(3600)

    before_passes(fail)


@pytest.mark.parametrize(
    ("ranks", "more"),
    [(1, {}), pytest.param(1, semi_sync(), marks=SLOW), pytest.param(2, {}, marks=SOAK)],
    ids=["synchronous", "diloco", "sharded"],
)
def test_members_train_on_during_a_newcomers_first_pass_and_it_initialises_nothing(new_job, tmp_path, ranks, more):
    settings = {"training.steps": FOREVER, "fault_tolerance.start_timeout_seconds": 0.1} | more
    job = new_job(size=2, ranks=ranks, settings=settings)
    job.start(0)
    job.wait_for("step.committed", count=2)
    job.start(1, hooks=[(hold_first_pass, tmp_path / "compiled"), (note_initialisers,)])
    wait_until(lambda: notes(job, "held"), "the newcomer's first pass")
    held = time.time()
    job.wait_for("step.committed", count=5, members=[0], time=lambda at: at > held)
    assert not job.events("replica.healed") and not job.events("step.rejected")

    (tmp_path / "compiled").touch()
    job.wait_for_members([0, 1])
    job.stop()
    assert not notes(job, "initialised") and not job.events("replica.diverged")
    job.assert_valid()


@pytest.mark.parametrize(
    ("ranks", "more", "hooks"),
    [
        pytest.param(1, AVERAGED, [], id="averaged"),
        pytest.param(1, {}, [(compile_regions,)], marks=SLOW, id="compiled"),
        pytest.param(2, {"optimizer.name": "Muon"}, [], marks=SOAK, id="muon and sharded"),
        pytest.param(2, TENSOR | AVERAGED, [], marks=SOAK, id="tensor"),
    ],
)
def test_the_first_step_works_out_and_compiles_nothing(new_job, ranks, more, hooks):
    settings = NO_CHECKPOINTS | {"training.steps": 1} | more
    job = new_job(size=2, ranks=ranks, settings=settings, hooks=[(note_one_time_work,), *hooks]).run()
    assert not notes(job, "in steps")
    assert notes(job, "before steps") and ("compile" in notes(job, "before steps")) == bool(hooks)


@pytest.mark.parametrize(
    ("ranks", "more"),
    [
        pytest.param(1, AVERAGED, id="adamw"),
        pytest.param(1, semi_sync(sync_steps=2) | {"optimizer.name": "Muon"}, marks=SLOW, id="diloco and muon"),
        pytest.param(1, EXPERTS, marks=SOAK, id="experts"),
        pytest.param(1, semi_sync("local_sgd", sync_steps=2), marks=SOAK, id="localsgd"),
        pytest.param(2, {"optimizer.name": "Muon", "training.global_batch_size": 16}, marks=SOAK, id="sharded"),
        pytest.param(2, TENSOR, marks=SOAK, id="tensor"),
        pytest.param(2, PIPELINE, marks=SOAK, id="pipeline"),
    ],
)
def test_the_throwaway_step_leaves_no_trace(new_job, ranks, more):
    hooks = [("draw_random_numbers",), (first_layers, 2)]
    options = {"size": 2, "ranks": ranks, "settings": NO_CHECKPOINTS | {"training.steps": 4} | more, "hooks": hooks}
    warm, cold = new_job("warm", **options).run(hooks=[(note_traces,)]), new_job("cold", **options).run(settings=COLD)
    assert notes(warm, "traces") == [[]] * 2 * ranks
    for name in ("loss", "digest", "reads", "batches", "lr", "total_tokens"):
        first, second = ([each[name] for each in job.events("step.committed", replica=1)] for job in (warm, cold))
        assert first == second
    warm.assert_valid()


@pytest.mark.parametrize(
    ("ranks", "more"),
    [
        pytest.param(1, NO_CHECKPOINTS | AVERAGED, id="no checkpoints"),
        pytest.param(1, semi_sync(sync_steps=2), marks=SLOW, id="diloco"),
        pytest.param(1, {"checkpoint.load_step": 0}, marks=SOAK, id="rewound"),
        pytest.param(1, NO_CHECKPOINTS | EXPERTS, marks=SOAK, id="experts"),
        pytest.param(2, {"optimizer.name": "Muon"}, marks=SOAK, id="muon and sharded"),
        pytest.param(2, TENSOR, marks=SOAK, id="tensor"),
        pytest.param(2, PIPELINE, marks=SOAK, id="pipeline"),
    ],
)
def test_replicas_that_expected_a_heal_and_find_no_state_start_from_the_initial_weights(new_job, ranks, more):
    hooks = [("draw_random_numbers",), (first_layers, 2)]
    settings = {"training.steps": 6} | more
    job = new_job(size=2, ranks=ranks, settings=settings, faults=["kill:0@5", "kill:1@5"], hooks=hooks)
    for replica in job.start_all():
        replica.wait()
    first, lost = job.digests(), time.time()
    job.run()
    (initial,) = {event["lineage"] for event in job.events("replica.started", time=lambda at: at < lost)}
    blank = {event["lineage"] for event in job.events("replica.started", time=lambda at: at > lost)}
    assert len(blank - {initial}) == 2 and job.events("replica.healed", step=0)
    assert job.surviving()[0].parent in blank and 4 in first and first.items() < job.digests().items()
    job.assert_valid()


def test_a_signal_ends_a_replica_in_its_throwaway_step(new_job, tmp_path):
    job = new_job(size=2)
    replica = job.start(0, hooks=[(hold_first_pass, tmp_path / "never")])
    wait_until(lambda: notes(job, "held"), "the first pass")
    replica.signal(signal.SIGTERM)
    assert replica.wait() == 0 and job.outcome() == ["interrupted", "signal"]


@pytest.mark.parametrize("how", ["throwaway", pytest.param("hang", marks=SOAK)])
def test_a_supervisor_does_without_a_throwaway_step_that_fails(new_job, how):
    settings = SUPERVISED | {"training.steps": 2, "fault_tolerance.start_timeout_seconds": 0.1}
    settings |= {"monitor.setup_timeout_seconds": 15} if how == "hang" else {}
    job = new_job(size=2, settings=settings, hooks=[(fail_in_passes, how)])
    job.start(0).finish()
    (restart,) = job.events("replica.restarted", step=0)
    assert ("monitor.setup_timeout_seconds" if how == "hang" else "out of memory") in restart["reason"]
    assert len(job.surviving()) == 2


@SLOW
def test_a_model_that_fails_in_every_pass_is_still_found_to_fail_at_step_1(new_job):
    settings = SUPERVISED | {"fault_tolerance.start_timeout_seconds": 0.1, "resilience.max_identical_failures": 2}
    job = new_job(size=2, settings=settings, hooks=[(fail_in_passes, "all")])
    job.start(0).wait()
    assert job.outcome() == ["fatal", "repeated_failure"]
