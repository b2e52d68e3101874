"""Who may attend to whom in a packed row."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tuneline.devices.device import Device

_SHORT = 48  # below this mean length, a call for each segment costs more than a little padding
_MOST_PADDING = 32  # tokens of it that a path may get, to spare a recurrent layer a call
_BLOCK_MULTIPLE = 64  # of a block's lengths, on a device that caches by shape


def round_up(number: Any, multiple: int) -> int:
    return -(-int(number) // multiple) * multiple


def starts(lengths: np.ndarray) -> np.ndarray:
    return np.cumsum(lengths) - lengths


def ranges(first: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Runs of consecutive numbers, end to end: [5, 0], [2, 3] -> [5, 6, 0, 1, 2]."""
    return np.arange(lengths.sum()) + np.repeat(first - starts(lengths), lengths)


class Segments:
    """Consecutive runs of queries, each with its own consecutive run of keys.

    `key_index` [K] gathers the keys from the row first, which is how several replies share one prompt. A run with more
    keys than queries is aligned at its end, so that its last query sees every key.

    Not a dataclass, so that FSDP and activation checkpointing pass it along untouched.
    """

    def __init__(
        self,
        queries: np.ndarray,
        keys: np.ndarray,
        device: Device,
        key_positions: np.ndarray | None = None,
        in_cache: Callable[[int | None, int, torch.dtype], list[CachedBlock]] | None = None,
        count: int = 0,
        max_seqlen: tuple[int, int] | None = None,
    ) -> None:
        """In decoding, a run has one query and its keys are slots of the cache. `in_cache` then gives the blocks for
        a window, a number of query heads to a key head, and a dtype.

        So that many rows look alike to a kernel, it can be told of `count` runs, the last of them empty, and of
        upper bounds in place of the true `max_seqlen`.
        """
        self.queries, self.keys, self.device = queries, keys, device
        self.key_positions, self.in_cache = key_positions, in_cache
        self.max_seqlen = max_seqlen or (int(queries.max()), int(keys.max()))
        lengths = np.pad([queries, keys], ((0, 0), (1, max(0, count - len(queries)))))
        bounds = lengths.cumsum(axis=1).astype(np.int32)
        self.cu_seqlens_q, self.cu_seqlens_k = (device.tensor(row) for row in bounds)
        self.key_index = None if key_positions is None else device.tensor(key_positions)

    def paths_through(self) -> Tensor:
        """[T]: on how many paths each token lies. A segment's keys are a whole path, from its root."""
        return self.device.tensor(np.bincount(self._path_positions))

    @property
    def _path_positions(self) -> np.ndarray:
        return np.arange(self.keys.sum()) if self.key_positions is None else self.key_positions

    @cached_property
    def padded_paths(self) -> Paths:
        """The paths as a few rectangles, each holding those of about one length."""
        groups: list[list[int]] = []
        for number in np.argsort(-self.keys, kind="stable").tolist():
            if not groups or self.keys[groups[-1][0]] - self.keys[number] > _MOST_PADDING:
                groups.append([])
            groups[-1].append(number)
        index, real = _padded_index(self.keys, groups)
        is_own = np.zeros(self.keys.sum(), bool)
        is_own[ranges(self.keys.cumsum() - self.queries, self.queries)] = True
        kept = np.flatnonzero(real & is_own[index])
        return Paths(
            [(len(group), int(self.keys[group[0]])) for group in groups],
            self.device.tensor(self._path_positions[index]),
            self.device.tensor(kept[np.argsort(index[kept])]),
        )

    @cached_property
    def grid(self) -> Grid:
        """The segments as a few rectangular blocks, for devices without a variable-length kernel."""
        shapes = list(zip(self.queries.tolist(), self.keys.tolist(), strict=True))
        multiple = _BLOCK_MULTIPLE if self.device.caches_by_shape else 1
        if multiple == 1 and (self.keys.mean() >= _SHORT or len(set(shapes)) == 1):
            runs = [np.array(list(run)) for _, run in groupby(shapes)]
            return Grid([Block(run[:, 0], run[:, 1], self.device) for run in runs], key_index=self.key_index)

        by_size = defaultdict(list)
        for number, shape in enumerate(shapes):
            by_size[(max(*shape, 16, multiple) - 1).bit_length()].append(number)
        groups = list(by_size.values())
        query_index, real = _padded_index(self.queries, groups, multiple)
        key_index = self.device.tensor(_padded_index(self.keys, groups, multiple)[0])
        restore = np.flatnonzero(real)[np.argsort(query_index[real])]
        return Grid(
            [Block(self.queries[group], self.keys[group], self.device, multiple) for group in groups],
            self.device.tensor(query_index),
            key_index if self.key_index is None else self.key_index[key_index],
            self.device.tensor(restore),
        )


