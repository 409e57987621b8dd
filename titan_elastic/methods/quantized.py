"""A sum over the members that sends 8 bits for each value. It gives the same bits on any device."""

from collections.abc import Sequence

import torch

from titan_elastic.methods.flat import divide_
from titan_elastic.runtime.devices import host_buffer
from titan_elastic.runtime.host_memory import copy_and_wait, fetch
from titan_elastic.runtime.peers import Peers

BLOCK = 256
"""So many values share a scale."""
_SCALE_BYTES = 4
_RUN = 16


def pack(blocks: torch.Tensor) -> torch.Tensor:
    """Quantises each row into its float32 scale, and a byte for each value."""
    scales = divide_(blocks.abs().amax(dim=-1, keepdim=True), 127)
    values = (blocks / scales.clamp(min=torch.finfo(torch.float32).tiny)).round_().clamp_(-127, 127).to(torch.int8)
    return torch.cat([scales.view(torch.int8), values], dim=-1)


def unpack(packed: torch.Tensor) -> torch.Tensor:
    return packed[..., _SCALE_BYTES:].float().mul_(packed[..., :_SCALE_BYTES].contiguous().view(torch.float32))


def sum_in_order(rows: Sequence[torch.Tensor]) -> torch.Tensor:
    """Adds the rows up as `sum(dim=0)` does on the CPU, in runs of 16, and overwrites them. A GPU has another order."""
    runs = list(rows[::_RUN])
    for number, row in enumerate(rows):
        if number % _RUN:
            runs[number // _RUN].add_(row)
    for run in runs[1:]:
        runs[0].add_(run)
    return runs[0]


class QuantizedSum:
    """Sums over the present members, for values on `device` of up to `most_values` at a time.

    If the members meet in host memory and the device is a GPU, the bytes pass through a pinned stage.
    """

    def __init__(self, peers: Peers, device: torch.device, most_values: int) -> None:
        self._peers = peers
        self._device = device
        most_bytes = (most_values // BLOCK + len(peers.members)) * (BLOCK + _SCALE_BYTES)
        self._stage = None if peers.device.type == device.type else host_buffer(most_bytes, torch.int8, device)

    def add_up(self, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Gives the sum, and this member's error. The members' errors and the sum add up to the true sum.

        Each member adds up one slice and sends it to all, so all unpack the same bytes, and get the same bits.
        """
        peers, members, size = self._peers, len(self._peers.members), len(values)
        if padding := -size % (members * BLOCK):
            values = torch.nn.functional.pad(values, (0, padding))
        slices = values.view(members, -1, BLOCK)
        packed = pack(slices)
        error = slices - unpack(packed)
        total = sum_in_order(unpack(self._from_peers(peers.deal_out(self._to_peers(packed)))).unbind())
        packed = pack(total)
        error[peers.position].add_(total - unpack(packed))
        total = unpack(self._from_peers(torch.stack(peers.gather(self._to_peers(packed)))))
        return total.flatten()[:size], error.flatten()[:size]

    def _to_peers(self, packed: torch.Tensor) -> torch.Tensor:
        if self._stage is None:
            return packed
        staged = self._stage[: packed.numel()].view(packed.shape)
        copy_and_wait([(staged, packed)], self._device)
        return staged

    def _from_peers(self, packed: torch.Tensor) -> torch.Tensor:
        """Follows a `_to_peers`, which has waited until the device was done with the stage."""
        if self._stage is None:
            return packed
        return fetch(self._stage[: packed.numel()].view(packed.shape).copy_(packed), self._device)
