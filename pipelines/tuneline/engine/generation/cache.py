"""Keys and values for decoding on packed rows."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tuneline.devices.device import Device
from tuneline.engine.packing.segments import Packing, Segments, ranges, starts


class KVCache:
    """Each layer's keys and values, with a run of slots for each sequence: its prompt, and all that may follow."""

    def __init__(self, capacities: np.ndarray, device: Device) -> None:
        self.first_slots, self.size, self.device = starts(capacities), int(capacities.sum()), device
        self.lengths = np.zeros(len(capacities), np.int64)
        self.layers: list[list[Tensor]] = []

    def extend(self, rows: Sequence[int], counts: np.ndarray) -> tuple[Packing, np.ndarray]:
        """For a forward pass of these sequences' prompts, or of one more token each: its packing and positions."""
        first, known = self.first_slots[rows], self.lengths[rows]
        positions, lengths, decoding = ranges(known, counts), known + counts, bool(known.any())
        segments = Segments(counts, lengths, self.device, key_starts=first if decoding else None)
        self.lengths[rows] = lengths
        return _CachedPacking(segments, self, self.device.tensor(positions + np.repeat(first, counts))), positions

    def copy(self, sources: Sequence[int], rows: Sequence[int]) -> None:
        """Give each of `rows` all that the matching one of `sources` has so far."""
        self.lengths[rows] = lengths = self.lengths[sources]
        origin, goal = (self.device.tensor(ranges(self.first_slots[each], lengths)) for each in (sources, rows))
        for layer in self.layers:
            for stored in layer:
                stored[goal] = stored[origin]

    def store(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        if layer == len(self.layers):
            self.layers.append([self._allocate(key), self._allocate(value)])
        for stored, new in zip(self.layers[layer], (key, value), strict=True):
            stored[slots] = new.to(stored.dtype)
        return self.layers[layer]

    def _allocate(self, like: Tensor) -> Tensor:
        """[slots, H, W]. A CPU attends three times as fast to fp32 keys that lie head by head."""
        _, heads, width = like.shape
        if self.device.is_cpu:
            return torch.empty(heads, self.size, width).transpose(0, 1)
        return like.new_empty(self.size, heads, width)


class _CachedPacking(Packing):
    """One forward pass, whose layers store their keys and values in turn."""

    def __init__(self, segments: Segments, cache: KVCache, slots: Tensor) -> None:
        super().__init__(segments)
        self.cache, self.slots, self.layer = cache, slots, 0

    def with_earlier(self, key: Tensor, value: Tensor) -> list[Tensor]:
        stored = self.cache.store(self.layer, self.slots, key, value)
        self.layer += 1
        return [key, value] if self.own.key_starts is None else stored
