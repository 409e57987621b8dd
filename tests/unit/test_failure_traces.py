"""Reading a failure trace, and dealing its nodes to replicas."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.harness import DEMO
from titan_elastic import cli
from titan_elastic.config.errors import BadInput
from titan_elastic.planning import traces
from titan_elastic.planning.pool import Move, Schedule, deal_nodes
from titan_elastic.planning.traces import Change, Trace, random_trace, read_trace

DAY = 86400
POOL = "0,add,a\n0,add,b\n60000,remove,a\n90000,add,c\n120000,remove,b\n"
POOL_AS_READ = Trace(["a", "b"], [Change(60, "a", False), Change(90, "c", True), Change(120, "b", False)], 120)


def faults(*events):
    keys = ("event_time", "event_type", "node_id", "fault_type")
    return json.dumps([dict(zip(keys, (day, f"fault_{kind}", node, {}), strict=True)) for day, kind, node in events])


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "trace").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_trace(tmp_path / "trace", **options)

    return read


@pytest.mark.parametrize(
    "text",
    [
        POOL,
        "\ufeff" + POOL.replace("\n", "\r\n"),
        POOL.replace("\n", "\r"),
        "time,event,node\n\n" + POOL.replace("remove", "Remove") + ",,\n",
        POOL.replace(",", " , ").replace("120000", "1.2E+05"),
        POOL.replace("\n", ",zone 1\n").replace("add", '"add"'),
        "".join(sorted(POOL.splitlines(keepends=True))),
    ],
)
def test_a_pool_reads_the_same_however_it_was_saved(read, text):
    assert read(text) == POOL_AS_READ


def test_a_pool_starts_at_its_first_line_whatever_its_clock(read):
    assert read("1700000000000,add,a\n1700000005000,remove,a") == Trace(["a"], [Change(5, "a", False)], 5)


def test_a_stretch_starts_with_the_nodes_that_are_there_by_then(read):
    assert read(POOL, begin=60, end=100) == Trace(["b"], [Change(30, "c", True)], 40)


def test_a_fault_that_takes_no_time_counts_in_either_order(read):
    assert [change.arrives for change in read(faults((1, "end", "a"), (1, "start", "a"))).changes] == [False, True]


def test_a_node_with_two_faults_at_once_is_back_when_both_have_ended(read):
    trace = read(
        faults((1, "start", "a"), (4, "end", "a"), (2, "start", "a"), (3, "end", "a"), (5, "start", 7)), nodes=3
    )
    assert trace.changes == [Change(DAY, "a", False), Change(4 * DAY, "a", True), Change(5 * DAY, "7", False)]
    assert trace.nodes[:2] == ["a", "7"] and len(trace.nodes) == 3 and trace.seconds == 5 * DAY


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "has no events"),
        ("[]", {"nodes": 4}, "has no events"),
        (POOL.replace(",", ";"), {}, "line 1: .* with commas between them"),
        (POOL.replace("60000", "nan"), {}, "line 3: .* should be milliseconds"),
        (POOL.replace("60000", '"60,000"'), {}, "line 3: .* should be milliseconds"),
        ("-1,add,a\n" + POOL, {}, "line 1: .* should be milliseconds"),
        ("0,ad,z\n" + POOL, {}, "line 1: .* add or remove"),
        (POOL + "130000,remove,a", {}, "line 6: 'a' is removed, and is not there"),
        (POOL + "130000,add,c", {}, "line 6: 'c' is added, and is there already"),
        (POOL.encode("utf-16"), {}, "not UTF-8"),
        (POOL, {"nodes": 9}, "leave --nodes out"),
        (POOL, {"begin": 60, "end": 600}, "runs from 0m to 2m, and has no stretch from 1m to 10m"),
        (faults((1, "end", "a")), {}, "add a fault_start at day 0"),
        (faults((1, "start", "a"), (1, "start", "b")), {"nodes": 1}, "names 2"),
        (faults((1, "begin", "a")), {}, r"'fault_begin' - at `\$\[0\].event_type`"),
        (faults((1, "start", "a"))[:-9], {}, "is no JSON list"),
        ('[{"x":' + "[" * 100_000, {}, "is no JSON list"),
    ],
)
def test_a_trace_that_cannot_be_read_says_why(read, text, options, message):
    with pytest.raises(BadInput, match=message):
        read(text, **options)


@pytest.mark.parametrize("text", [POOL, faults(*[(1, "start", "a")] * 5)])
def test_a_trace_with_too_many_events_is_refused(read, text, monkeypatch):
    monkeypatch.setattr(traces, "_MOST_EVENTS", 4)
    with pytest.raises(BadInput, match="more than 4 events"):
        read(text)


def test_a_replica_dies_with_any_of_its_nodes_and_its_others_serve_again():
    changes = [Change(10, "a", False), Change(20, "c", True), Change(25, "d", True), Change(30, "b", False)]
    schedule = deal_nodes(Trace(["a", "b"], changes, 40), replicas=2, nodes_per_replica=2)
    assert schedule.moves == [
        Move(0, "kill", 1),
        Move(10, "kill", 0, "a"),
        Move(20, "start", 0),
        Move(30, "kill", 0, "b"),
        Move(30, "start", 0),
    ]
    assert (schedule.capacity(1), schedule.capacity(2), schedule.median_gap) == (0.75, 0.375, 15)


def test_a_notice_comes_before_its_kill_and_never_before_the_start():
    moves = [Move(0, "kill", 1), Move(10, "kill", 0, "a"), Move(10, "start", 0), Move(12, "kill", 0, "b")]
    found = [move[:2] for move in Schedule(2, moves, 20).with_notice(5).moves]
    assert found == [(0, "kill"), (5, "notice"), (10, "kill"), (10, "start"), (10, "notice"), (12, "kill")]


@given(st.integers(1, 12), st.integers(1, 4), st.integers(1, 4), st.sampled_from([0, 3, 30]))
def test_as_many_replicas_run_as_the_nodes_allow(nodes, replicas, size, repair):
    trace = random_trace(nodes, mtbf_seconds=20, repair_seconds=repair, seconds=100)
    moves, running, present = deal_nodes(trace, replicas, size).moves, set(range(replicas)), nodes
    for seconds, changes in [
        (0, ()),
        *((at, list(each)) for at, each in itertools.groupby(trace.changes, lambda c: c[0])),
    ]:
        present += sum(1 if change.arrives else -1 for change in changes)
        for move in (move for move in moves if move.seconds == seconds):
            assert (move.replica in running) == (move.action == "kill")
            running ^= {move.replica}
        assert len(running) == min(replicas, present // size)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--replicas=2 --notice-seconds=5", "--notice-seconds needs --trace FILE"),
        ("--replicas=3 --trace=trace", "starts with 2 nodes, which is too few for 3"),
        ("--replicas=2 --trace=trace --trace-until=50s", "No replica loses a node"),
        ("--replicas=2 --trace=trace --nodes-per-replica=3", "never has the 3 nodes"),
        ("--replicas=2 --trace=missing", "Cannot read the trace missing"),
    ],
)
def test_a_launch_refuses_a_trace_that_it_cannot_replay(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "trace").write_text(POOL)
    assert cli.main(["launch", f"--job.config_file={DEMO}", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
