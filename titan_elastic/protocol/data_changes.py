"""Decides whether a launch's data is the job's, and carries the job's positions over to what has changed."""

import collections
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

from titan_elastic.protocol.positions import NO_MARK, File, Loading, Order, Part, Place, Positions
from titan_elastic.protocol.progress import fingerprint

_MARK_DIGITS = 4
_MENDED_SHARE = 0.01
"""By how much of its size a streamed file may change when lines are mended."""


class Offer(Protocol):
    """A source, as this launch finds it."""

    @property
    def name(self) -> str: ...

    @property
    def weight(self) -> float: ...

    @property
    def files(self) -> Sequence[File]: ...

    @property
    def grows(self) -> bool:
        """Says whether some of its files can be read apart from the others."""


class Misfit(Exception):
    """The job's positions would mean something else in this data."""


class Found(NamedTuple):
    """Where a part is in this launch's data."""

    offer: int
    files: list[int]


class Fitted(NamedTuple):
    positions: Positions
    changes: list[str]


NewLoading = Callable[[int, Sequence[int]], Loading | None]
"""Says how a new part would be read, given its offer and its files."""


def first_positions(identity: dict[str, object], offers: Sequence[Offer], tokens: int, new: NewLoading) -> Positions:
    parts = [
        Part(source=number, files=list(offer.files), loading=new(number, range(len(offer.files))))
        for number, offer in enumerate(offers)
    ]
    return Positions(
        identity=identity,
        weights=[offer.weight for offer in offers],
        names=[offer.name for offer in offers],
        parts=parts,
        packs=len(parts) > 1 or not parts[0].loading,
        tokens=tokens,
    )


def signature(sources: Iterable[tuple[float, Sequence[File]]]) -> str:
    """Gives a hash of the weights and files that are being read, whatever their order."""
    read = [(weight, files) for weight, files in sources if weight]
    return fingerprint(
        sorted((w, sum(f.documents for f in fs), "".join(sorted(f.marks for f in fs))) for w, fs in read)
    )


def locate(positions: Positions, offers: Sequence[Offer]) -> dict[int, Found]:
    """Finds each part by its files' contents. A source whose weight is 0 may be absent. Raises Misfit."""
    found: dict[int, Found] = {}
    free = set(range(len(offers)))
    for source in sorted(range(len(positions.weights)), key=lambda source: not positions.weights[source]):
        name = positions.names[source]
        parts = {number: part for number, part in enumerate(positions.parts) if part.source == source}
        wanted = [file for part in parts.values() for file in part.files]
        problems = []
        for offer in sorted(free, key=lambda offer: (offers[offer].name != name, offer != source, offer)):
            try:
                files = iter(_match(wanted, offers[offer]))
            except Misfit as problem:
                problems.append(str(problem))
                continue
            found |= {number: Found(offer, [next(files) for _ in part.files]) for number, part in parts.items()}
            free.remove(offer)
            break
        else:
            if not positions.weights[source] and not any(_resembles(offers[offer], name, wanted) for offer in free):
                continue
            if len(positions.weights) > 1 and all(offer.name != name for offer in offers):
                raise Misfit(f"the source {name} is gone (to stop reading one, first resume with its weight at 0)")
            raise Misfit(problems[0] if problems else f"the source {name} is gone")
    return found


def fit(positions: Positions, offers: Sequence[Offer], readers: int, tokens: int, new: NewLoading) -> Fitted:
    """Gives the positions for a launch with these sources, readers and tokens in a microbatch. Raises Misfit."""
    positions, found = positions.model_copy(deep=False), locate(positions, offers)
    positions.parts = [part.model_copy() for part in positions.parts]
    positions.orders = {number: order.model_copy(deep=True) for number, order in positions.orders.items()}
    changes = _follow_edits(positions, offers, found) + _follow_sources(positions, offers, found, new)
    if tokens != positions.tokens:
        changes.append(f"a microbatch has {tokens} tokens, and had {positions.tokens}")
    resized = next((order.readers for order in positions.orders.values() if order.readers != readers), None)
    if resized:
        changes.append(f"the readers are {readers}, and were {resized}")
    if not changes:
        return Fitted(positions, [])

    _close_accounts(positions)
    packs = positions.packs_for(readers) or len(positions.parts) > 1 or tokens != positions.tokens
    if packs and (resized or not positions.packs):
        positions.first_index = positions.unused_index
    for number, order in positions.orders.items():
        if resized:
            positions.orders[number] = order.dealt_to(readers, positions.parts)
        elif packs != positions.packs:
            for place in order.places.values():
                order.earlier_batches, place.batches = order.earlier_batches + place.batches, 0
    positions.packs, positions.tokens = packs, tokens
    positions.change = fingerprint(positions.change, changes, [part.files for part in positions.parts])
    return Fitted(positions, changes)