def _padded_index(lengths: np.ndarray, groups: list[list[int]], multiple: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Positions that lay each group out as a rectangle, and which of them are real. Padding repeats a real token."""
    first, index, real = starts(lengths), [], []
    for group in groups:
        steps, length = np.arange(round_up(lengths[group].max(), multiple)), lengths[group, None]
        index.append((first[group, None] + np.minimum(steps, length - 1)).ravel())
        real.append((steps < length).ravel())
    return np.concatenate(index), np.concatenate(real)


@dataclass
class Block:
    """Segments with these numbers of queries and keys, padded to the longest, or to a `multiple` above."""

    queries: np.ndarray
    keys: np.ndarray
    device: Device
    multiple: int = 1
    _masks: dict[tuple[bool, int | None, torch.dtype], Tensor | None] = field(default_factory=dict)

    @cached_property
    def shape(self) -> tuple[int, int, int]:
        return len(self.queries), round_up(self.queries.max(), self.multiple), round_up(self.keys.max(), self.multiple)

    def mask(self, causal: bool, window: int | None, dtype: torch.dtype) -> Tensor | None:
        """To add to the scores: [segments, 1, queries, keys]. None where every key is visible. All layers share it."""
        if (causal, window, dtype) not in self._masks:
            _, queries, keys = self.shape
            lengths, shift = self.keys[:, None, None], (self.keys - self.queries)[:, None, None]
            hidden = np.arange(keys) >= lengths
            if causal or window:
                ahead = np.arange(keys) - np.arange(queries)[:, None] - shift
                hidden = hidden | (causal & (ahead > 0)) | (abs(ahead) >= (window or queries + keys))
            mask = (
                self.device.tensor(hidden)[:, None].to(dtype) * (torch.finfo(dtype).min / 2) if hidden.any() else None
            )
            self._masks[causal, window, dtype] = mask
        return self._masks[causal, window, dtype]


@dataclass(frozen=True)
class Grid:
    """Gather queries and keys by these indices, attend block by block, and gather the results by `restore`."""

    blocks: list[Block]
    query_index: Tensor | None = None
    key_index: Tensor | None = None
    restore: Tensor | None = None


@dataclass(frozen=True)
class CachedBlock:
    """Trees that lie side by side in the KV cache, with as many slots each."""

    slots: slice
    visible: slice  # of each tree's slots, those that any query sees
    queries: Tensor  # [trees, sequences]: their places in the row, padded
    real: Tensor  # which of those, flattened, are no padding
    mask: Tensor | None  # [trees, 1, sequences x query heads to a key head, visible]


@dataclass(frozen=True)
class Paths:
    """Gather the row by `index`, cut that into rectangles of these `shapes`, and gather the results by `restore`."""

    shapes: list[tuple[int, int]]
    index: Tensor
    restore: Tensor


class Packing:
    """The segments of one batch: its own, and for a translation the source's and those between the two."""

    def __init__(self, own: Segments, source: Segments | None = None, cross: Segments | None = None) -> None:
        self.own, self.source, self.cross = own, source, cross
        self.used = False

    def all(self) -> list[Segments]:
        return [segments for segments in (self.own, self.source, self.cross) if segments is not None]

    @property
    def cut_into_blocks(self) -> bool:
        """If so, a forward pass has depended on more of the batch than its tensors."""
        return any("grid" in vars(segments) for segments in self.all())

    def with_earlier(self, key: Tensor, value: Tensor) -> list[Tensor]:
        """What `key_index` gathers from. Only in decoding is that more than the row's own keys and values."""
        return [key, value]

    def for_layer(self, module: torch.nn.Module) -> Segments:
        self.used = True
        if self.source is None or self.cross is None:
            return self.own
        return self.cross if module.is_cross_attention else self.own if module.is_causal else self.source
