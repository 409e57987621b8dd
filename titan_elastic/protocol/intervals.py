"""Semi-synchronous training's plan: which weights form a fragment, and when each is synchronised.

A *sync interval* is the inner steps between two outer steps. A *sync period* of `sync_steps` has one sync interval for
each fragment.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from titan_elastic.config.errors import BadInput
from titan_elastic.config.models import RENAMED_MODULES
from titan_elastic.config.resolve import stride
from titan_elastic.config.schema import Settings
from titan_elastic.config.semisync import packs

_KEY = "fault_tolerance.module_fqns_per_model_fragment"
_LAYER = re.compile(r"layers\.(\d+)\.")


class Interval(NamedTuple):
    last: int
    """The interval's last inner step, which is also the number of its outer step."""
    sends_after: int
    """The inner step after which the outer gradient is taken."""
    fragments: list[int]
    alpha: float
    """The share of a replica's own weights that it keeps."""
    packed: bool = False
    """Only a part of the outer gradient is sent, and the rest stays in the replica's own weights."""


def next_interval(step: int, settings: Settings) -> Interval:
    """Gives the sync interval that follows `step`.

    A run closes with a dense sync of everything, if it ends inside a sync period or its replicas keep a rest.
    """
    ft, length, end = settings.fault_tolerance, stride(settings), settings.training.steps
    last = (step // length + 1) * length
    if last >= end and (end % ft.sync_steps or packs(ft)):
        return Interval(end, end, list(range(ft.num_fragments)), 0.0)
    fragment = (last // length - 1) % ft.num_fragments
    sends_after = max(last - ft.fragment_sync_delay, step + 1)
    return Interval(last, sends_after, [fragment], ft.fragment_update_alpha, packs(ft))


def crosses(before: int, after: int, interval: int) -> bool:
    """Says whether a commit reaches, or passes, a multiple of `interval`."""
    return after // interval > before // interval


def assign_fragments(names: Sequence[str], count: int, modules: Sequence[Sequence[str]]) -> dict[str, int]:
    """Gives the fragment of each weight of the whole model."""
    return _as_listed(names, modules) if modules else _evenly(names, count)


def _evenly(names: Sequence[str], count: int) -> dict[str, int]:
    """Divides the layers evenly among the fragments.

    The embeddings count as a first layer, and all else outside the layers as a last.
    """
    places = {
        name: int(layer[1]) if (layer := _LAYER.match(name)) else -1 if "embed" in name.split(".")[0] else len(names)
        for name in names
    }
    parts = sorted(set(places.values()))
    if count > len(parts):
        raise BadInput(f"fault_tolerance.num_fragments is {count}, and this model can be cut into at most {len(parts)}")
    return {name: parts.index(place) * count // len(parts) for name, place in places.items()}


def _as_listed(names: Sequence[str], modules: Sequence[Sequence[str]]) -> dict[str, int]:
    found: dict[str, int] = {}
    for fragment, listed in enumerate(modules):
        for module in listed:
            prefix = RENAMED_MODULES.get(module, module)
            if not (matches := [name for name in names if f"{name}.".startswith(f"{prefix}.")]):
                raise BadInput(f"{_KEY} names {module!r}, which this model lacks. It has {_modules(names)}")
            if twice := [name for name in matches if name in found]:
                raise BadInput(f"{_KEY} lists {twice[0]} twice")
            found |= dict.fromkeys(matches, fragment)
    if left := [name for name in names if name not in found]:
        raise BadInput(f"{_KEY} leaves out {_modules(left)}, which would never be synchronised")
    return found


def _modules(names: Sequence[str]) -> str:
    return ", ".join(dict.fromkeys(".".join(name.split(".")[: 2 if _LAYER.match(name) else 1]) for name in names))
