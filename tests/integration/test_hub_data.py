"""A job on a data set from the Hub, whose main branch moves while it runs."""

import json

import pytest

from tests.harness import FOREVER
from tests.hub import use_hub_for_data

NAME = "someone/corpus"


@pytest.mark.soak
def test_a_job_keeps_its_commit_through_a_restart_and_a_relaunch_until_another_is_named(new_job, hub, tmp_path):
    def publish(word):
        (folder := tmp_path / word).mkdir()
        (folder / "train.jsonl").write_text("".join(json.dumps({"text": f"{word} {n}"}) + "\n" for n in range(3000)))
        return hub.publish(NAME, folder)

    def commits_read():
        read = {path.split("/")[-2] for _, path, _ in hub.requests if path.endswith("/train.jsonl")}
        hub.requests.clear()
        return read

    def changes():
        """Leaves out the new deals, which come if the survivor takes a hundred steps before the victim is back."""
        return job.events("data.changed", reason=lambda reason: not reason.startswith("the readers are"))

    first = publish("first")
    settings = {"training.dataset": NAME, "training.steps": FOREVER}
    job = new_job(size=2, settings=settings, hooks=[(use_hub_for_data, hub.address, tmp_path / "cache")])
    _, victim = job.start_all()
    job.wait_for_members([0, 1])
    second = publish("second")
    victim.kill()
    job.start(1)
    job.wait_for("replica.healed", replica=1)
    job.wait_for_members([0, 1])
    job.stop()
    job.start_all()
    job.wait_for_members([0, 1])
    job.stop()
    assert commits_read() == {first} and not changes()

    job.start_all(settings={"training.dataset": f"{NAME}@{second}"})
    job.wait_for_members([0, 1])
    job.stop()
    assert commits_read() == {second} and NAME in changes()[0]["reason"]
    job.assert_valid()
