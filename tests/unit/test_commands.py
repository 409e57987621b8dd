"""Commands as they are typed, merged and stored."""

import itertools

import pytest

from titan_elastic.cli import main
from titan_elastic.config.live import LIVE_KEYS
from titan_elastic.job import stored_commands
from titan_elastic.protocol.commands import Command, merged, parse


@pytest.mark.parametrize(
    ("words", "value"),
    [
        ("set optimizer.lr 1e-4", 1e-4),
        ("set training.steps 1e6", 1_000_000),
        ("set checkpoint.interval AUTO", "auto"),
        ("set training.dataset_mix [3,0.5]", "3.0,0.5"),
    ],
)
def test_a_value_is_read_as_a_flag_is(words, value):
    found = parse(words.split()).value
    assert found == value and type(found) is type(value)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (
            "set training.seq_len 64",
            f"cannot change while the job runs. Those that can change are: {', '.join(LIVE_KEYS)}",
        ),
        ("set lr 0.1", "lr is no setting"),
        ("set optimizer.lr nan", "optimizer.lr is nan"),
        ("set training.steps 0", "should be greater than or equal to 1"),
        (f"set training.steps 1{'0' * 400}", "should be at most 1e+12"),
        ("set training.dataset_mix 0,0", "not all 0"),
        ("set training.dataset_mix 1,nan", "a weight for each source"),
        ("drain one", "The commands are: save | pause"),
        ("pause now", "is no command"),
        ("pause", "needs the job's secret"),
    ],
)
def test_bad_input_gets_one_message(tmp_path, capsys, words, message):
    assert main(["ctl", str(tmp_path), *words.split()]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_the_latest_on_each_key_wins_in_whatever_order_replicas_meet():
    pause, rate = Command("run", "pause", 1, "9"), Command("optimizer.lr", 0.1, 1, "2")
    resume, rival = pause.followed_by("resume", 5), Command("optimizer.lr", 0.2, 1, "3")
    for order in itertools.permutations([(pause,), (rate, resume), (rival, pause), ()]):
        assert merged(order) == merged([merged(order[:2]), merged(order[2:])]) == (rival, resume)


def test_a_damaged_file_of_commands_is_not_taken_for_none(tmp_path):
    assert stored_commands.read(tmp_path) == ()
    (path := tmp_path / "job" / "commands" / "replica-0").parent.mkdir(parents=True)
    path.write_text('[["run","pause",1,"a",7,null]]')
    assert stored_commands.read(tmp_path) == (Command("run", "pause", 1, "a", 7),)
    path.write_text("")
    with pytest.raises(OSError, match="damaged"):
        stored_commands.read(tmp_path)


def test_of_two_edits_of_one_command_every_replica_chooses_the_same():
    edits = [(Command("optimizer.lr", 0.1, 1, "a").followed_by(value / 10, 0),) for value in range(2, 10)]
    assert merged(edits) == merged(reversed(edits)) == edits[-1]
