"""An incident's trace, from real replicas that share no folder."""

import pytest

from tests.collector import fields
from tests.harness import wait_until
from tests.system.test_own_folders import Sites

pytestmark = pytest.mark.system


def test_a_replica_that_returns_with_a_new_folder_ends_the_trace_that_its_drop_began(new_job, collector):
    receiver = collector("http/protobuf")
    settings = {"telemetry.endpoint": receiver.url, "fault_tolerance.group_size": 3}
    sites = Sites(new_job, settings, {"OTEL_BSP_SCHEDULE_DELAY": "100"})
    replicas = [sites.start(sites.add(), replica) for replica in range(3)]
    sites.all[0].wait_for_members([0, 1, 2])
    replicas[0].kill()
    sites.all[1].wait_for("replica.dropped", subject=0)
    sites.start(fresh := sites.add(), 0)
    assert fresh.wait_for("replica.started")["follows"] == ""
    fresh.wait_for_members([0, 1, 2])

    def children(root):
        spans = [span for span in receiver.spans() if span.parent_span_id == root.span_id]
        return {(span.name, fields(span)["replica"] == 0) for span in spans if span.name != "quorum.form"}

    root = wait_until(lambda: receiver.spans("replica.drop"), "the drop")[0]
    expected = {(name, True) for name in ("replica.restart", "replica.heal", "replica.join", "step")}
    wait_until(lambda: children(root) == expected | {("replica.heal", False)}, lambda: str(children(root)))
    for site in sites.all:
        site.stop()
    assert [(fields(span)["subject"], fields(span)["replica"]) for span in receiver.spans("replica.drop")] == [(0, 1)]
    verified = sites.command("verify")
    assert verified.returncode == 0, verified.stdout
