"""How often a replica that takes direct rounds speaks to the lighthouse."""

from types import SimpleNamespace

import pytest

from tests.unit.test_intervals import settings_with
from titan_elastic.protocol import admissions
from titan_elastic.runtime.quorum import heartbeat_interval


@pytest.mark.parametrize(
    ("method", "timeout_ms", "seconds"),
    [(None, 5000, 0.1), ("diloco", None, 0.1), ("diloco", 400, 0.04), ("diloco", 5000, 0.5), ("diloco", 60000, 0.5)],
)
def test_heartbeats_are_rarer_only_between_syncs_and_with_a_known_timeout(method, timeout_ms, seconds):
    given = {"fault_tolerance.semi_sync_method": method, "fault_tolerance.heartbeat_timeout_ms": timeout_ms}
    settings = settings_with({key: value for key, value in given.items() if value})
    assert heartbeat_interval(settings) == pytest.approx(seconds)


def pause(members=2, has_intervals=True, since_round=0.3, saw_rival=False, rejections=0):
    ledger = SimpleNamespace(
        now=since_round,
        rules=SimpleNamespace(size=SimpleNamespace(expected=2), has_intervals=has_intervals),
        admissions=SimpleNamespace(saw_rival=saw_rival),
        is_in_view=True,
        running=True,
        rejections=rejections,
    )
    return admissions._pause(ledger, SimpleNamespace(states=[None] * members, formed_at=0.0))


def test_requests_are_rarer_only_while_short_sync_intervals_show_a_whole_group_with_no_trouble():
    assert pause() == 10
    assert pause(has_intervals=False) == pause(since_round=2) == pause(saw_rival=True) == pause(rejections=1) == 2
    assert pause(members=1) == 0.03
