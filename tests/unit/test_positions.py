"""Real files, read through TorchTitan's pipelines, while the data and its readers change."""

import collections
import contextlib
import dataclasses
import functools
import json
import random
import shutil

import fsspec
import grain
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torchtitan.components.data import (
    ConcatThenSplitPackingConfig,
    DatasetMixConfig,
    FirstFitPackingConfig,
    GrainDataLoader,
    HuggingFaceStreamingSource,
    IndexedJsonlSource,
    SingleDatasetConfig,
    WeightedDataset,
)
from torchtitan.components.data.text_datasets import TextProcessor

from tests import corpora
from tests.reading import CONTEXT, ONE_RANK, Reading, numbered
from titan_elastic.config.errors import BadInput
from titan_elastic.protocol import data_accounts
from titan_elastic.protocol.exits import Stop
from titan_elastic.protocol.progress import Progress
from titan_elastic.titan.data.identities import describe
from titan_elastic.titan.data.outages import NoBatch
from titan_elastic.titan.data.readers import batch_hash


@pytest.fixture
def reading(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    made = Reading(tmp_path / "run")
    yield made
    if made.streams:
        made.streams.close()


def lengths(count, seed=0):
    return random.Random(seed).choices([1, 2, 3, 5, 9, 17, 40], k=count)


def mix(**weights):
    return {"training.dataset_mix": [{"path": path, "weight": weight} for path, weight in weights.items()]}


def to_the_end(reading):
    tokens = []
    for reader in range(reading.readers):
        with contextlib.suppress(NoBatch):
            while True:
                tokens += reading.tokens(shares=[reader])
    return tokens


def pipeline(*sources, weights=None, packing=ConcatThenSplitPackingConfig, **more):
    sources = [IndexedJsonlSource.Config(patterns=(str(s),)) if hasattr(s, "parent") else s for s in sources]
    rows = [SingleDatasetConfig(source=source, processor=TextProcessor.Config()) for source in sources]
    if weights:
        pairs = zip(rows, weights, strict=True)
        rows = [DatasetMixConfig(datasets=tuple(WeightedDataset(dataset=d, weight=w) for d, w in pairs))]
    return GrainDataLoader.Config(dataset=packing(dataset=rows[0]), **more)


def streamed(files, **more):
    options = {"data_files": str(files)} | more
    return HuggingFaceStreamingSource.Config(path="json", split="train", load_dataset_kwargs=options)


def text_file(folder, name, count=12, seed=0):
    return corpora.write(folder, "a.jsonl", corpora.texts(count, seed)).rename(folder / name)


launches = st.tuples(
    st.integers(1, 4),
    st.sampled_from([1, 8, 13, 24]),
    st.integers(0, 20),
    st.lists(st.integers(0, 3), max_size=25),
)
"""The readers, the tokens in a microbatch, the documents of a new shard, and who reads in each step."""


@settings(max_examples=30)
@given(st.lists(launches, min_size=1, max_size=5), st.booleans())
def test_each_token_is_read_exactly_once_whatever_changes(tmp_path_factory, launches, shuffle):
    folder = tmp_path_factory.mktemp("data")
    reading, read = Reading(folder / "run"), []
    given = {"training.dataset_path": folder / "d", "dataloader.repeat": False, "dataloader.shuffle": shuffle}
    written = numbered(folder / "d" / "m.jsonl", lengths(30), 0)
    for number, (readers, tokens, new, steps) in enumerate(launches):
        if new:
            written |= numbered(
                folder / "d" / f"{'az'[new % 2]}{number}.jsonl", lengths(new, number), 1000 * (number + 2)
            )
        reading.launch(given, readers, tokens)
        for reader in steps:
            with contextlib.suppress(NoBatch):
                read += reading.tokens(shares=[reader % readers])
    for tokens in (64, 8, 1):
        read += to_the_end(reading.launch(given, 2, tokens))
    assert sorted(read) == sorted(written)
    (source,) = data_accounts.sources(reading.streams.positions)
    empty = lengths(30).count(1) + sum(lengths(launch[2], number).count(1) for number, launch in enumerate(launches))
    assert (source["tokens"], source["unread"] + source["dropped"]) == (len(written), empty)
    reading.streams.close()


@pytest.mark.parametrize("streaming", [False, True])
def test_each_token_is_read_once_through_live_deals_of_which_some_never_commit(reading, tmp_path, streaming):
    written, dice = numbered(tmp_path / "a.jsonl", lengths(400), 0), random.Random(1)
    given = {"training.dataset_path": tmp_path / "a.jsonl", "dataloader.streaming": streaming}
    given["dataloader.repeat"] = False
    spare, read = Reading(tmp_path / "run").launch(given, 2).streams, reading.launch(given, 2).tokens()
    for readers in (1, 4, 3, 3, 2, 5):
        before = reading.streams.state_dict()
        reading.resize(dice.randint(1, 6))
        reading.streams.take([0], 1, reading.process)  # The step is rejected.
        assert reading.streams.state_dict() == before

        reading.resize(readers)
        taken = reading.streams.take(dice.sample(range(readers), dice.randint(1, readers)), 2, reading.process)
        reading.streams.advance(notes := [reading.streams.note(taken)])
        read += [token for batch in taken.batches for token in batch.input[~batch.padding_mask].tolist()]
        spare.load_state_dict(before)
        spare.follow(notes, ONE_RANK)
        assert spare.state_dict() == reading.streams.state_dict()
    for tokens in (64, 8, 1):
        read += to_the_end(reading.launch(given, 5, tokens))
    assert sorted(read) == sorted(written)


@pytest.mark.parametrize("most", [None, 3])
@pytest.mark.parametrize("weights", [None, (2.0, 1.0)])
def test_a_run_with_no_change_has_the_batches_of_torchtitans_own_loader(reading, tmp_path, weights, most):
    files = text_file(tmp_path, "one.jsonl", 7), text_file(tmp_path, "two.jsonl", 9, seed=1)
    recipe = pipeline(*files[: 2 if weights else 1], weights=weights, max_num_documents=most)
    reading.launch(readers=2, tokens=192, context=64, recipe=recipe)
    own = recipe.build(dp_world_size=2, dp_rank=1, **reading.arguments)
    assert [batch_hash(reading.step([1])[0]) for _ in range(40)] == [batch_hash(next(iter(own))) for _ in range(40)]
    assert reading.streams.positions.packs and reading.streams.positions.epochs(0) > 1
    own.close()


def test_another_size_of_microbatch_cuts_the_same_tokens(reading, tmp_path):
    numbered(tmp_path / "a.jsonl", lengths(60), 0)
    for streaming in (False, True):
        given = {"training.dataset_path": tmp_path / "a.jsonl", "dataloader.streaming": streaming}
        straight = Reading(tmp_path / "run").launch(given).tokens(16)
        changing = Reading(tmp_path / "run")
        read = [
            t
            for size, steps in [(16, 3), (8, 5), (40, 3), (24, 2)]
            for t in changing.launch(given, tokens=size).tokens(steps)
        ]
        assert read == straight
        assert changing.events[0]["reason"] == "a microbatch has 8 tokens, and had 16"


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("epochs_before", [0.5, 2.5])
def test_a_new_shard_is_read_in_the_current_epoch(reading, tmp_path, streaming, epochs_before):
    given = {"training.dataset_path": tmp_path / "d", "dataloader.streaming": streaming}
    old = numbered(tmp_path / "d" / "m.jsonl", [9] * 128, 0)
    before = reading.launch(given, readers=2).tokens(int(32 * epochs_before))
    new = numbered(tmp_path / "d" / "a.jsonl", [9] * 64, 5000)
    after = reading.launch(given, readers=2).tokens(32)
    assert reading.events[0]["reason"].endswith("a.jsonl")
    times = collections.Counter(before + after)
    whole = {token for token in old if times[token] == epochs_before + 0.5} | {t for t in new if times[t] == 1}
    # A stream learns that its epoch is over only with the first batch of the next.
    assert len(old | new) - len(whole) <= (8 * 16 if streaming else 0)
    assert len(new & set(after[:256])) > 64


@pytest.mark.parametrize("streaming", [False, True])
def test_a_mix_shares_out_tokens_and_follows_new_weights_and_sources(reading, tmp_path, monkeypatch, streaming):
    monkeypatch.chdir(tmp_path)
    for number, (name, length) in enumerate({"a": 4, "b": 30, "c": 9}.items()):
        numbered(tmp_path / name / "0.jsonl", [length] * (6000 // length), 10_000 * number)
    read = []

    def shares(**weights):
        read.extend(tokens := reading.launch(mix(**weights) | {"dataloader.streaming": streaming}).tokens(80))
        return [sum(token // 10_000 == source for token in tokens) / len(tokens) for source in range(3)]

    assert shares(a=3, b=1) == pytest.approx([0.75, 0.25, 0], abs=0.03)
    assert shares(b=3, a=1) == pytest.approx([0.25, 0.75, 0], abs=0.03)
    with pytest.raises(BadInput, match="the source a is gone"):
        shares(b=1)
    assert shares(a=0, b=1, c=1) == pytest.approx([0, 0.5, 0.5], abs=0.03)
    assert shares(b=0, c=1) == [0, 0, 1]
    assert shares(a=1, c=1) == pytest.approx([0.5, 0, 0.5], abs=0.03)
    assert len(set(read)) == len(read)


@pytest.mark.parametrize("repeat", [False, True])
def test_streams_share_unequal_files_evenly(reading, tmp_path, repeat):
    written = numbered(tmp_path / "d" / "a.jsonl", [9] * 396, 0) | numbered(tmp_path / "d" / "b.jsonl", [9] * 4, 5000)
    given = {"training.dataset_path": tmp_path / "d", "dataloader.streaming": True, "dataloader.repeat": repeat}
    assert sorted(reading.launch(given, readers=2).tokens(100)) == sorted(written)
    assert data_accounts.sources(reading.streams.positions)[0]["unread"] is None


def test_a_stream_that_ends_loses_no_token_and_may_then_repeat(reading, tmp_path):
    given = {"training.dataset_path": tmp_path / "d", "dataloader.streaming": True, "dataloader.repeat": False}
    written = numbered(tmp_path / "d" / "m.jsonl", lengths(30), 0)
    read = to_the_end(reading.launch(given, readers=2))
    written |= numbered(tmp_path / "d" / "a.jsonl", [3, 4, 5], 5000)
    for tokens in (16, 1):
        read += to_the_end(reading.launch(given, readers=2, tokens=tokens))
    assert sorted(read) == sorted(written)
    assert set(reading.launch(given | {"dataloader.repeat": True}, readers=2).tokens(40)) == written


@pytest.mark.parametrize("packing", [ConcatThenSplitPackingConfig, FirstFitPackingConfig])
def test_a_loader_resumes_exactly_also_where_a_document_ends_with_its_batch(reading, tmp_path, packing):
    (path := tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": f"row {n:03}"}) + "\n" for n in range(50)))
    recipe = pipeline(streamed(path), packing=packing)
    straight = Reading(tmp_path / "run").launch(recipe=recipe).tokens(4)
    assert [token for _ in range(4) for token in reading.launch(recipe=recipe).tokens()] == straight


@pytest.mark.parametrize("route", ["url", "recipe"])
def test_a_streams_glob_takes_in_a_new_file_as_new_and_refuses_other_files(reading, tmp_path, route):
    def launch(folder):
        if route == "recipe":
            return reading.launch(recipe=pipeline(streamed(f"{folder}/*.jsonl", token="secret word")))
        return reading.launch({"training.dataset_path": f"file://{folder}/*.jsonl", "dataloader.streaming": True})

    for seed, name in enumerate(("en", "fr")):
        (tmp_path / name).mkdir()
        text_file(tmp_path / name, "m.jsonl", seed=seed)
    launch(tmp_path / "en").tokens(3)
    text_file(tmp_path / "en", "a.jsonl", seed=2)
    launch(tmp_path / "en").tokens(3)
    assert reading.events[0]["reason"].endswith(": a.jsonl")
    assert "secret word" not in json.dumps([reading.events, reading.streams.state_dict()])
    with pytest.raises(BadInput, match=r"m\.jsonl was replaced"):
        launch(tmp_path / "fr")


@pytest.mark.parametrize(
    ("pattern", "old", "new"), [("*/a", "en/a", "de/a"), ("a[0-9]", "a5", "a1"), ("a?", "a5", "a1")]
)
def test_any_glob_at_a_url_takes_in_a_file_that_comes_before_the_jobs(reading, tmp_path, pattern, old, new):
    url, written, read = f"memory://{tmp_path.name}", set(), []
    given = {"training.dataset_path": f"{url}/{pattern}.jsonl", "dataloader.streaming": True}
    for first, name in enumerate((old, new)):
        written |= numbered(tmp_path / "a.jsonl", [9] * 20, 1000 * first)
        fsspec.filesystem("memory").put(str(tmp_path / "a.jsonl"), f"{url}/{name}.jsonl")
        read += reading.launch(given | {"dataloader.repeat": False}).tokens(3)
    assert sorted(read + to_the_end(reading)) == sorted(written)


@pytest.mark.parametrize("option", ["data_dir", "storage_options"])
def test_a_recipes_stream_takes_in_a_new_file_wherever_its_options_point(reading, tmp_path, option):
    folder = str(tmp_path / "d") if option == "data_dir" else f"memory://{tmp_path.name}"
    source = streamed("*", data_dir=folder) if option == "data_dir" else streamed(f"{folder}/*", storage_options={})
    for seed, name in enumerate(("m.jsonl", "a.jsonl")):
        with fsspec.open(f"{folder}/{name}", "wb") as file:
            file.write(text_file(tmp_path, "rows", seed=seed).read_bytes())
        reading.launch(recipe=pipeline(source)).tokens(3)
    assert [event["reason"][-7:] for event in reading.events] == ["a.jsonl"]


def test_a_recipes_token_is_used_to_list_its_files(reading, tmp_path, monkeypatch):
    def private(pattern, base, extensions, access):
        if access.token != "made up":
            raise FileNotFoundError(pattern)
        return [str(text_file(tmp_path, "a1.jsonl"))]

    monkeypatch.setattr("titan_elastic.titan.data.identities.resolve_pattern", private)
    assert reading.launch(recipe=pipeline(streamed("memory://private/a?.jsonl", token="made up"))).tokens()


@pytest.mark.parametrize("change", [lambda lines: [lines[0], *lines[:0:-1]], lambda lines: lines * 2])
def test_a_streamed_file_that_keeps_its_first_line_is_not_the_same_for_that(reading, tmp_path, change):
    given = {"training.dataset_path": (path := text_file(tmp_path, "b.jsonl")), "dataloader.streaming": True}
    reading.launch(given).tokens()
    rewrite(path, change)
    with pytest.raises(BadInput, match=r"b\.jsonl (was replaced|has \d+ bytes)"):
        reading.launch(given)


def test_a_source_that_changed_while_it_had_no_weight_does_not_come_back_as_new(reading, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for first, name in enumerate(("a/1", "b/1", "b/2")):
        numbered(tmp_path / f"{name}.jsonl", [9] * 20, 1000 * first)
    reading.launch(mix(a=1, b=1)).tokens(4)
    reading.launch(mix(a=1, b=0)).tokens()
    (tmp_path / "b" / "2.jsonl").unlink()
    reading.launch(mix(a=1, b=0)).tokens()
    with pytest.raises(Stop, match=r"includes 2\.jsonl"):
        reading.launch(mix(a=1, b=1) | {"dataloader.retry_timeout_seconds": 0.01})


def test_readers_that_are_epochs_apart_are_accounted_for_and_each_reads_a_new_shard_at_once(reading, tmp_path):
    numbered(tmp_path / "d" / "m.jsonl", [9] * 40, 0)
    reading.launch(given := {"training.dataset_path": tmp_path / "d"}, readers=2).tokens(35, shares=[0])
    assert data_accounts.sources(reading.streams.positions)[0]["unread"] == 20
    new = numbered(tmp_path / "d" / "a.jsonl", [9] * 20, 5000)
    shutil.copy(tmp_path / "d" / "m.jsonl", tmp_path / "d" / "copy.bak")
    reading.launch(given, readers=2)
    assert sorted(t for t in reading.tokens(10, [0]) + reading.tokens(15, [1]) if t in new) == sorted(new)
    (tmp_path / "d" / "copy.bak").rename(tmp_path / "d" / "n.jsonl")
    assert reading.launch(given, readers=2).events[-1]["reason"].endswith("n.jsonl (a copy of m.jsonl)")


def test_a_recipe_may_get_a_filter_and_not_another_field_or_packing(reading, tmp_path):
    path = text_file(tmp_path, "b.jsonl", 40)

    def launch(packing=FirstFitPackingConfig, **changes):
        recipe = pipeline(path, packing=packing)
        recipe.dataset = packing(dataset=dataclasses.replace(recipe.dataset.dataset, **changes))
        return reading.launch(recipe=recipe).tokens()

    launch()
    launch(pre_filters=(lambda row: row["id"] % 2,))
    with pytest.raises(BadInput, match="processor makes other tokens"):
        launch(processor=TextProcessor.Config(text_fn=lambda row: str(row["id"])))
    with pytest.raises(BadInput, match="packed or collated in another way"):
        launch(ConcatThenSplitPackingConfig)


@pytest.mark.parametrize("setting", ["num_packing_bins", "streaming_shuffle_buffer_size", "max_num_documents"])
def test_a_recipes_loader_keeps_the_settings_that_its_state_depends_on(reading, tmp_path, setting):
    source = streamed(text_file(tmp_path, "b.jsonl"))

    def launch(num_packing_bins=8, **more):
        packing = functools.partial(FirstFitPackingConfig, num_packing_bins=num_packing_bins)
        reading.launch(recipe=pipeline(source, packing=packing, **more))

    launch()
    with pytest.raises(BadInput, match=f"packed or collated in another way .*{setting}=2"):
        launch(**{setting: 2})


def test_a_loader_that_limits_the_documents_in_a_batch_keeps_its_seq_len(reading, tmp_path):
    reading.launch(recipe=(recipe := pipeline(streamed(text_file(tmp_path, "b.jsonl")), max_num_documents=2)))
    with pytest.raises(BadInput, match="was packed for 8"):
        reading.launch(recipe=recipe, context=4)


def test_a_recipe_of_format_1_is_held_to_the_packing_that_it_resumed_with(reading, tmp_path):
    recipe = pipeline(path := text_file(tmp_path, "b.jsonl"), packing=FirstFitPackingConfig)
    identity = reading.launch(recipe=recipe).streams.positions.identity | {"the data": "the recipe's"}

    def resume(tokens):
        then = identity | {"training.local_batch_size x training.seq_len": tokens}
        state = {"identity": then, "restarts": 0, "deals": {"0": {"streams": 1, "readers": 1}}}
        reading.streams.load_state_dict(reading.streams.fitted(state, reading.process, Progress()))

    with pytest.raises(BadInput, match="once with its microbatch unchanged"):
        resume(32)
    resume(16)
    with pytest.raises(BadInput, match="was packed for 8"):
        reading.launch(recipe=recipe, context=4)
    with pytest.raises(BadInput, match="packed or collated in another way"):
        reading.launch(recipe=pipeline(path))
    assert reading.launch(recipe=recipe, tokens=32).tokens()


def test_a_lone_replica_of_a_group_of_unknown_size_may_lose_ranks(reading, tmp_path):
    written = numbered(tmp_path / "a.jsonl", [9] * 20, 0)
    known = {"training.dataset_path": tmp_path / "a.jsonl", "dataloader.repeat": False}
    unknown = known | {"fault_tolerance.group_size": 0}
    read = reading.launch(unknown, ranks=2).tokens(2)
    assert sorted(read + to_the_end(reading.launch(unknown))) == sorted(written)
    with pytest.raises(BadInput, match="written by a group of known size"):
        reading.launch(known, readers=2).launch(unknown)


def test_a_filter_may_reject_a_long_stretch_of_the_data_and_not_all_of_it(tmp_path):
    def read(first_kept):
        rows = SingleDatasetConfig(
            source=OwnSource(length=3000),
            processor=TextProcessor.Config(),
            pre_filters=(lambda row: row["id"] >= first_kept,),
        )
        recipe = pipeline(OwnSource(), read_options=grain.ReadOptions(0, 0))
        recipe.dataset = ConcatThenSplitPackingConfig(dataset=rows)
        return Reading(tmp_path / "run").launch({"dataloader.shuffle": False}, recipe=recipe).tokens()

    assert bytes(read(2999)[1:7]) == b"a 2999"
    with pytest.raises(NoBatch, match="are all of no use"):
        read(3000)


def rewrite(path, change):
    path.write_text("".join(change(path.read_text().splitlines(keepends=True))))


REPLACED = {
    "other documents": (lambda d: numbered(d / "a.jsonl", [9] * 40, 7000), "a.jsonl was replaced"),
    "another order": (lambda d: rewrite(d / "a.jsonl", reversed), "a.jsonl was replaced"),
    "appended": (lambda d: rewrite(d / "a.jsonl", lambda lines: lines * 2), "a.jsonl has 80 documents, and had 40"),
}


@pytest.mark.parametrize("how", REPLACED)
def test_replaced_data_is_refused_with_its_file(reading, tmp_path, how):
    for first, name in enumerate("ab"):
        numbered(tmp_path / "d" / f"{name}.jsonl", [9] * 40, 1000 * first)
    reading.launch(given := {"training.dataset_path": tmp_path / "d"}).tokens(3)
    REPLACED[how][0](tmp_path / "d")
    with pytest.raises(BadInput, match=f"{REPLACED[how][1]}.* the 3 batches already trained on"):
        reading.launch(given)
    reading.launch(given | {"dataloader.allow_repeated_data": True})
    assert (reading.streams.positions.batches, reading.events[-1]["event"]) == (0, "data.restarted")


def test_data_may_move_be_renamed_or_change_its_format(reading, tmp_path):
    samples = corpora.texts(20)
    given = {"training.dataset_path": corpora.write(tmp_path, "a.jsonl", samples)}
    straight, read = Reading(tmp_path / "run").launch(given).tokens(60), reading.launch(given).tokens(20)
    shutil.move(tmp_path / "a.jsonl", tmp_path / "renamed.jsonl")
    read += reading.launch({"training.dataset_path": tmp_path / "renamed.jsonl"}).tokens(20)
    assert not reading.events
    read += reading.launch({"training.dataset_path": corpora.write(tmp_path, "a.parquet", samples)}).tokens(20)
    assert read == straight


def test_chats_are_never_split_and_those_too_long_are_counted(reading, tmp_path):
    chats = [[{"role": "user", "content": "q"}, {"role": "assistant", "content": "a" * n}] for n in range(1, 400, 20)]
    path = corpora.write(tmp_path, "a.jsonl", chats, field="messages")
    reading.launch({"training.dataset_path": path, "dataloader.repeat": False}, tokens=512, context=256)
    answers = []
    with contextlib.suppress(NoBatch):
        while batch := reading.step()[0]:
            starts = (batch.positions == 0).nonzero().flatten().tolist()[1:]
            answers += [n for each in batch.labels.tensor_split(starts) if (n := int((each == ord("a")).sum()))]
    (source,) = data_accounts.sources(reading.streams.positions)
    assert 5 < len(answers) < 20 and sorted(answers) == list(range(1, 400, 20))[: len(answers)]
    assert source["dropped"] + source["unread"] == 20 - len(answers) and source["dropped"]


@pytest.mark.parametrize("packing", [ConcatThenSplitPackingConfig, FirstFitPackingConfig])
def test_a_recipes_data_may_grow_and_may_not_be_swapped(reading, tmp_path, packing):
    text_file(tmp_path, "shard-1.jsonl")
    reading.launch(recipe=pipeline(tmp_path / "shard-*", packing=packing)).tokens(5)
    (tmp_path / "shard-2.jsonl").write_text((json.dumps({"text": "#" * 99}) + "\n") * 50)
    assert ord("#") in reading.launch(recipe=pipeline(tmp_path / "shard-*", packing=packing), tokens=24).tokens(50)
    with pytest.raises(BadInput, match=r"includes shard-1\.jsonl, which is not in"):
        reading.launch(recipe=pipeline(text_file(tmp_path, "other.jsonl", seed=1), packing=packing))


@dataclasses.dataclass(frozen=True)
class OwnSource:
    word: str = "a"
    length: int = 100
    trouble: list = dataclasses.field(default_factory=list)

    def build(self):
        return self

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index == 1 and self.trouble:
            raise self.trouble.pop()
        return {"id": index, "text": f"{self.word} {index}" * CONTEXT}


def test_a_recipes_own_source_is_known_by_its_rows_and_its_mix_may_get_other_weights(reading):
    reading.launch(recipe=pipeline(OwnSource("a"), OwnSource("b"), weights=(1, 1))).tokens(20)
    read = reading.launch(recipe=pipeline(OwnSource("a"), OwnSource("b"), weights=(1, 9))).tokens(200)
    assert read.count(ord("b")) > 6 * read.count(ord("a"))
    assert reading.events[0]["reason"] == "the weights are [1.0, 9.0], and were [1.0, 1.0]"
    with pytest.raises(BadInput, match="do not fit"):
        reading.launch(recipe=pipeline(OwnSource("a"), OwnSource("c"), weights=(1, 9)))


def test_a_streaming_source_is_known_by_all_its_words_but_its_secrets():
    def counts(field):
        config = dataclasses.make_dataclass("Config", [field])
        return describe(config("one")) != describe(config("other"))

    assert all(map(counts, ["path", "tokenized_path", "tokens", "token_files", "text_key", "keyword", "author"]))
    assert not any(map(counts, ["token", "hf_token", "token_file", "api_key", "auth", "Authorization"]))


@pytest.mark.parametrize("chance", [0.05, 0.5])
@pytest.mark.parametrize("where", ["source", "processor"])
def test_a_recipe_that_varies_some_rows_by_chance_always_resumes(reading, where, chance):
    dice = random.Random(0)

    def varied(row):
        return "!" * (dice.random() < chance) + row["text"]

    class Varied(OwnSource):
        def __getitem__(self, index):
            return {"text": varied(super().__getitem__(index))}

    def launch(word):
        source = Varied(word) if where == "source" else OwnSource(word)
        processor = TextProcessor.Config() if where == "source" else TextProcessor.Config(text_fn=varied)
        recipe = pipeline(source)
        recipe.dataset = ConcatThenSplitPackingConfig(dataset=SingleDatasetConfig(source=source, processor=processor))
        reading.launch(recipe=recipe)

    for _ in range(20):
        launch("a")
    with pytest.raises(BadInput, match="do not fit"):
        launch("b")


@pytest.mark.parametrize("packing", [ConcatThenSplitPackingConfig, FirstFitPackingConfig])
def test_a_bug_in_a_source_shows_its_traceback_and_only_an_outage_is_retried(tmp_path, capsys, packing):
    def read(error):
        recipe = pipeline(OwnSource(trouble=[error] * 2), packing=packing)
        reading = Reading(tmp_path / "run").launch({"dataloader.shuffle": False}, recipe=recipe)
        with contextlib.closing(reading.streams):
            reading.tokens(20)
        return reading.events

    assert {event["event"] for event in read(ConnectionResetError())} == {"data.retried"}
    with pytest.raises(NoBatch) as stop:
        read(KeyError("tex"))
    assert (stop.value.why.outcome, stop.value.why.reason) == ("fatal", "bad_data")
    assert "in __getitem__" in capsys.readouterr().err
