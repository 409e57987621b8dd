"""Packs the largest values of an outer gradient into few bytes, in plain torch operations on any device.

Values are cut into *chunks* of 4096, and each chunk becomes one row of bytes, of a size that follows from the settings:

- Its largest values. Each is a float32, or a sign and a level. The magnitude is then `lowest + level * step`, with a
  `lowest` and a `step` in bfloat16 for the whole chunk.
- Their positions, in the Elias-Fano code: the low bits of each as they are, and all the high bits as one bitmap. That
  takes 2 bits and the logarithm of the mean distance between two positions, where plain positions would take 12.

Only the sender packs, so two devices may pack differently. They unpack the same bytes to the same bits.
"""

import torch

from titan_elastic.config.schema import CHUNK, FaultTolerance

_FLOAT_BITS = 32
_SCALE_BYTES = 4


class Codec:
    def __init__(self, kept: int, bits: int) -> None:
        """`kept` values of each chunk are sent, in `bits` each. All are, if that takes fewer bytes."""
        self._bits = bits
        self._low_bits = (CHUNK // kept).bit_length() - 1
        self._bitmap_bits = kept + (CHUNK >> self._low_bits) - 1
        position_bytes = _bytes_for(kept * self._low_bits + self._bitmap_bits)
        if position_bytes + _bytes_for(kept * bits) >= _bytes_for(CHUNK * bits):
            kept, position_bytes = CHUNK, 0
        self._kept = kept
        self._value_bytes = _bytes_for(kept * bits) + _SCALE_BYTES * (bits < _FLOAT_BITS)
        self.row_bytes = self._value_bytes + position_bytes

    @classmethod
    def of(cls, settings: FaultTolerance) -> "Codec":
        bits = settings.sync_bits if settings.should_quantize else _FLOAT_BITS
        return cls(round(settings.sync_density * CHUNK), bits)

    def pack(self, chunks: torch.Tensor) -> torch.Tensor:
        """Gives a row of bytes for each row of `CHUNK` float32 values."""
        if self._kept == CHUNK:
            return self._pack_values(chunks)
        positions = chunks.abs().topk(self._kept, sorted=False).indices.sort().values
        return torch.cat([self._pack_values(chunks.gather(1, positions)), self._pack_positions(positions)], 1)

    def add_to(self, chunks: torch.Tensor, rows: torch.Tensor, weight: float = 1.0) -> torch.Tensor:
        """Adds `weight` times what the rows hold to the chunks, in place."""
        values = self._unpack_values(rows[:, : self._value_bytes]).mul_(weight)
        if self._kept == CHUNK:
            return chunks.add_(values)
        positions = self._unpack_positions(rows[:, self._value_bytes :])
        # CUDA's `scatter_add` would round the smallest numbers to zero, and the CPU's would not.
        return chunks.scatter_(1, positions, values.add_(chunks.gather(1, positions)))

    def _pack_values(self, values: torch.Tensor) -> torch.Tensor:
        if self._bits == _FLOAT_BITS:
            return _reinterpret(values, torch.uint8)
        levels, scales = _quantize(values.abs(), 1 << (self._bits - 1))
        codes = levels.to(torch.uint8).mul_(2).add_(values < 0)
        return torch.cat([_reinterpret(scales.bfloat16(), torch.uint8), _to_bytes(codes, self._bits)], 1)

    def _unpack_values(self, rows: torch.Tensor) -> torch.Tensor:
        if self._bits == _FLOAT_BITS:
            return _reinterpret(rows, torch.float32)
        lowest, step = _reinterpret(rows[:, :_SCALE_BYTES], torch.bfloat16).float().split(1, 1)
        codes = _from_bytes(rows[:, _SCALE_BYTES:], self._bits)[:, : self._kept]
        magnitudes = (codes >> 1).float().mul_(step).add_(lowest)
        return torch.where((codes & 1).bool(), -magnitudes, magnitudes)

    def _pack_positions(self, positions: torch.Tensor) -> torch.Tensor:
        """The Nth position sets the bit of the bitmap that is N places beyond its high bits."""
        device = positions.device
        low = _split(positions.short(), self._low_bits, 1).flatten(1).to(torch.uint8)
        bitmap = torch.zeros(len(positions), self._bitmap_bits, dtype=torch.uint8, device=device)
        bitmap.scatter_(1, (positions >> self._low_bits).add_(torch.arange(self._kept, device=device)), 1)
        return _to_bytes(torch.cat([low, bitmap], 1), 1)

    def _unpack_positions(self, rows: torch.Tensor) -> torch.Tensor:
        kept, low_bits = self._kept, self._low_bits
        bits, order = _from_bytes(rows, 1), torch.arange(kept, dtype=torch.int32, device=rows.device)
        low = _join(bits[:, : kept * low_bits].short().view(len(rows), kept, low_bits), 1)
        ones_so_far = bits[:, kept * low_bits :].cumsum(1, dtype=torch.int32)
        high = torch.searchsorted(ones_so_far, order.repeat(len(rows), 1), right=True).sub_(order)
        return (high << low_bits).add_(low)


def _quantize(magnitudes: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Gives each magnitude one of `count` levels, and each row the `lowest` and the `step` that fit them best.

    The levels are no further apart than the mean is from the least, or one outlier would leave the rest a single level.
    A fit by least squares never errs by more than the values themselves, so what is not sent cannot blow up.
    """
    least, mean = magnitudes.amin(1, keepdim=True), magnitudes.mean(1, keepdim=True)
    width = torch.minimum(mean - least, (magnitudes.amax(1, keepdim=True) - least) / count)
    levels = (magnitudes - least).div_(width.clamp_(min=torch.finfo(torch.float32).tiny)).floor_()
    mean_level = levels.clamp_(max=count - 1).mean(1, keepdim=True)
    centred = levels - mean_level
    step = (centred * (magnitudes - mean)).mean(1, keepdim=True) / centred.square_().mean(1, keepdim=True).clamp_(1e-9)
    return levels, torch.cat([mean - step * mean_level, step], 1)


def _bytes_for(bits: int) -> int:
    return -(-bits // 8)


def _reinterpret(rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Reads a copy of the rows' bytes as another type. A slice itself may not be aligned for that."""
    return rows.clone(memory_format=torch.contiguous_format).view(-1).view(dtype).view(len(rows), -1)


def _split(numbers: torch.Tensor, count: int, bits: int) -> torch.Tensor:
    """Cuts each number into `count` fields of so many bits, the lowest first, along a new last dimension."""
    shifts = torch.arange(count, dtype=numbers.dtype, device=numbers.device).mul_(bits)
    return (numbers.unsqueeze(-1) >> shifts).bitwise_and_((1 << bits) - 1)


def _join(fields: torch.Tensor, bits: int) -> torch.Tensor:
    shifts = torch.arange(fields.shape[-1], dtype=fields.dtype, device=fields.device).mul_(bits)
    return (fields << shifts).sum(-1, dtype=fields.dtype)


def _to_bytes(fields: torch.Tensor, bits: int) -> torch.Tensor:
    """Packs rows of fields that have 1, 2, 4 or 8 bits."""
    padded = torch.nn.functional.pad(fields, (0, -fields.shape[1] % (8 // bits)))
    return _join(padded.view(len(fields), -1, 8 // bits), bits)


def _from_bytes(rows: torch.Tensor, bits: int) -> torch.Tensor:
    return _split(rows, 8 // bits, bits).flatten(1)