def dealt_anew(positions: Positions, readers: int) -> Positions:
    """Gives the same unread data to that many readers."""
    if not positions.batches:  # So that streams are cut for the size at which they are first read.
        return positions.model_copy(update={"orders": {0: Order(readers=readers)}})
    parts = [part.model_copy() for part in positions.parts]
    positions = positions.model_copy(update={"parts": parts, "orders": {0: positions.orders[0].model_copy(deep=True)}})
    _close_accounts(positions)
    packs = positions.packs_for(readers)
    positions.first_index = positions.unused_index if packs else positions.first_index
    positions.orders[0], positions.packs = positions.orders[0].dealt_to(readers, parts), packs
    return positions


def reweighed(positions: Positions, offers: Sequence[Offer]) -> Positions:
    """Gives the positions with the weights that the offers have now. No new file or source joins."""
    weights = [0.0] * len(positions.weights)
    for part, (offer, _) in locate(positions, offers).items():
        weights[positions.parts[part].source] = offers[offer].weight
    if weights == positions.weights or not any(weights):
        return positions
    positions = positions.model_copy(update={"weights": weights}, deep=True)
    _close_accounts(positions)
    return positions


def _resembles(offer: Offer, name: str, files: Sequence[File]) -> bool:
    """Says whether reading the offer as a new source would repeat what was read of those files."""
    known = {(file.documents, file.marks) for file in files}
    return bool(offer.weight) and (offer.name == name or any((f.documents, f.marks) in known for f in offer.files))


def _match(wanted: Sequence[File], offer: Offer) -> list[int]:
    """Gives each file's number in the offer. A file may have another name, or a few mended lines, but not both."""
    if wanted == offer.files:  # The usual case, which a rejoin meets four times.
        return list(range(len(wanted)))
    matches: dict[int, int] = {}
    for fields in (("name", "documents", "marks"), ("documents", "marks"), ("name", "documents")):
        if len(matches) == len(wanted):
            break
        key, taken = operator.attrgetter(*fields), set(matches.values())
        candidates = collections.defaultdict[object, collections.deque[int]](collections.deque)
        for number, file in enumerate(offer.files):
            if number not in taken:
                candidates[key(file)].append(number)
        for number, file in enumerate(wanted):
            if number not in matches and (alike := candidates[key(file)]) and _is_same(file, offer.files[alike[0]]):
                matches[number] = alike.popleft()
    if missing := next((file for number, file in enumerate(wanted) if number not in matches), None):
        raise Misfit(_what_became_of(missing, offer))
    if not offer.grows and len(matches) < len(offer.files):
        extra = min(set(range(len(offer.files))) - set(matches.values()))
        raise Misfit(f"{offer.files[extra].name} is new, and {offer.name} cannot take in new files")
    return [matches[number] for number in range(len(wanted))]


def _is_same(file: File, other: File) -> bool:
    if not file.documents and abs(file.size - other.size) > _MENDED_SHARE * file.size:
        return False
    count = len(file.marks) // _MARK_DIGITS
    may_differ = count > 1 and not 0 < file.documents <= count
    return len(file.marks) == len(other.marks) and differing_marks(file.marks, other.marks) <= may_differ


def differing_marks(marks: str, others: str) -> int:
    """Counts the documents that both have marked, and differently."""
    pairs = ((marks[at:][:_MARK_DIGITS], others[at:][:_MARK_DIGITS]) for at in range(0, len(marks), _MARK_DIGITS))
    return sum(one != other and NO_MARK not in (one, other) for one, other in pairs)


