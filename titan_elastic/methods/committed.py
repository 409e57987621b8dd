"""One rank's training state as of the last outer step of DiLoCo or LocalSGD.

It lies in host memory, pinned for a GPU, and the model with its inner optimizer is a working copy. So an interval can
be given up, and a heal or a save in the middle of one sees committed state only.
"""

import math
import threading
import weakref
from collections.abc import Collection, Mapping

import torch

from titan_elastic.config.schema import CHUNK, FaultTolerance
from titan_elastic.config.semisync import packs
from titan_elastic.methods.flat import Flat
from titan_elastic.methods.outer import Gradient, Mean, OuterOptimizer, Sharding, Tensors
from titan_elastic.methods.packed import GATHERED_BYTES, Packed, PackedMean, room_for_packed
from titan_elastic.protocol.intervals import Interval
from titan_elastic.runtime.host_memory import Layout, copy_and_wait, host_tensors, passing_copy

_FEWEST_AT_ONCE = 1 << 15


class CommittedState:
    """Takes and holds plain tensors: this rank's shards. No copy is under way when one of its methods returns.

    `live` is always the whole working copy, by name. Its weights are the names that have a fragment in `fragments`.
    Of those, the `buffers` are averaged, with no momentum. The `untrained` are not sent where gradients are
    packed, since those levels have no zero. `OuterOptimizer` explains `shardings`.
    """

    def __init__(
        self,
        settings: FaultTolerance,
        live: Tensors,
        fragments: Mapping[str, int],
        buffers: Collection[str],
        device: torch.device,
        untrained: Collection[str] = (),
        shardings: Mapping[str, Sharding] | None = None,
    ) -> None:
        self.device = device
        self._settings = settings
        self._untrained = untrained if packs(settings) else ()
        self._firsts = firsts = _first_names(live, fragments)
        unique = {name: live[name] for name in dict.fromkeys(firsts.values())}
        weights = [name for name in unique if name in fragments]
        self._fragments = {name: fragments[name] for name in weights if live[name].is_floating_point()}
        # A replica that takes over all the shared weights at each sync has none of its own to keep.
        has_own = settings.num_fragments > 1 or settings.fragment_update_alpha or packs(settings)
        self._alike = set(() if has_own else self._fragments)
        kinds = {
            "shared": weights,
            "own": [name for name in unique if name not in self._alike],
            "momentum": [n for n in self._fragments if n not in buffers and settings.semi_sync_method == "diloco"],
            "errors": list(self._fragments) if settings.should_quantize and not packs(settings) else [],
        }
        layouts: dict[tuple[str, str], Layout] = {
            (kind, name): (live[name].shape, live[name].dtype if kind in ("shared", "own") else torch.float32)
            for kind, names in kinds.items()
            for name in names
        }
        tensors = host_tensors(layouts, device)
        self._shared, self._own, self.momentum, self.errors = (
            {name: tensors[kind, name] for name in names} for kind, names in kinds.items()
        )
        self.shared = {name: self._shared[first] for name, first in firsts.items() if first in self._shared}
        self._apart: dict[str, torch.Tensor] = {}
        """Own weights that a load brought though the settings keep none. They last until the next outer step."""
        self._copies: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self._copying = threading.Lock()
        self._outer = OuterOptimizer(
            settings, self._shared, self.momentum, self.errors, shardings or {}, buffers, device
        )
        for zeros in (*self.momentum.values(), *self.errors.values()):
            zeros.zero_()
        self.start_from(live)

    def start_from(self, live: Tensors) -> None:
        """Commits the working copy as it is, with its weights as the shared ones. Only for a state at step 0."""
        self._copies.clear()
        copy_and_wait([(kept, live[name]) for name, kept in (*self._shared.items(), *self._own.items())], self.device)

    def own(self) -> dict[str, torch.Tensor]:
        """Gives the committed form of the working copy. Its weights may be the shared ones themselves."""
        unique = self._shared | self._own | self._apart
        return {name: unique[first] for name, first in self._firsts.items()}

    def own_to_load(self, *, weights_differ: bool) -> dict[str, torch.Tensor]:
        """Gives the tensors that a stored `own` is to be read into, none of them shared. Call `rewind` afterwards."""
        self._apart = {name: passing_copy(self._shared[name]) for name in self._alike if weights_differ}
        return {name: t for name, t in self.own().items() if weights_differ or self._firsts[name] not in self._alike}

    def outer_gradient(self, interval: Interval, live: Tensors, weight: float = 1.0) -> Gradient:
        """`weight` is this replica's in the mean. A packed gradient is weighted by those who receive it."""
        names = self._names(interval)
        if interval.packed:
            return self._outer.packed_gradient(names, live)
        gradient = self._outer.gradient(names, live, weight)
        assert isinstance(gradient.values, Flat)
        self._fit_to_the_link(gradient.values)
        return gradient

    def empty_gradient(self, interval: Interval) -> Flat | Packed:
        """Gives an outer gradient that adds nothing."""
        if not interval.packed:
            return self._fit_to_the_link(Flat(sum(self.sizes(interval).values()), self.device).zero_())
        return Packed(room_for_packed(self.packed_shape(interval), self.device).rows.zero_())

    def packed_shape(self, interval: Interval) -> tuple[int, int]:
        return self._outer.packed_shape(self._names(interval))

    def outer_step(self, interval: Interval, mean: Mean | PackedMean, live: Tensors) -> None:
        """Takes the outer step, and commits the working copy."""
        self._copies.clear()
        self._apart = {}
        self._outer.step(self._names(interval), mean, live, interval.alpha)
        copy_and_wait([(kept, live[name]) for name, kept in self._own.items()], self.device)

    def follow(self, interval: Interval, mean: Mean | PackedMean) -> None:
        """Takes an outer step that others have computed. It changes only the shared weights and the momentum."""
        self._copies.clear()
        self._outer.step_shared(self._names(interval), mean)

    def sizes(self, interval: Interval) -> dict[str, int]:
        """Gives the number of values of each weight in an interval's outer gradient, in their order."""
        return self._outer.sizes(self._names(interval))

    def rewind(self, live: Tensors) -> None:
        """Resets the working copy to the last outer step, or to what has been loaded since."""
        self._copies.clear()
        unique = self._shared | self._own | self._apart
        copy_and_wait([(live[name], kept) for name, kept in unique.items()], self.device)

    def restart_own(self) -> None:
        """Has this replica's own weights start again from the shared ones, with no error. Call `rewind` afterwards."""
        self._apart = {}
        for name in self._shared.keys() & self._own.keys():
            self._own[name].copy_(self._shared[name])
        for error in self.errors.values():
            error.zero_()

    def share_weights_of(self, live: Tensors) -> None:
        """Makes the working copy's weights the shared ones."""
        self._copies.clear()
        copy_and_wait([(shared, live[name]) for name, shared in self._shared.items()], self.device)

    def show_shared(self, live: Tensors) -> None:
        """Puts the shared weights into the working copy, until the next `rewind`."""
        copy_and_wait([(live[name], shared) for name, shared in self._shared.items()], self.device)

    def frozen(self, tensor: torch.Tensor) -> torch.Tensor:
        """Gives a copy of one of this state's tensors, for a save that goes on beside training.

        Saves of the same state share their copies, and a copy is freed when the last of them drops it.
        """
        with self._copying:
            if (copy := self._copies.get(id(tensor))) is None:
                copy = self._copies[id(tensor)] = passing_copy(tensor)
        return copy

    def _fit_to_the_link(self, dense: Flat) -> Flat:
        """Has the dense sync that closes a run of packed ones go in collectives that are no larger than theirs.

        Each has the same deadline, and the link is known to keep that only for so many bytes.
        """
        if packs(self._settings):
            shapes = (self.packed_shape(Interval(0, 0, [each], 0.0)) for each in range(self._settings.num_fragments))
            bytes_a_value = 2 if self._settings.should_quantize else 8  # A sum crosses the link twice.
            largest = min(max(map(math.prod, shapes)), GATHERED_BYTES)
            dense.at_once = max(largest // bytes_a_value // CHUNK * CHUNK, _FEWEST_AT_ONCE)
        return dense

    def _names(self, interval: Interval) -> list[str]:
        names = (name for name, fragment in self._fragments.items() if fragment in interval.fragments)
        return [name for name in names if name not in self._untrained]


def _first_names(live: Tensors, weights: Collection[str]) -> dict[str, str]:
    """Maps each name to its tensor's first name. Tied weights have several, and are synchronised under the first."""
    seen: dict[object, str] = {}
    places = {name: (name in weights and t.numel() and t.data_ptr()) or name for name, t in live.items()}
    return {name: seen.setdefault(place, name) for name, place in places.items()}
