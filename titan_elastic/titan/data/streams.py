"""The job's data: every reader's place, and the microbatches of the next step. A place moves only on a commit."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
from torchtitan.components.data.collators import TextCollator
from torchtitan.components.data.dataset import TextSequence
from torchtitan.components.data.loader import BaseDataLoader, GrainDataLoader

from titan_elastic.config import environment
from titan_elastic.config.data_sections import Dataloader
from titan_elastic.config.errors import BadInput
from titan_elastic.config.exactness import is_exact
from titan_elastic.config.resolve import first_shares, group_size
from titan_elastic.corpus.files import Outage, Unreadable
from titan_elastic.history import events
from titan_elastic.job.data_waits import Patience, Wait
from titan_elastic.job.peer_server import send_json
from titan_elastic.job.process import Process
from titan_elastic.protocol import data_accounts
from titan_elastic.protocol.data_changes import Misfit, dealt_anew, reweighed, signature
from titan_elastic.protocol.exits import Objection, Stop, refusal
from titan_elastic.protocol.positions import Order, Place, Positions, Span, extend_spans, merged
from titan_elastic.protocol.progress import Progress
from titan_elastic.runtime.ranks import Ranks
from titan_elastic.titan.data.hub_revisions import commit_of
from titan_elastic.titan.data.outages import NoBatch, bad_data, naming_outages
from titan_elastic.titan.data.read_ahead import ReadAhead
from titan_elastic.titan.data.readers import Pipelines, build_context, whole_data
from titan_elastic.titan.data.resuming import Launch, batches_read
from titan_elastic.titan.data.sources import Corpus

T = TypeVar("T")


@dataclass
class Taken:
    batches: list[Any] = field(default_factory=list)
    reads: list[list[int]] = field(default_factory=list)
    """For each batch: its stream, its index there, its epoch, and its reader."""
    hashes: list[str] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    places: dict[int, Place] = field(default_factory=dict)
    """Where the readers stand after these batches."""
    by_share: list["Taken"] = field(default_factory=list)

    def count_in(self, more: "Taken") -> None:
        """Adds what the history records of more batches, and not the batches themselves."""
        self.reads += more.reads
        self.hashes += more.hashes
        extend_spans(self.spans, more.spans)

    @property
    def record(self) -> dict[str, Any]:
        return {"reads": self.reads, "spans": [list(span) for span in self.spans]}


class Streams(BaseDataLoader):
    """Keeps the positions, on the training thread. Whatever looks at the data runs in another, and is waited for."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        loader: GrainDataLoader.Config
        """Gives the order, the collator and the way of reading. Each part of the corpus brings its own dataset."""
        corpus: Corpus
        settings: Dataloader
        patience: Patience
        """Governs every wait for the data but that for a batch."""
        replica: int
        group_size: int
        """The number of shares that the data is first dealt into. 0 where that is unknown."""
        most_shares: int = 0

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        tokenizer: Any,
        max_context_length: int,
        num_tokens_per_microbatch: int,
        **_: Any,
    ) -> None:
        self._config, self._data_rank = config, dp_rank
        self._order = 0 if config.group_size else config.replica
        self._loader = replace(config.loader, seed=config.loader.seed + self._order)
        self._arguments = {
            "tokenizer": tokenizer,
            "max_context_length": max_context_length,
            "num_tokens_per_microbatch": num_tokens_per_microbatch,
        }
        self._launch = Launch(
            corpus=config.corpus,
            identity={
                "dataloader.shuffle": config.loader.shuffle,
                "dataloader.seed": config.loader.seed,
                "the tokenizer's vocabulary": tokenizer.get_vocab_size(),
            },
            group_size=config.group_size,
            most_shares=config.most_shares,
            data_ranks=dp_world_size,
            tokens=num_tokens_per_microbatch,
            context=max_context_length,
            repeat=config.loader.repeat,
            build=lambda documents, source: documents.build(
                context=build_context(config.loader, self._arguments),
                dataset_iteration_policy=whole_data(config.loader.seed + source, shuffle=False, repeat=False),
            ),
            is_text=type(config.loader.collator) is TextCollator.Config,
        )
        self._reading: ReadAhead | None = None
        self._dealt: Pipelines | None = None
        """Over the positions of a new deal, until a step that used it moves them."""
        self._pipelines = self._look(lambda: self._pipelines_for(self._launch.first_positions()))

    def __iter__(self) -> Iterator[Any]:
        """Yields nothing: batches come from `take`, since they depend on the step's members."""
        return iter(())

    @property
    def positions(self) -> Positions:
        return self._pipelines.positions

    @property
    def room_for_shares(self) -> int:
        return self._launch.room_for_shares(self.positions)

    def signature(self) -> str:
        """Gives a hash of the files that the job reads, which may be fewer than this launch found.

        Before the first batch it also tells the commits on the Hub and how streams are cut, so that replicas which
        differ in those begin different lineages, and heal. Later it does not: a finished run's is compared with
        `Corpus.signature`. A start does that before it takes any weights that were set live, so these are the config's.
        """
        parts, weights = self.positions.parts, list(self.positions.weights)
        for number, (source, _) in self._pipelines.found.items():
            if source.weight_in_file is not None:
                weights[parts[number].source] = source.weight_in_file
        files = ([file for part in parts if part.source == n for file in part.files] for n in range(len(parts)))
        of_files = signature(zip(weights, files, strict=False))
        by_rows = [f"rows of {n}" for n, part in enumerate(parts) if part.loading and part.loading.by_rows]
        return of_files if self.positions.batches else "@".join([of_files, *self._commits(), *by_rows])

    def _commits(self) -> list[str]:
        parts, found = self.positions.parts, self._pipelines.found.items()
        return sorted(
            commit_of(file.digest) for n, (source, _) in found for file in parts[n].files if source.on_hub(file)
        )

    def compare_with_job(self, process: Process) -> None:
        """Raises Stop if a running replica reads data that this one lacks. A heal would find it too, but stall all."""
        described = {"identity", "weights", "names", "parts", "undivided"}
        process.server.handlers["data"] = lambda connection, _: send_json(
            connection, self.positions.model_dump(mode="json", include=described)
        )
        if process.roster and (theirs := process.roster.ask_a_senior({"op": "data"})):
            self._look(lambda: self._find_or_leave(Positions.model_validate(theirs)))

    def describe(self, note: Any = None) -> dict[str, int]:
        """Gives the deal of this replica, or of the one that sent `note`."""
        positions, order = self._in_use.positions, self._order_of(self._order)
        return {
            "streams": order.readers if positions.packs else order.deal(0).streams,
            "readers": order.readers,
            "order": note[0] if note else self._order,
            "restarts": positions.restarts,
        } | ({"first": positions.first_index} if positions.first_index else {})

    def deal(self, shares: int, ranks: Ranks) -> None:
        """Has the next step read the data as it is when dealt into so many shares. A collective of all ranks.

        The positions stay as they are until `advance`.
        """
        readers = shares * self._launch.data_ranks
        if not shares or (0 in self._in_use.positions.orders and self._order_of(0).readers == readers):
            return
        self.close()
        self._dealt = None
        if self.positions.orders.setdefault(0, Order(readers=readers)).readers != readers:
            positions = Positions.model_validate(merged(ranks.gather(self.state_dict())))
            self._dealt = self._pipelines_for(dealt_anew(positions, readers))

    def new_deal(self) -> dict[str, Any] | None:
        """Gives the fields of a `data.changed` event, if the step that is under way deals the data anew."""
        if not (self._dealt and self.positions.batches):
            return None
        reason = f"the readers are {self._order_of(0).readers}, and were {self.positions.orders[0].readers}"
        return {"reason": reason, **data_accounts.remainder(self._dealt.positions)}

    def take(
        self, shares: Sequence[int], count: int, process: Process, after: Taken | None = None, *, once: bool = False
    ) -> Taken:
        """Gives `count` batches for each of those shares, `after` any not committed. Raises NoBatch.

        With `once`, they are another replica's, and this one goes on reading ahead in its own.
        """
        seconds, stops = self._config.settings.retry_timeout_seconds, process.stops
        patience = Patience(seconds, process.history.emit, stops.reason_to_stop_waiting, process.monitor.tick)
        try:
            if self._config.corpus.problem and not self.positions.batches:
                patience.look(self._require_all_files)
            return self._take(shares, count, Wait(patience), after, once=once)
        except BadInput as error:
            raise bad_data(str(error)) from None
        except Stop as stop:
            self.close()
            raise NoBatch(stop.why) from None

    def _take(self, shares: Sequence[int], count: int, wait: Wait, after: Taken | None, *, once: bool) -> Taken:
        order, data_ranks = self._order_of(self._order), self._launch.data_ranks
        reading = self._reading = self._reading or ReadAhead(self._in_use, order, self._config.corpus)
        taken, ready = Taken(places=dict(after.places) if after else {}), {} if once else reading.collect(wait)
        readers = [(share if self._is_shared else 0) * data_ranks + self._data_rank for share in shares]
        for reader in readers:
            taken.by_share.append(share := Taken())
            for _ in range(count):
                place = taken.places.get(reader) or order.place(reader)
                ever_read = bool(place.batches or order.places or order.earlier_batches)
                one = ready.get((reader, place.batches)) or reading.read(reader, place, wait, ever_read=ever_read)
                for each in (taken, share):
                    each.batches.append(one.batch)
                    each.count_in(Taken([], [one.read], [one.hash], one.spans))
                    each.places[reader] = one.after
        if not once:
            reading.begin({reader: taken.places[reader] for reader in readers}, count)
        return taken

    def made_up_batch(self, most_tokens: int | None = None) -> Any:
        """Gives a microbatch of random tokens, and reads no data. None where a recipe's collator wants other rows."""
        if not self._launch.is_text:
            return None
        context = self._pipelines.context
        size, length = min(context.num_tokens_per_microbatch, most_tokens or sys.maxsize), context.max_context_length
        tokens = np.random.default_rng(self._data_rank).integers(context.tokenizer.get_vocab_size(), size=size + 1)
        cuts = range(length, size, length)
        rows = zip(np.split(tokens[:-1], cuts), np.split(tokens[1:], cuts), strict=True)
        collate = self._pipelines.collator(num_tokens_per_microbatch=size)
        return collate([TextSequence(input_ids=inputs, labels=labels) for inputs, labels in rows])

    def note(self, taken: Taken) -> Any:
        """Gives what the other members need, to follow this rank's readers: its order, their places, and the shares."""
        places = taken.places.items()
        after = {str(reader): place.model_dump(mode="json", exclude_defaults=True) for reader, place in places}
        return [self._order, after, self._order_of(0).readers // self._launch.data_ranks if self._is_shared else 0]

    def follow(self, notes: Sequence[Any], ranks: Ranks) -> None:
        """Moves past a step in which this replica took no part. A collective of all ranks."""
        (_, _, shares), *_ = notes
        self.deal(shares, ranks)
        self.advance(notes)

    def advance(self, notes: Sequence[Any]) -> None:
        self._pipelines, self._dealt = self._in_use, None
        for order, places, _ in notes:
            self._order_of(order).advance({int(n): Place.model_validate(place) for n, place in places.items()})

    def state_dict(self) -> dict[str, Any]:
        return self.positions.model_dump(mode="json")

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes over stored positions. Raises Stop if these positions are in data that this replica does not have."""
        self.close()
        positions = Positions.model_validate(state_dict)
        self._pipelines, self._dealt = self._look(lambda: self._find_or_leave(positions)), None

    def fitted(self, state: dict[str, Any], process: Process, progress: Progress) -> dict[str, Any]:
        """Gives a checkpoint's positions, carried over to this launch, and records what changed. Raises BadInput.

        A deal that the job made while it ran stays, unless this launch has another `group_size`. An exact one stays.
        """
        self._wait_for_files(state)
        size, stored = group_size(process.settings), progress.assignment
        shares = len(stored.owners) if stored.configured == size else size
        if is_exact(process.settings):
            shares = (progress.pins and progress.pins.shares) or first_shares(process.settings)
        launch = replace(self._launch, group_size=shares)
        step, lineage = progress.step, progress.lineage
        try:
            positions, changes = self._look(lambda: launch.fit(state))
        except Misfit as misfit:
            return self._started_again(state, str(misfit), process).model_dump(mode="json")
        if changes:
            remainder = data_accounts.remainder(positions)
            process.history.emit(
                events.DATA_CHANGED, step=step, lineage=lineage, reason="; ".join(changes), **remainder
            )
        return positions.model_dump(mode="json")

    def reweigh(self, weights: list[float], ranks: Ranks) -> None:
        """Goes on from the same places, with other weights for the sources. A collective of all ranks."""
        corpus = self._config.corpus
        if weights != corpus.weights:
            corpus.reweigh(weights)
            self.close()
            positions = Positions.model_validate(merged(ranks.gather(self.state_dict())))
            self._pipelines, self._dealt = self._pipelines_for(reweighed(positions, corpus.sources)), None

    def close(self) -> None:
        """Lets go of the readers, and of any read that is under way. It waits for neither."""
        reading, self._reading = self._reading, None
        if reading:
            reading.close()

    @property
    def _in_use(self) -> Pipelines:
        return self._dealt or self._pipelines

    @property
    def _is_shared(self) -> bool:
        """Says whether the replicas share one order of the data."""
        return self._config.group_size > 0

    def _look(self, call: Callable[[], T]) -> T:
        """Runs a call that may read the data in another thread, and waits out an outage. Raises Stop."""

        def attempt() -> T:
            try:
                with naming_outages():
                    return call()
            except Unreadable as error:  # These files were there when the launch looked.
                raise Outage(str(error)) from None

        return self._config.patience.look(attempt)

    def _wait_for_files(self, state: dict[str, Any]) -> None:
        """Waits until the files of a checkpoint's positions are back, so that an outage is not taken for a change."""
        stored = None if "deals" in state else Positions.model_validate(state)

        def require_files() -> None:
            if stored and self._launch.shortfall(stored):
                self._config.corpus.look_again()
                if lack := self._launch.shortfall(stored):
                    raise Outage(f"{lack}. To start the data again without it, set dataloader.allow_repeated_data")

        try:
            self._look(require_files)
        except Stop as stop:
            consents = self._config.settings.allow_repeated_data and not environment.is_restart()
            if not consents or stop.why.reason != "data_unavailable":
                raise
        if not self.positions.batches:
            self._look(self._require_all_files)

    def _require_all_files(self) -> None:
        """Raises what is wrong with a file that was left out, as Outage if it cannot be read."""
        corpus = self._config.corpus
        if isinstance(corpus.problem, Unreadable):
            corpus.look_again()
        if problem := corpus.problem:
            raise (Outage if isinstance(problem, Unreadable) else BadInput)(str(problem))

    def _started_again(self, state: dict[str, Any], reason: str, process: Process) -> Positions:
        read = batches_read(state)
        if not self._config.settings.allow_repeated_data:
            raise BadInput(
                f"The checkpoint's data positions do not fit this launch: {reason}. Every stream would start from its "
                f"beginning, so the {read} batches already trained on could be repeated. "
                "To accept that, set dataloader.allow_repeated_data = true"
            )
        process.history.emit(events.DATA_RESTARTED, reason=reason, batches=read)
        return self._look(lambda: self._launch.first_positions(restarts=state["restarts"] + 1))

    def _find(self, positions: Positions) -> Pipelines:
        self._launch.check_reading(positions)
        return self._pipelines_for(positions)

    def _pipelines_for(self, positions: Positions) -> Pipelines:
        return Pipelines(positions, self._config.corpus, self._loader, self._arguments)

    def _find_or_leave(self, positions: Positions) -> Pipelines:
        with contextlib.suppress(Misfit):
            return self._find(positions)
        self._config.corpus.look_again()  # The job may have taken in a file that came after this process looked.
        try:
            return self._find(positions)
        except Misfit as misfit:
            if lack := self._launch.shortfall(positions):
                raise Outage(lack) from None
            if problem := self._config.corpus.problem:
                raise problem from None
            reason = f"the data differs from that of the running job: {misfit}"
            raise Stop(refusal(self._config.replica, Objection("data", reason))) from None

    def _order_of(self, number: int) -> Order:
        if number not in (orders := self._in_use.positions.orders):
            orders[number] = Order(readers=self._launch.readers)
        return orders[number]
