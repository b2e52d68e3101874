"""Keys and values for decoding on packed rows. A prompt and its completions are a tree here too."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from tuneline.devices.device import Device
from tuneline.engine.packing.segments import CachedBlock, Packing, Segments, ranges, starts

_SLOT_MULTIPLE = 64  # so that trees of about one size get as many slots, and lie as a rectangle


class KVCache:
    """Each layer's keys and values. A tree has a run of slots: its prompt once, then new tokens as they come.

    Sequences are numbered tree by tree, with `n` to each.
    """

    def __init__(self, prompts: np.ndarray, limits: np.ndarray, device: Device, n: int = 1) -> None:
        """For each tree, its prompt's length and the most new tokens of a completion."""
        self.capacities = -(-(prompts + n * limits) // _SLOT_MULTIPLE) * _SLOT_MULTIPLE
        self.first_slots, self.used = starts(self.capacities), np.zeros(len(prompts), np.int64)
        self.slots = np.zeros((len(prompts) * n, (prompts + limits).max()), np.int64)  # by sequence and position
        self.lengths = np.zeros(len(self.slots), np.int64)
        self.device, self.n = device, n
        self.layers: list[list[Tensor]] = []

    def extend(self, rows: Sequence[int], counts: np.ndarray) -> tuple[Packing, np.ndarray]:
        """For a forward pass: its packing and its positions.

        The first has each prompt, as its tree's first sequence. Later ones have a token for each of `rows`, in order.
        """
        known, trees = self.lengths[rows], np.array(rows) // self.n
        positions, owners = ranges(known, counts), np.repeat(trees, counts)
        slots = self.first_slots[owners] + self.used[owners] + np.arange(len(owners)) - owners.searchsorted(owners)
        self.used += np.bincount(owners, minlength=len(self.used))
        self.slots[np.repeat(rows, counts), positions], self.lengths[rows] = slots, known + counts
        if not known.any():
            self.slots, self.lengths = (np.repeat(each[:: self.n], self.n, 0) for each in (self.slots, self.lengths))
            return _CachedPacking(Segments(counts, counts, self.device), self, self.device.tensor(slots)), positions
        lengths = known + counts
        paths = self.slots[rows][np.arange(self.slots.shape[1]) < lengths[:, None]]
        segments = Segments(counts, lengths, self.device, paths, in_cache=_Blocks(self, np.array(rows)))
        return _CachedPacking(segments, self, self.device.tensor(slots)), positions

    def store(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        if layer == len(self.layers):
            self.layers.append([self._allocate(key), self._allocate(value)])
        for stored, new in zip(self.layers[layer], (key, value), strict=True):
            stored[slots] = new.to(stored.dtype)
        return self.layers[layer]

    def _allocate(self, like: Tensor) -> Tensor:
        """[slots, H, W]. A CPU attends three times as fast to fp32 keys that lie head by head."""
        (_, heads, width), size = like.shape, int(self.capacities.sum())
        if self.device.is_cpu:
            return torch.zeros(heads, size, width).transpose(0, 1)
        return like.new_zeros(size, heads, width)


@dataclass
class _Blocks:
    """One pass's sequences as rectangles of neighbouring trees, worked out once for all layers of a kind."""

    cache: KVCache
    rows: np.ndarray
    known: dict[tuple[int | None, int, torch.dtype], list[CachedBlock]] = field(default_factory=dict)

    def __call__(self, window: int | None, repeats: int, dtype: torch.dtype) -> list[CachedBlock]:
        if (key := (window, repeats, dtype)) not in self.known:
            trees, firsts, counts = np.unique(self.rows // self.cache.n, return_index=True, return_counts=True)
            runs = groupby(range(len(trees)), lambda at: (trees[at] - at, self.cache.capacities[trees[at]]))
            parts = [list(run) for _, run in runs]
            self.known[key] = [self._block(trees[part], firsts[part], counts[part], *key) for part in parts]
        return self.known[key]

    def _block(
        self,
        trees: np.ndarray,
        firsts: np.ndarray,
        counts: np.ndarray,
        window: int | None,
        repeats: int,
        dtype: torch.dtype,
    ) -> CachedBlock:
        cache, steps = self.cache, np.arange(counts.max())
        queries = firsts[:, None] + np.minimum(steps, counts[:, None] - 1)  # padding repeats a real one
        rows = self.rows[queries.ravel()]
        lengths = cache.lengths[rows]
        seen = np.minimum(lengths, window or lengths)
        owners = np.repeat(np.arange(len(rows)), seen)
        slots = cache.slots[rows[owners], ranges(lengths - seen, seen)] - cache.first_slots[rows // cache.n][owners]
        start, end = int(slots.min()), int(slots.max()) + 1
        mask = None
        if len(slots) < len(rows) * (end - start):
            scores = np.full((len(rows), end - start), -np.inf, np.float32)
            scores[owners, slots - start] = 0
            mask = (
                cache.device.tensor(scores).to(dtype).repeat_interleave(repeats, 0).view(len(trees), 1, -1, end - start)
            )
        real = cache.device.tensor(np.flatnonzero(steps < counts[:, None]))
        first, capacity = int(cache.first_slots[trees[0]]), int(cache.capacities[trees[0]])
        return CachedBlock(
            slice(first, first + len(trees) * capacity), slice(start, end), cache.device.tensor(queries), real, mask
        )


class _CachedPacking(Packing):
    """One forward pass, whose layers store their keys and values in turn."""

    def __init__(self, segments: Segments, cache: KVCache, slots: Tensor) -> None:
        super().__init__(segments)
        self.cache, self.slots, self.layer = cache, slots, 0

    def with_earlier(self, key: Tensor, value: Tensor) -> list[Tensor]:
        stored = self.cache.store(self.layer, self.slots, key, value)
        self.layer += 1
        return stored if self.own.in_cache else [key, value]
