"""Data sets on the Hub, whose main branch moves. The real `datasets` reads them from a stand-in on loopback."""

import json
import shutil

import pytest
from torchtitan.components.data import (
    ConcatThenSplitPackingConfig,
    DatasetMixConfig,
    GrainDataLoader,
    SingleDatasetConfig,
    WeightedDataset,
)
from torchtitan.components.data.sources import HuggingFaceRandomAccessSource, HuggingFaceStreamingSource
from torchtitan.components.data.text_datasets import TextProcessor

from tests.hub import use_hub_for_data
from tests.reading import Reading
from titan_elastic.config.errors import BadInput
from titan_elastic.job.folder import RunFolder
from titan_elastic.protocol.exits import Stop
from titan_elastic.titan.data.hub_revisions import HubData
from titan_elastic.titan.data.loaders import build_validator
from titan_elastic.titan.data.outages import NoBatch

NAME = "someone/corpus"
NAMED = {"training.dataset": NAME}


@pytest.fixture
def publish(hub, tmp_path, monkeypatch):
    """Publishes rows that are all made of one letter, which thus tells the revision. Gives the commit."""
    use_hub_for_data(hub.address, tmp_path / "hub-cache", monkeypatch.setattr)

    def publish(letter, name=NAME, branch="main", field="text"):
        (folder := tmp_path / "upload").mkdir(exist_ok=True)
        rows = "".join(json.dumps({field: letter * (3 + n % 7)}) + "\n" for n in range(100))
        for split in ("train", "validation"):
            (folder / f"{split}.jsonl").write_text(rows)
        (folder / "README.md").write_text("---\nconfigs:\n- config_name: en\n  default: true\n  data_dir: ''\n---\n")
        return hub.publish(name, folder, branch)

    return publish


@pytest.fixture
def reading(tmp_path):
    return Reading(tmp_path / "run")


def letters(tokens):
    return "".join(sorted({chr(token) for token in tokens if chr(token).isascii() and chr(token).isalpha()}))


def recipe_of(*sources):
    processor, kept = TextProcessor.Config(), (lambda sample: sample is not None,)
    first, *more = [SingleDatasetConfig(source=each, processor=processor, post_filters=kept) for each in sources]
    mix = DatasetMixConfig(datasets=tuple(WeightedDataset(dataset=each) for each in (first, *more))) if more else first
    return GrainDataLoader.Config(dataset=ConcatThenSplitPackingConfig(dataset=mix))


@pytest.mark.parametrize(("dataset", "name"), [(NAME, NAME), ("c4", "allenai/c4")])
def test_a_checkpoint_carries_the_commit_to_another_run_folder(publish, reading, tmp_path, dataset, name):
    publish("a", name)
    given = {"training.dataset": dataset}
    expected = Reading(tmp_path / "undisturbed").launch(given).tokens(6)
    read = reading.launch(given).tokens(3)
    publish("b", name)
    reading.folder = tmp_path / "elsewhere"
    assert read + reading.launch(given).tokens(3) == expected and letters(expected) == "a"
    assert reading.events == []
    assert letters(Reading(tmp_path / "new").launch(given).tokens(3)) == "b"


def test_a_heal_carries_the_commit_to_a_replica_with_its_own_folder(publish, reading, tmp_path):
    publish("a")
    reading.launch(NAMED).tokens(2)
    publish("b")
    newcomer = Reading(tmp_path / "own").launch(NAMED)
    newcomer.streams.load_state_dict(reading.streams.state_dict())
    assert newcomer.tokens(3) == reading.tokens(3)


def test_replicas_that_start_before_and_after_a_push_read_one_commit(publish, reading):
    publish("a")
    reading.launch(NAMED)
    publish("b")
    assert letters(Reading(reading.folder).launch(NAMED).tokens(3) + reading.tokens(3)) == "a"


def test_of_replicas_that_get_different_answers_the_first_wins(publish, reading, monkeypatch):
    publish("a")
    folder = RunFolder(reading.launch().process.settings)
    ask, answers = HubData._ask, []

    def overtaken(self):
        answers.append(own := ask(self))
        if len(answers) == 1:
            publish("b")
            self.commit()
        return own

    monkeypatch.setattr(HubData, "_ask", overtaken)
    assert HubData(NAME, None, folder, None).commit() == answers[1] != answers[0]


