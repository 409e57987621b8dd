"""Gives a launch its data positions: the first ones, or a checkpoint's, carried over to what has changed."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from titan_elastic.config.errors import BadInput
from titan_elastic.config.resolve import differences
from titan_elastic.protocol import data_changes
from titan_elastic.protocol.data_changes import Fitted, Misfit
from titan_elastic.protocol.dealing import Deal
from titan_elastic.protocol.positions import File, Loading, Part, Positions
from titan_elastic.titan.data.identities import processed_marks
from titan_elastic.titan.data.outages import blaming_the_recipe
from titan_elastic.titan.data.sources import Corpus, Source

_MARK_DIGITS = 4
_DATA_IN_FORMAT_1 = "the data"
_TOKENS_IN_FORMAT_1 = "training.local_batch_size x training.seq_len"


@dataclass(frozen=True, kw_only=True)
class Launch:
    """What the positions have to fit."""

    corpus: Corpus
    identity: dict[str, Any]
    group_size: int
    most_shares: int = 0
    """That the job may deal its data into with no command."""
    data_ranks: int
    tokens: int
    context: int
    repeat: bool
    build: Callable[[Any, int], Any]
    """Builds the config of some documents, with that source's seed and in their own order."""
    is_text: bool
    """Whether its microbatches are plain runs of tokens, which can be cut anew."""
    _marked: dict[tuple[int, int, tuple[int, ...]], tuple[Source, str]] = field(default_factory=dict)
    """The marks that were read, so that a heal or a rollback reads no data. Each source is kept, to keep its id."""

    @property
    def readers(self) -> int:
        return self.data_ranks * max(self.group_size, 1)

    def room_for_shares(self, positions: Positions) -> int:
        """Gives the most shares for which every source has documents, or 0 where that is not known."""
        return min((samples for _, samples in _samples(positions)), default=0) // self.data_ranks

    def first_positions(self, restarts: int = 0) -> Positions:
        sources = [source.pinned([]) for source in self.corpus.sources]
        positions = data_changes.first_positions(self.identity, sources, self.tokens, self._new_loading(sources))
        self._check_sizes(positions)
        self._mark_processed(positions)
        return positions.model_copy(update={"restarts": restarts, "sizeless": not self.group_size})

    def fit(self, state: dict[str, Any]) -> Fitted:
        """Carries a checkpoint's positions over. Raises Misfit."""
        positions = self._of_format_1(state) if "deals" in state else Positions.model_validate(state)
        if changed := differences(self.identity, positions.identity) or self._other_kind_of_group(positions):
            raise Misfit(changed)
        self.check_reading(positions)
        for part, source, _ in self._located(positions):
            if part.loading:  # Older positions do not say.
                part.loading.divisible = source.divisible
        offers = self._pinned_offers(positions)
        fitted = data_changes.fit(positions, offers, self.readers, self.tokens, self._new_loading(offers))
        if fitted.positions.packs and not self.is_text:
            raise Misfit(
                f"{'; '.join(fitted.changes)}, and the batches of the recipe's own collator cannot be cut anew"
            )
        self._check_sizes(fitted.positions)
        self._mark_processed(fitted.positions)
        fitted.positions.sizeless = not self.group_size
        return fitted

    def check_reading(self, positions: Positions) -> None:
        """Raises Misfit if this launch lacks some of the job's files, or would read them in another way."""
        for part, source, files in self._located(positions):
            loading = part.loading
            if loading.outline != source.outline if loading else source.access != "indexed":
                how = f" ({source.outline or 'plain'}, and was {loading.outline or 'plain'})" if loading else ""
                raise Misfit(f"{source.name} is packed or collated in another way{how}")
            if loading and loading.context not in (None, self.context):
                raise Misfit(f"training.seq_len is {self.context}, and {source.name} was packed for {loading.context}")
            if part.processed and data_changes.differing_marks(part.processed, self._marks(part, source, files)) > 1:
                raise Misfit(f"the recipe's processor makes other tokens of {source.name}")

    def shortfall(self, positions: Positions) -> str:
        """Names a file of the job that may only be away: it is gone from its usual place, or cut short there."""
        offers = self.corpus.offers(undivided=positions.undivided)
        with contextlib.suppress(Misfit):
            data_changes.locate(positions, offers)
            return ""
        for number, name in enumerate(positions.names):
            wanted = [file for part in positions.parts if part.source == number for file in part.files]
            for offer in offers:
                if offer.name == name and offer.weight and (lack := _lacking(wanted, offer)):
                    return f"{lack} ({offer.problem})" if offer.problem else lack
        return ""

    def _pinned_offers(self, positions: Positions) -> list[Source]:
        """Gives the offers at the job's commits on the Hub.

        Positions from before there were pins take theirs now, which is no change of the data.
        """
        for part, source, files in self._located(positions):
            if source.hub and not any(file.digest for file in part.files if source.on_hub(file)):
                pinned = source.pinned([]).files
                pairs = zip(part.files, files, strict=True)
                part.files = [pinned[number] if source.on_hub(file) else file for file, number in pairs]
        stored = [file for part in positions.parts for file in part.files]
        return [offer.pinned(stored) for offer in self.corpus.offers(undivided=positions.undivided)]

    def _located(self, positions: Positions) -> list[tuple[Part, Source, list[int]]]:
        offers = self.corpus.offers(undivided=positions.undivided)
        found = data_changes.locate(positions, offers).items()
        return [(positions.parts[number], offers[offer], files) for number, (offer, files) in found]

    def _mark_processed(self, positions: Positions) -> None:
        """Stores marks of what a recipe's processor makes of each source.

        The first part of a source speaks for the others.
        """
        located = self._located(positions) if self.corpus.of_recipe else []
        for part, source, files in {each[0].source: each for each in reversed(located)}.values():
            part.processed = self._marks(part, source, files)

    def _marks(self, part: Part, source: Source, files: list[int]) -> str:
        if not source.processed:
            return ""
        if (key := (id(source), part.source, tuple(files))) not in self._marked:
            with blaming_the_recipe():
                self._marked[key] = source, processed_marks(self.build(source.processed(files), part.source))
        return self._marked[key][1]

    def _new_loading(self, offers: Sequence[Source]) -> data_changes.NewLoading:
        return lambda offer, files: offers[offer].loading(
            files, self.readers, self.tokens, self.context, repeat=self.repeat
        )

    def _check_sizes(self, positions: Positions) -> None:
        readers = max(self.readers, self.most_shares * self.data_ranks)
        for name, samples in _samples(positions):
            if samples < readers:
                raise BadInput(f"The data has {samples} samples, fewer than its {readers} readers, in {name}")

    def _other_kind_of_group(self, positions: Positions) -> str:
        if self.group_size and set(positions.orders) - {0}:
            return "it was written with no known group size, when each replica read all the data in its own order"
        shared = not positions.sizeless and positions.orders.keys() == {0}
        if not self.group_size and shared and positions.orders[0].readers > self.data_ranks:
            return "it was written by a group of known size, and this launch names none"
        return ""

    def _of_format_1(self, state: dict[str, Any]) -> Positions:
        """Reads the positions of checkpoint format 1.

        That format kept no list of files, so the data has to be as it was for its files to be learned.
        """
        identity = dict(state["identity"])
        name, tokens = identity.pop(_DATA_IN_FORMAT_1), identity.pop(_TOKENS_IN_FORMAT_1)
        source, *others = self.corpus.offers(undivided=True)
        if others or source.name_in_format_1() != name:
            now = "a mix" if others else repr(source.name_in_format_1())
            raise Misfit(
                f"the data is {now} here and {name!r} there (a checkpoint of format 1 has to be resumed and saved "
                "once with its data unchanged, before that can grow)"
            )
        if source.packs_by_context and tokens != self.tokens:  # It kept no seq_len, which may be what has changed.
            raise Misfit(
                f"a microbatch has {self.tokens} tokens here and {tokens} there (with this packing, a checkpoint of "
                "format 1 has to be resumed and saved once with its microbatch unchanged)"
            )
        by_state = source.access == "indexed" and not self.corpus.of_recipe
        loading = Loading(
            tokens=tokens,
            context=self.context if source.packs_by_context else None,
            outline=source.outline,
            hashed_with="state" if by_state else "index",
        )
        part = Part(source=0, files=source.files, loading=loading, tokens=tokens * batches_read(state))
        positions = Positions.of_format_1(state, part)
        undivided = len(self.corpus.sources) > 1
        return positions.model_copy(
            update={"identity": identity, "names": [source.name], "weights": [source.weight], "undivided": undivided}
        )


