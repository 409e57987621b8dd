"""Steps that were committed and never saved, in the launcher's summary, the report and the status."""

import json
import os
import re
import socket
import time

import pytest

from tests.unit.test_several_folders import Sites, said
from titan_elastic.history.verify import examine
from titan_elastic.observe.summary import summarize


@pytest.fixture
def story():
    """Two replicas on other hosts have saved step 4, and trained until step 9."""
    story = Sites()
    story.now = time.time()
    story.replicas = story.launch(9)
    return story


def end(story, processes, outcome="fatal"):
    for process in processes:
        fields = {"outcome": outcome, "reason": "error", "message": "", "lineage": process["state"]}
        story.emit(process, "run.exited", story.steps[process["state"]], **fields)


@pytest.fixture
def lost(story, tmp_path, capsys):
    """Gives the steps that the summary and the report call lost, and the status's line on them."""

    def read():
        (tmp_path / "history").mkdir(exist_ok=True)
        for number, lines in enumerate(story.processes):
            text = "".join(json.dumps({"pid": lines[0]["pid"]} | line) + "\n" for line in lines)
            (tmp_path / "history" / f"replica-{lines[0]['replica']}-rank-0-{number}.0000.jsonl").write_text(text)
        summary = re.search(r"Lost: +(\d+)", "\n".join(summarize(*examine(tmp_path), since=0)))
        report = json.loads(said(capsys, "report", tmp_path, "--json"))
        status = re.search(r"Lost: (.*) committed and never saved", said(capsys, "status", tmp_path))
        assert int(summary[1]) == report["lost_steps"]
        assert ('id="unsaved"' in (tmp_path / "report.html").read_text()) == bool(status)
        return report["lost_steps"], status and status[1]

    return read


@pytest.mark.parametrize("outcome", ["fatal", "failed", "interrupted"])
def test_they_are_lost_once_the_last_holder_has_ended(story, lost, outcome):
    end(story, story.replicas[:1], outcome)
    assert lost() == (0, None)
    end(story, story.replicas[1:], outcome)
    assert lost() == (5, "steps 5 to 9 were")


def test_a_relaunch_counts_them_once_at_every_moment(story, lost):
    end(story, story.replicas)
    founder = story.start(0)
    assert lost() == (5, "steps 5 to 9 were")
    story.checkpoint(founder, "loaded", "a4")
    story.roll_back(founder, 9)
    assert lost() == (5, None)
    story.train([founder], "b", 6, 1)
    assert lost() == (5, None)
    end(story, [founder])
    assert lost() == (7, "steps 5 to 6 were")


def test_a_rollback_that_knew_of_only_some_leaves_the_rest_to_be_counted(story, lost):
    end(story, story.replicas)
    story.checkpoint(founder := story.start(0), "loaded", "a4")
    story.roll_back(founder, 7)
    assert lost() == (5, "steps 8 to 9 were")


def test_a_run_that_finishes_with_no_last_checkpoint_loses_nothing(story, lost):
    end(story, story.replicas, "finished")
    assert lost() == (0, None)


def test_a_save_on_any_disk_keeps_them_though_a_slower_disk_finishes_an_older_one_later(story, lost):
    story.checkpoint(story.replicas[0], "saved", "a9", generation=0)
    story.checkpoint(story.replicas[1], "saved", "a4", generation=0)
    end(story, story.replicas, "interrupted")
    assert lost() == (0, None)


def test_a_holder_on_this_host_is_looked_for(story, lost):
    end(story, story.replicas[:1])
    started = story.replicas[1]["files"][0][0]
    started |= {"host": socket.gethostname(), "pid": os.getpid()}
    assert lost() == (0, None)
    story.emit(
        story.replicas[0], "replica.dropped", 9, subject=1, subject_incarnation=started["incarnation"], reason=""
    )
    assert lost() == (0, None)
    started["pid"] = 2**22 + 1  # Above any that Linux gives out.
    assert lost() == (5, "steps 5 to 9 were")


def test_a_supervisor_may_tell_of_the_end_in_a_file_of_its_own(story, lost):
    for process in story.replicas:
        story.processes.append(lines := [])
        end(story, [process | {"files": [lines]}], "failed")
        lines[0]["pid"] = 2
    assert lost() == (5, "steps 5 to 9 were")


def test_a_member_whose_folder_is_missing_may_hold_them(story, lost):
    end(story, story.replicas)
    del story.processes[1]
    assert lost() == (0, None)
