"""Data sets on the Hub, whose main branch moves. The real `datasets` reads them from a stand-in on loopback."""

import json
import shutil

import datasets
import pytest
from huggingface_hub import constants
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
    source = HuggingFaceStreamingSource.Config(path=NAME, split="train")
    assert HubData(NAME, None, folder, source).commit() == answers[1] != answers[0]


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


def validated(reading, hub):
    settings = reading.launch({"validation.enable": True, "validation.dataset": NAME}).process.settings
    asked = len(hub.requests)
    config = build_validator(None, settings, 10**6).dataloader
    assert len(hub.requests) == asked
    loader = config.build(dp_world_size=1, dp_rank=0, **reading.arguments)
    batch = next(iter(loader))
    loader.close()
    return letters(batch.input.tolist())


def test_held_out_data_is_pinned_when_it_is_first_read(publish, hub, reading):
    publish("a")
    assert validated(reading, hub) == "a"
    publish("b")
    assert validated(reading, hub) == "a"


@pytest.fixture
def offline(monkeypatch):
    """Does what HF_HUB_OFFLINE does when the libraries are imported."""

    def offline(value=True):
        for module in (constants, datasets.config):
            monkeypatch.setattr(module, "HF_HUB_OFFLINE", value)

    return offline


@pytest.fixture
def cached(publish, monkeypatch):
    """Publishes the letter a, and downloads that into the cache. Gives the commit."""
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)  # That is another server's.
    commit = publish("a")
    datasets.load_dataset(NAME)
    return commit


def downloaded(**options):
    return recipe_of(HuggingFaceRandomAccessSource.Config(path=NAME, split="train", load_dataset_kwargs=options))


def test_offline_a_cached_data_set_trains_and_resumes_at_the_caches_commit(cached, offline, hub, reading, tmp_path):
    offline()
    asked = len(hub.requests)
    expected = Reading(tmp_path / "undisturbed").launch(NAMED).tokens(6)
    read = reading.launch(NAMED).tokens(3)
    reading.folder = tmp_path / "elsewhere"
    assert read + reading.launch(NAMED).tokens(3) == expected and letters(expected) == "a"
    assert reading.streams.positions.parts[0].files[0].digest == f"main@{cached}"
    assert validated(Reading(tmp_path / "validating"), hub) == "a"
    assert letters(Reading(tmp_path / "recipe").launch(recipe=downloaded()).tokens(2)) == "a"
    assert reading.events == [] and len(hub.requests) == asked


def test_offline_a_cache_that_names_no_commit_is_read_with_a_warning(cached, offline, reading, caplog):
    (folder,) = datasets.config.HF_DATASETS_CACHE.glob(f"*/*/*/{cached}")
    folder.rename(folder.with_name("0123456789abcdef"))
    offline()
    assert letters(reading.launch(NAMED).tokens(2) + reading.launch(NAMED).tokens(2)) == "a"
    assert f"{NAME} is not pinned" in caplog.text and reading.events == []


def test_offline_a_subset_that_is_not_cached_is_refused(cached, offline, reading):
    offline()
    with pytest.raises(BadInput, match=f"offline, and its cache cannot give {NAME}"):
        reading.launch(NAMED | {"training.dataset_subset": "fr"})


def test_another_commit_in_the_cache_is_never_read(cached, publish, offline, hub, reading, tmp_path):
    pinned = publish("b")
    recipes = Reading(tmp_path / "recipe")
    assert letters(reading.launch(NAMED).tokens(1)) == validated(Reading(reading.folder), hub) == "b"
    shutil.copytree(reading.folder / "job" / "hub-data", recipes.folder / "job" / "hub-data")
    offline()
    mismatch = f"{NAME}@{pinned}.*the cache gives {cached}"
    with pytest.raises(NoBatch, match=mismatch) as stop:
        Reading(reading.folder).launch(NAMED | {"dataloader.retry_timeout_seconds": 0.01}).step()
    assert stop.value.why.reason == "data_unavailable"
    with pytest.raises(ConnectionError, match=mismatch):
        validated(Reading(reading.folder), hub)
    for recipe in (downloaded(), downloaded(keep_in_memory=True)):
        with pytest.raises(Stop) as stop:
            recipes.launch({"dataloader.retry_timeout_seconds": 0.01}, recipe=recipe)
        assert stop.value.why.reason == "data_unavailable" and cached in stop.value.why.message


@pytest.mark.parametrize("fault", ["down", "damaged"])
def test_a_downloaded_data_set_is_not_unpinned_by_a_fault(cached, hub, reading, fault):
    if fault == "damaged":
        reading.launch(recipe=downloaded())
        (reading.folder / "job" / "hub-data" / NAME / "main" / "commit").write_text("half")
    hub.down = fault == "down"
    with pytest.raises(Stop) as stop:
        Reading(reading.folder).launch({"dataloader.retry_timeout_seconds": 0.01}, recipe=downloaded())
    assert stop.value.why.reason == "data_unavailable"
    assert {"down": "503", "damaged": "damaged"}[fault] in stop.value.why.message


def test_replicas_that_pinned_different_commits_differ_until_a_heal(publish, reading, tmp_path):
    publish("a")
    first, alike = reading.launch(NAMED).streams, Reading(tmp_path / "alike").launch(NAMED).streams
    publish("b")
    late = Reading(tmp_path / "late").launch(NAMED)
    assert first.signature() == alike.signature() != late.streams.signature()
    late.streams.load_state_dict(first.state_dict())
    assert late.streams.signature() == first.signature() and letters(late.tokens(2)) == "a"
    assert late.streams.signature() == late.streams._config.corpus.signature  # What a finished run is known by.


def test_local_data_has_no_commit_in_its_signature(reading):
    streams = reading.launch().streams
    assert streams.signature() == streams._config.corpus.signature


def test_a_branch_that_is_gone_is_named_with_the_way_on(publish, hub, reading, tmp_path):
    publish("a")
    commit = publish("b", branch="v2")
    reading.launch({"training.dataset": f"{NAME}@v2"}).step()
    del hub.revisions[NAME, "v2"]
    reading.folder = tmp_path / "elsewhere"
    with pytest.raises(BadInput, match=r"has no revision 'v2'.*@COMMIT"):
        reading.launch({"training.dataset": f"{NAME}@v2"})
    assert letters(reading.launch({"training.dataset": f"{NAME}@{commit}"}).tokens(2)) == "b"
    assert reading.streams.positions.batches == 3
    shutil.copytree(tmp_path / "run" / "job" / "hub-data", tmp_path / "copied" / "job" / "hub-data")
    assert letters(Reading(tmp_path / "copied").launch({"training.dataset": f"{NAME}@v2"}).tokens(2)) == "b"
