"""Data that a loader reads, while the number of its readers changes: who tokenizes what, and that nothing is lost."""

import contextlib
import dataclasses
import json
import random

import numpy
import pytest
from torchtitan.components.data import (
    ConcatThenSplitPackingConfig,
    DatasetMixConfig,
    FirstFitPackingConfig,
    GrainDataLoader,
    IndexedJsonlSource,
    SingleDatasetConfig,
    WeightedDataset,
)
from torchtitan.components.data.dataset import TextSequence

from tests import corpora
from tests.hub import use_hub_for_data
from tests.reading import Reading, numbered
from tests.unit.test_positions import lengths, streamed, to_the_end
from titan_elastic.history.verify import check
from titan_elastic.protocol import data_accounts
from titan_elastic.protocol.dealing import Deal
from titan_elastic.titan.data.outages import NoBatch
from titan_elastic.titan.data.read_ahead import ReadAhead
from titan_elastic.titan.models.tokenizer import ByteTokenizer

STREAMING, ONCE = {"dataloader.streaming": True}, {"dataloader.repeat": False}


def soak(*values):
    return pytest.param(*values, marks=pytest.mark.soak)


@pytest.fixture
def reading(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    # One process reads for all. Reading ahead, it would close the other readers at each turn, and blur the counts.
    monkeypatch.setattr(ReadAhead, "begin", lambda *_: None)
    made = Reading(tmp_path / "run")
    yield made
    made.streams.close()


@pytest.fixture
def tokenized(monkeypatch):
    """The texts that the tokenizer was given."""
    texts, encode = [], ByteTokenizer.encode

    def counting(self, text, **options):
        texts.append(text)
        return encode(self, text, **options)

    monkeypatch.setattr(ByteTokenizer, "encode", counting)
    return texts


def calls_by_reader(reading, tokenized, steps):
    calls = []
    for reader in range(reading.readers):
        before = len(tokenized)
        reading.step([reader], steps)
        calls.append(len(tokenized) - before)
    return calls


@pytest.mark.parametrize(("data", "few"), [("files", 1), soak("files", 2), soak("hub", 1), soak("c4", 2)])
def test_a_reader_tokenizes_no_more_in_a_job_ten_times_the_size(
    reading, tokenized, request, tmp_path, monkeypatch, data, few
):
    (folder := tmp_path / "d").mkdir()
    for file in range(few):
        rows = (json.dumps({"text": f"{file}{n:014}"}) + "\n" for n in range(900))
        (folder / f"train-{file}.jsonl").write_text("".join(rows))
    given = STREAMING | {"training.dataset_path": folder}
    if data != "files":
        hub = request.getfixturevalue("hub")
        use_hub_for_data(hub.address, tmp_path / "hub-cache", monkeypatch.setattr)
        (folder / "README.md").write_text("---\nconfigs:\n- config_name: en\n  default: true\n  data_dir: ''\n---\n")
        hub.publish("allenai/c4" if data == "c4" else "someone/corpus", folder)
        given = {"training.dataset": "c4" if data == "c4" else "someone/corpus"}

    def launch(readers):
        reading.launch(given | {"dataloader.shuffle": few == 1}, readers, tokens=64)
        # TorchTitan's own thread would tokenize one reader's next batches in another reader's turn.
        reading.streams._pipelines._loader.num_prefetch_microbatches = 0
        return calls_by_reader(reading, tokenized, 12)

    before = launch(few)
    assert calls_by_reader(reading, tokenized, 4) == [4 * 4] * few
    after = launch(10 * few)
    assert before == [12 * 4 + 1] * few
    # Each reader makes the two batches around the cut, once.
    assert after == [12 * 4 + 2 * 4 + 1] * 10 * few
    assert calls_by_reader(reading, tokenized, 4) == [4 * 4] * 10 * few


@dataclasses.dataclass(frozen=True)
class Ids:
    """The config of a processor for documents of token ids."""

    def build(self, **_):
        def process(row, rng):
            ids = numpy.array(row["text"])
            return TextSequence(input_ids=ids[:-1], labels=ids[1:])

        return process


def recipe_of(dataset, packing=ConcatThenSplitPackingConfig, **more):
    return GrainDataLoader.Config(dataset=packing(dataset=dataset), streaming_shuffle_buffer_size=50, **more)


def rows_of(source, **filters):
    return SingleDatasetConfig(source=source, processor=Ids(), **filters)


def mix_of(*datasets):
    return DatasetMixConfig(datasets=tuple(WeightedDataset(dataset=each) for each in datasets))


RECIPES = {
    "files": lambda path: None,
    "stream": lambda path: recipe_of(rows_of(streamed(path))),
    "limited": lambda path: recipe_of(rows_of(streamed(path)), max_num_documents=3),
    "first fit": lambda path: recipe_of(rows_of(streamed(path)), FirstFitPackingConfig),
    "indexed": lambda path: recipe_of(rows_of(IndexedJsonlSource.Config(patterns=(str(path),))), FirstFitPackingConfig),
}


def wander(reading, dice, sizes, given, recipe=None):
    """Launches at each size, and lets the readers go unequal ways. Gives the tokens."""
    read = []
    for size in sizes:
        reading.launch(given, size, recipe=recipe)
        for reader in range(size):
            with contextlib.suppress(NoBatch):
                for _ in range(dice.choice([0, 1, 2, 12])):
                    read += reading.tokens(shares=[reader])
    return read


def finish(reading, given, recipe=None):
    return [token for size in (64, 1) for token in to_the_end(reading.launch(given, 1, size, recipe))]


@pytest.mark.parametrize(
    ("data", "seed"),
    [
        (data, seed) if (data, seed) == ("files", 1) else soak(data, seed)
        for data in RECIPES
        for seed in range(40 if data == "files" else 10)
    ],
)
def test_each_token_is_read_exactly_once_through_any_sizes(reading, tmp_path, monkeypatch, data, seed):
    dice, path = random.Random(f"{data} {seed}"), tmp_path / "a.jsonl"
    written, recipe = numbered(path, [n + 1 for n in lengths(400, seed)], 0), RECIPES[data](path)
    given = (
        ONCE | {"dataloader.shuffle": seed % 3 < 2} | ({} if recipe else STREAMING | {"training.dataset_path": path})
    )
    with monkeypatch.context() as earlier:  # Positions from before there were cuts, whose readers may share streams.
        earlier.setattr(Deal, "is_shared_by", lambda *_: False)
        read = wander(reading, dice, [dice.randint(1, 3), *dice.choices(range(1, 5), k=2 * (seed % 2))], given, recipe)
    reading.streams.positions.parts[0].loading.divisible = False
    read += wander(reading, dice, [5, *dice.choices(range(1, 7), k=3)], given, recipe)
    assert reading.streams.positions.orders[0].deal(0).cuts
    assert sorted(read + finish(reading, given, recipe)) == sorted(written)


@pytest.mark.parametrize("steps", [soak(1), 9, soak(10)])
def test_a_stream_may_be_cut_at_its_start_or_end_and_may_then_repeat(reading, tmp_path, steps):
    written = numbered(path := tmp_path / "a.jsonl", [5] * 39, 0)
    given = STREAMING | {"training.dataset_path": path}
    read = reading.launch(given | ONCE).tokens(steps) + to_the_end(reading.launch(given | ONCE, 2, tokens=1))
    assert sorted(read) == sorted(written)
    assert data_accounts.sources(reading.streams.positions)[0]["dropped"] == 0
    again = reading.launch(given, 2).tokens(1) + reading.launch(given, 1, tokens=4).tokens(31)
    assert sorted(again) == sorted(written)


def test_streamed_chats_stay_whole(reading, tmp_path):
    chats = [[{"role": "user", "content": "q"}, {"role": "assistant", "content": f"<{n}>"}] for n in range(150)]
    given = STREAMING | ONCE | {"training.dataset_path": corpora.write(tmp_path, "a.jsonl", chats, field="messages")}
    batches = reading.launch(given, tokens=64, context=64).step(count=11)
    reading.launch(given, 3, tokens=64, context=64)
    for reader in range(3):
        with contextlib.suppress(NoBatch):
            while True:
                batches += reading.step([reader])
    learned = [bytes(token for token in batch.labels.tolist() if 0 <= token < 256).decode() for batch in batches]
    assert sorted(answer for text in learned for answer in text.replace(">", "> ").split()) == sorted(
        f"<{n}>" for n in range(150)
    )


def test_a_recipes_filters_and_chance_apply_to_each_row_as_they_would_with_one_reader(reading, tmp_path):
    class Shortening(Ids):
        def build(self, **_):
            return lambda row, rng: Ids().build()({"text": row["text"][: rng.integers(2, 9)]}, rng)

    numbered(path := tmp_path / "a.jsonl", [9] * 200, 0)
    filters = {"pre_filters": (lambda row: row["text"][0] % 2,), "post_filters": (lambda each: len(each.labels) > 2,)}
    rows = SingleDatasetConfig(
        source=IndexedJsonlSource.Config(patterns=(str(path),)), processor=Shortening(), **filters
    )
    recipe = recipe_of(rows, FirstFitPackingConfig)
    alone = Reading(tmp_path / "run").launch(ONCE, recipe=recipe)
    read = reading.launch(ONCE, recipe=recipe).tokens(2) + to_the_end(reading.launch(ONCE, 3, recipe=recipe))
    assert sorted(read) == sorted(to_the_end(alone)) and len(read) > 200
    alone.streams.close()


@pytest.mark.parametrize("filters", [{}, {"post_filters": (lambda each: each.labels[0] % 2,)}])
def test_a_recipes_mix_is_dealt_in_rows_unless_filters_bear_on_its_weights(reading, tmp_path, filters):
    for number in range(2):
        numbered(tmp_path / f"{number}.jsonl", [9] * 400, 10_000 * number)
    recipe = recipe_of(
        mix_of(rows_of(streamed(tmp_path / "0.jsonl"), **filters), rows_of(streamed(tmp_path / "1.jsonl")))
    )
    read = reading.launch(recipe=recipe).tokens(3) + reading.launch(readers=2, recipe=recipe).tokens(24)
    assert bool(reading.streams.positions.orders[0].deal(0).cuts) == (not filters)
    assert len(set(read)) == len(read) and sum(token < 10_000 for token in read) / len(read) == pytest.approx(
        0.5, abs=0.03
    )


def test_verify_follows_a_stream_across_its_cut_and_finds_a_block_that_is_repeated_or_left_out(reading, tmp_path):
    numbered(path := tmp_path / "a.jsonl", [3] * 600, 0)
    commits = []
    for size in (1, 3, 2):
        streams = reading.launch(STREAMING | {"training.dataset_path": path}, size).streams
        for _ in range(6):
            taken, step = streams.take(range(size), 1, reading.process), len(commits) + 1
            streams.advance([streams.note(taken)])
            line = {"event": "step.committed", "step": step, "schedule": step, "lineage": f"{step}"}
            line |= {"parent": f"{step - 1}", "members": [0], "loss": 1, "lr": 1, "tokens": 1, "total_tokens": step}
            commits.append(
                line | taken.record | {"microbatches": size, "batches": taken.hashes, "deal": streams.describe()}
            )
    started = {"event": "replica.started", "step": 0, "format": 1, "lineage": "0", "group_size": 1, "rank_interval": 1}
    account = {"event": "data.read", "step": 18, "lineage": "18"} | data_accounts.remainder(streams.positions)

    def findings(spans):
        lines = [started | {"incarnation": "a"}, *commits[:9], commits[9] | {"spans": spans}, *commits[10:], account]
        verdict = check([[line | {"replica": 0, "rank": 0, "time": line["step"]} for line in lines]])[1]
        assert not verdict.doubts
        return " ".join(verdict.violations.get(4, []))

    assert findings(commits[9]["spans"]) == ""
    assert "was never read" in findings(commits[9]["spans"][1:])
    assert "is in steps 9 and 10" in findings(commits[9]["spans"] + commits[8]["spans"][:1])