def _what_became_of(file: File, offer: Offer) -> str:
    namesake = next((other for other in offer.files if other.name == file.name), None)
    if namesake is None:
        there = f" (it has {offer.files[0].name})" if len(offer.files) == 1 else ""
        return f"the job's data includes {file.name}, which is not in {offer.name}{there}"
    if not file.documents or not namesake.documents:
        if file.documents != namesake.documents:
            return "dataloader.streaming was " + ("off" if file.documents else "on")
        if file.marks == namesake.marks:
            return f"{file.name} has {namesake.size} bytes, and had {file.size}"
    elif namesake.documents != file.documents:
        return f"{file.name} has {namesake.documents} documents, and had {file.documents}"
    return f"{file.name} was replaced: it holds other documents"


def _follow_edits(positions: Positions, offers: Sequence[Offer], found: dict[int, Found]) -> list[str]:
    edited = []
    for number, (offer, files) in found.items():
        part, now = positions.parts[number], [offers[offer].files[file] for file in files]
        pairs = zip(part.files, now, strict=True)
        edited += [new.name for old, new in pairs if old[1:] != new[1:]]
        part.files = now
    return [f"edited: {_some(edited)}"] if edited else []


def _follow_sources(
    positions: Positions, offers: Sequence[Offer], found: dict[int, Found], new: NewLoading
) -> list[str]:
    changes, before = [], positions.weights
    sources = {offer: positions.parts[part].source for part, (offer, _) in found.items()}
    positions.weights, positions.names = [0.0] * len(before), list(positions.names)
    for number, offer in enumerate(offers):
        if number not in sources:
            if not offer.weight:
                continue
            sources[number] = len(positions.weights)
            positions.weights.append(0.0)
            positions.names.append("")
        source = sources[number]
        positions.weights[source], positions.names[source] = offer.weight, offer.name
        known = {part: files for part, (other, files) in found.items() if other == number}
        if files := sorted(set(range(len(offer.files))).difference(*known.values())):
            joined = min((positions.parts[part].on_source_scale(positions.epochs(part)) for part in known), default=0.0)
            part = Part(source=source, files=[offer.files[f] for f in files], joined=joined, loading=new(number, files))
            _note_where_readers_stand(positions, list(known), len(positions.parts))
            changes.append(f"new in {offer.name}: {_some(_names_of_new(part, positions))}")
            positions.parts.append(part)
    if len(positions.weights) > 1 and positions.weights != before:
        changes.append(f"the weights are {positions.weights}, and were {before}")
    return changes


def _note_where_readers_stand(positions: Positions, known: Sequence[int], new: int) -> None:
    """Notes in each bookmark of a new part how far its reader has come.

    Readers may be epochs apart, and each has to read its share of a new part in its own current one.
    """
    for order in positions.orders.values() if known else ():
        progress = zip(*(order.progress(part, positions.parts[part]) for part in known), strict=True)
        for reader, epochs in enumerate(map(min, progress)):
            if math.isfinite(epochs):
                order.places.setdefault(reader, Place()).bookmark(new).joined = epochs


def _names_of_new(part: Part, positions: Positions) -> list[str]:
    """Names a new part's files. Those that repeat a file which the job has come first, and say so."""
    had = {file[1:]: file.name for each in positions.parts for file in each.files if file.size}
    files = sorted(part.files, key=lambda file: file[1:] not in had)
    return [file.name + (f" (a copy of {had[file[1:]]})" if file[1:] in had else "") for file in files]


def _close_accounts(positions: Positions) -> None:
    """Moves the bookmarks' counts into their parts.

    The mix then begins anew, so that it does not make up for what was read under other weights.
    """
    for order in positions.orders.values():
        for place in order.places.values():
            for number, mark in place.bookmarks.items():
                positions.parts[number].tokens += mark.tokens
                positions.parts[number].dropped += mark.dropped
                mark.tokens = mark.dropped = 0


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more files" if len(names) > 3 else "")
