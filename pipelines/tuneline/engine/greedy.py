"""Greedy decoding on packed rows: no prompt is padded, and one that has finished leaves the row."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from tuneline.engine.batch import Batch
from tuneline.engine.forward import PackedModel, shadowed
from tuneline.engine.head import for_product, product_dtype
from tuneline.engine.segments import Packing, Segments, starts, to_device


class _Memory(Packing):
    """Each layer's keys and values, with a run of slots for each prompt and all that may follow it."""

    def __init__(self, capacities: np.ndarray, device: torch.device) -> None:
        self.first, self.size, self.device = starts(capacities), int(capacities.sum()), device
        self.known = np.zeros(len(capacities), np.int64)
        self.layers: list[list[Tensor]] = []

    def extend(self, rows: list[int], counts: np.ndarray) -> np.ndarray:
        """Make ready for a pass that gives these rows so many more tokens, and return those tokens' positions."""
        first, lengths = self.first[rows], self.known[rows] + counts
        positions = _ranges(self.known[rows], counts)
        super().__init__(Segments(counts, lengths, self.device, _ranges(first, lengths)))
        self.slots, self.layer = to_device(positions + np.repeat(first, counts), self.device), 0
        self.known[rows] = lengths
        return positions

    def with_earlier(self, key: Tensor, value: Tensor) -> list[Tensor]:
        if self.layer == len(self.layers):
            self.layers.append([new.new_empty(self.size, *new.shape[1:]) for new in (key, value)])
        kept, self.layer = self.layers[self.layer], self.layer + 1
        return [old.index_copy_(0, self.slots, new) for old, new in zip(kept, (key, value), strict=True)]


def _ranges(first: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    return np.arange(lengths.sum()) + np.repeat(first - starts(lengths), lengths)


def continue_greedily(
    packed: PackedModel, prompts: Sequence[Sequence[int]], limits: Sequence[int], is_done: Callable[[list[int]], bool]
) -> list[list[int]]:
    """Each prompt's new tokens, until it reaches its limit or `is_done` with them."""
    device = packed.inner.device
    memory = _Memory(np.add(list(map(len, prompts)), limits), device)
    written: list[list[int]] = [[] for _ in prompts]
    rows = [row for row, limit in enumerate(limits) if limit > 0]
    with packed.active(), ExitStack() as stack:
        if (output := packed.output) is not None:  # rounded once, and not for every token
            weight, bias = for_product(output.weight, output.bias, product_dtype(output.weight))
            stack.enter_context(shadowed(output, "forward", partial(linear, weight=weight, bias=bias)))
        while rows:
            fed = [written[row][-1:] or prompts[row] for row in rows]
            counts = np.array(list(map(len, fed)))
            positions = memory.extend(rows, counts) + packed.layout.position_offset
            inputs = {"input_ids": np.concatenate(fed)[None], "position_ids": positions[None]}
            last = to_device(counts.cumsum() - 1, device)
            batch = Batch({name: to_device(ids, device) for name, ids in inputs.items()}, memory, last)
            for row, token in zip(rows, packed.logits(batch).argmax(-1).tolist(), strict=True):
                written[row].append(token)
            rows = [row for row in rows if len(written[row]) < limits[row] and not is_done(written[row])]
    return written