def _samples(positions: Positions) -> Iterator[tuple[str, int]]:
    """Gives the name of each source that is read, and the documents of its largest part, where those are known."""
    for source, (name, weight) in enumerate(zip(positions.names, positions.weights, strict=True)):
        if weight and (largest := max(part.documents for part in positions.parts if part.source == source)):
            yield name, largest


def _lacking(wanted: Sequence[File], offer: Source) -> str:
    """Names a file that is gone or cut short, unless the offer has nothing of these files and so is other data."""
    contents = {(file.documents, file.marks, file.size) for file in offer.files}
    by_name = {file.name: file for file in offer.files}
    others = [file for file in wanted if (file.documents, file.marks, file.size) not in contents]
    if cut := next((file for file in others if file.name in by_name and _may_begin(file, by_name[file.name])), None):
        return f"The job's {cut.name} has {by_name[cut.name].size} bytes in {offer.name}, and had {cut.size}"
    gone = collections.Counter(file.name for file in wanted) - collections.Counter(file.name for file in offer.files)
    if (offer.problem or len(others) < len(wanted)) and (names := [file.name for file in others if file.name in gone]):
        return f"The job's data includes {names[0]}, which is not in {offer.name}"
    return ""


def _may_begin(file: File, part: File) -> bool:
    """Says whether `part` may be the start of `file`, as it is while that is copied."""
    alike = part.marks[:_MARK_DIGITS] == file.marks[:_MARK_DIGITS]
    return part.size < file.size and (alike or part.documents == 1 or not part.size)


def batches_read(state: dict[str, Any]) -> int:
    """Counts the microbatches behind stored positions of either format."""
    if "deals" not in state:
        return Positions.model_validate(state).batches
    deals = map(Deal.model_validate, state["deals"].values())
    return sum(deal.batches_read(stream) for deal in deals for stream in range(deal.streams))