def test_positions_from_before_there_were_pins_go_on_and_take_one(publish, reading, tmp_path):
    publish("a")
    expected = Reading(tmp_path / "undisturbed").launch(NAMED).tokens(6)
    read = reading.launch(NAMED).tokens(2)
    (part,) = reading.streams.positions.parts
    part.files = [file._replace(digest="") for file in part.files]
    shutil.rmtree(reading.folder / "job" / "hub-data")
    read += reading.launch(NAMED).tokens(2)
    publish("b")
    reading.folder = tmp_path / "elsewhere"
    assert read + reading.launch(NAMED).tokens(2) == expected and reading.events == []


def test_a_named_branch_is_pinned_too_and_only_another_name_moves_the_run(publish, reading, tmp_path):
    publish("a")
    publish("b", branch="v2")
    assert letters(reading.launch({"training.dataset": f"{NAME}@v2"}).tokens(2)) == "b"
    mended = publish("c", branch="v2")
    reading.folder = tmp_path / "elsewhere"
    assert letters(reading.launch({"training.dataset": f"{NAME}@v2"}).tokens(2)) == "b" and reading.events == []
    assert "c" in letters(reading.launch({"training.dataset": f"{NAME}@{mended}"}).tokens(2))
    assert letters(reading.launch(NAMED).tokens(2)) == "c"
    assert [(event["event"], event["reason"]) for event in reading.events] == [
        ("data.changed", f"edited: {NAME} (default, train)")
    ]
    assert reading.streams.positions.batches == 8


def test_broken_rows_are_reported_with_the_way_to_a_mended_commit(publish, reading):
    publish("a", field="content")
    with pytest.raises(NoBatch, match=f"keeps to one commit of {NAME}; to read a mended one, add @COMMIT"):
        reading.launch(NAMED).step()


@pytest.mark.parametrize("dataset", ["someone/else", f"{NAME}@nowhere", f"{NAME}@", f"{NAME}@..", "pydoc@main"])
def test_a_wrong_name_or_revision_is_refused_at_the_start(publish, reading, dataset):
    publish("a")
    with pytest.raises(BadInput, match=f"{dataset}.* Hugging Face"):
        reading.launch({"training.dataset": dataset})
    assert not (reading.folder / "job" / "hub-data").exists()


def test_a_hub_that_is_down_is_an_outage_and_is_not_asked_for_a_commit_twice(publish, hub, reading):
    publish("a")
    hurried = NAMED | {"dataloader.retry_timeout_seconds": 0.01}
    hub.down = True
    with pytest.raises(Stop) as stop:
        reading.launch(hurried)
    assert stop.value.why.reason == "data_unavailable"
    hub.down = False
    reading.launch(NAMED)
    asked = len(hub.requests)
    reading.launch(NAMED)
    assert len(hub.requests) == asked


def test_each_stream_in_a_recipes_mix_is_pinned(publish, reading, tmp_path):
    publish("a")
    publish("x", "someone/code")
    recipe = recipe_of(*(HuggingFaceStreamingSource.Config(path=p, split="train") for p in (NAME, "someone/code")))
    assert letters(reading.launch(recipe=recipe).tokens(4)) == "ax"
    publish("b")
    publish("y", "someone/code")
    reading.folder = tmp_path / "elsewhere"
    assert letters(reading.launch(recipe=recipe).tokens(60)) == "ax" and reading.events == []


def test_a_recipes_downloaded_data_set_is_pinned(publish, reading):
    publish("a")
    recipe = recipe_of(HuggingFaceRandomAccessSource.Config(path=NAME, split="train"))
    reading.launch(recipe=recipe).step()
    publish("b")
    assert letters(reading.launch(recipe=recipe).tokens(3)) == "a" and reading.events == []


def test_held_out_data_is_pinned_when_it_is_first_read(publish, hub, reading):
    def validated():
        settings = reading.launch({"validation.enable": True, "validation.dataset": NAME}).process.settings
        asked = len(hub.requests)
        config = build_validator(None, settings, 10**6).dataloader
        assert len(hub.requests) == asked
        loader = config.build(dp_world_size=1, dp_rank=0, **reading.arguments)
        batch = next(iter(loader))
        loader.close()
        return letters(batch.input.tolist())

    publish("a")
    assert validated() == "a"
    publish("b")
    assert validated() == "a"
