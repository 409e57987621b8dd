import psutil
import pytest

from tests.collector import fields
from tests.harness import FOREVER, free_port, wait_until
from tests.launching import all_gone

SOAK = pytest.mark.soak


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_one_incident_is_one_trace_and_a_restart_makes_no_new_series(new_job, collector, protocol):
    receiver, settings, environ = collector(protocol), {"checkpoint.interval": 10}, {}
    if protocol == "grpc":
        settings |= {"telemetry.endpoint": receiver.url, "telemetry.protocol": "grpc"}
    else:
        environ = {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url, "OTEL_SERVICE_NAME": "mine"}
    settings |= {"telemetry.step_interval": 15, "training.steps": FOREVER}
    job = new_job(size=3, settings=settings, faults=["kill:2@5", "poison:0@3"], together={8: 3})
    replicas = job.start_all(environ=environ)
    replicas[2].wait()
    job.start(2, environ=environ)
    job.wait_for("step.committed", step=16)
    wait_until(
        lambda: len({fields(log).get("replica") for log in receiver.logs() if fields(log)["step"] > 15}) == 3, "logs"
    )
    job.stop()

    (drop,) = receiver.spans("replica.drop")
    assert (fields(drop)["subject"], fields(drop)["step"], drop.status.code, drop.parent_span_id) == (2, 4, 2, b"")
    incident = [span for span in receiver.spans() if span.trace_id == drop.trace_id and span != drop]
    children = [span for span in incident if span.parent_span_id == drop.span_id]
    assert sorted((span.name, fields(span).get("role", ""), fields(span)["replica"] == 2) for span in children) == [
        ("quorum.form", "", False),
        ("replica.heal", "donor", False),
        ("replica.heal", "receiver", True),
        ("replica.join", "", True),
        ("replica.restart", "", True),
        ("step", "", True),
    ]
    assert [span.name for span in incident if span not in children] == [
        f"step.{p}" for p in ("wait", "compute", "reduce", "apply")
    ]
    assert sorted(fields(span)["subject"] for span in receiver.spans("replica.leave")) == [0, 1, 2]
    assert sum(fields(span)["step"] == 15 for span in receiver.spans("step")) == 3
    assert fields(receiver.spans("checkpoint.save")[0])["step"] == 10

    series = receiver.series()
    resources = {resource for _, resource, _ in series}
    assert len(resources) == 3 and all(("'mine'" in resource) == bool(environ) for resource in resources)
    first = {
        name: p
        for (name, _, labels), p in series.items()
        if dict(labels).keys() == {"run", "replica"} and dict(labels)["replica"] == "0"
    }
    last = job.surviving()[-1]
    assert first["titan_elastic.steps.committed"].as_int == len(job.events("step.committed", replica=0))
    assert 0 < first["titan_elastic.tokens"].as_int <= last.total_tokens
    assert first["titan_elastic.steps.rejected"].as_int == len(job.events("step.rejected", replica=0)) > 0
    assert [first[f"titan_elastic.{name}.duration"].count for name in ("detection", "recovery", "rejoin")] == [1] * 3
    assert 0 < first["titan_elastic.goodput.ratio"].as_double < 1
    assert sum(p.as_int for (name, *_), p in series.items() if name == "titan_elastic.guard.trips") == 1
    assert max(p.as_int for (name, *_), p in series.items() if name == "titan_elastic.heal.io") > 0
    logged = [log.event_name.removeprefix("titan_elastic.") for log in receiver.logs() if fields(log)["replica"] == 0]
    assert sorted(logged) == sorted(event["event"] for event in job.history() if event["replica"] == 0)


def test_a_replica_that_dies_alone_still_has_its_drop_exported_once(new_job, collector):
    receiver = collector("http/protobuf")
    settings = {"telemetry.endpoint": receiver.url, "checkpoint.interval": 2, "training.steps": 6}
    job = new_job(size=1, settings=settings, faults=["kill:0@5"])
    job.start().wait()
    drop = wait_until(lambda: receiver.spans("replica.drop"), "the drop")[0]
    job.run()
    wait_until(lambda: receiver.spans("checkpoint.load"), "the load")
    assert receiver.spans("replica.drop") == [drop]
    assert receiver.spans("checkpoint.load")[0].trace_id == drop.trace_id


@pytest.mark.parametrize(
    ("protocol", "manner"),
    [
        ("grpc", "slow"),
        ("http/protobuf", "rejecting"),
        pytest.param("grpc", "down", marks=SOAK),
        pytest.param("grpc", "rejecting", marks=SOAK),
        pytest.param("http/protobuf", "slow", marks=SOAK),
        pytest.param("http/protobuf", "down", marks=SOAK),
    ],
)
def test_a_bad_collector_holds_up_neither_training_nor_the_exit(new_job, collector, protocol, manner):
    receiver = collector(protocol, manner)
    url = f"http://127.0.0.1:{free_port()}" if manner == "down" else receiver.url
    settings = {"telemetry.endpoint": url, "telemetry.protocol": protocol, "telemetry.export_interval_seconds": 0.1}
    job = new_job(size=1, settings=settings | {"training.steps": FOREVER})
    replica = job.start(environ={"OTEL_EXPORTER_OTLP_TIMEOUT": "3600"})  # Were it waited for, the test would fail.
    wait_until(lambda: manner == "down" or receiver.received["metrics"], "an export")
    job.wait_for("step.committed", step=job.wait_for_members([0])["step"] + 20)
    watchers = psutil.Process(replica.processes[0].pid).children()
    job.stop()
    assert len(watchers) == 1
    wait_until(lambda: all_gone(watchers), "the watcher's end")
    assert replica.output.count("Telemetry is being lost") <= 1
    job.assert_valid()


@pytest.mark.system
def test_tensorboard_and_wandb_get_one_series_for_each_replica_through_a_restart(new_job):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    settings = {"metrics.enable_tensorboard": True, "metrics.enable_wandb": True, "metrics.log_freq": 1}
    job = new_job(size=2, settings=settings | {"training.steps": 6, "resilience.exit_interval": 3})
    for _ in range(2):
        job.run(environ={"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(job.scratch)})
    for replica in (0, 1):
        folder = job.folder / "tb" / f"replica-{replica}"
        losses = EventAccumulator(str(folder)).Reload().Scalars("loss_metrics/global_avg_loss")
        assert [point.value for point in losses] == pytest.approx([commit.loss for commit in job.surviving()])
        runs = [path.name for path in folder.glob("wandb/offline-run-*")]
        assert [name.split("-", 3)[3] for name in runs] == [
            f"{(job.folder / 'job/id').read_text()}-replica-{replica}"
        ] * 2
