"""Greedy decoding on packed rows: no prompt is padded, and one that has finished leaves the row."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor

from tuneline.engine.batch import Batch
from tuneline.engine.forward import PackedModel
from tuneline.engine.frozen import frozen_linear
from tuneline.engine.head import for_product, product_dtype
from tuneline.engine.segments import Packing, Segments, ranges, starts, to_device
from tuneline.engine.shortcuts import shadowed


class _Memory(Packing):
    """Each layer's keys and values, with a run of slots for each prompt and all that may follow it."""

    def __init__(self, capacities: np.ndarray, device: torch.device) -> None:
        self.first, self.size, self.device = starts(capacities), int(capacities.sum()), device
        self.known = np.zeros(len(capacities), np.int64)
        self.layers: list[list[Tensor]] = []

    def extend(self, rows: list[int], counts: np.ndarray) -> np.ndarray:
        """Make ready for a pass of these rows' prompts, or of one more token each, and return the tokens' positions."""
        first, known = self.first[rows], self.known[rows]
        positions, lengths = ranges(known, counts), known + counts
        super().__init__(Segments(counts, lengths, self.device, ranges(first, lengths) if known.any() else None))
        self.own.key_starts = first if known.any() else None
        self.slots, self.layer = to_device(positions + np.repeat(first, counts), self.device), 0
        self.known[rows] = lengths
        return positions

    def with_earlier(self, key: Tensor, value: Tensor) -> list[Tensor]:
        if self.layer == len(self.layers):
            self.layers.append([self._store_for(key), self._store_for(value)])
        kept, self.layer = self.layers[self.layer], self.layer + 1
        for old, new in zip(kept, (key, value), strict=True):
            old[self.slots] = new.to(old.dtype)
        return [key, value] if self.own.key_starts is None else kept

    def _store_for(self, new: Tensor) -> Tensor:
        """[slots, H, W]. A CPU attends three times as fast to fp32 keys that lie head by head."""
        _, heads, width = new.shape
        if new.is_cpu:
            return torch.empty(heads, self.size, width).transpose(0, 1)
        return new.new_empty(self.size, heads, width)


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
            product = frozen_linear(*for_product(output.weight, output.bias, product_dtype(output.weight)))
            stack.enter_context(shadowed(output, "forward", product))
        while rows:
            fed = [written[row][-1:] or prompts[row] for row in rows]
            counts = np.array(list(map(len, fed)))
            positions = memory.extend(rows, counts) + packed.layout.position_offset
            inputs = {"input_ids": np.concatenate(fed)[None], "position_ids": positions[None]}
            last = to_device(counts.cumsum() - 1, device)
            batch = Batch({name: to_device(ids, device) for name, ids in inputs.items()}, memory, last)
            best = packed.logits(batch).max(-1).indices  # `argmax` takes six times as long in bf16 on a CPU
            for row, token in zip(rows, best.tolist(), strict=True):
                written[row].append(token)
            rows = [row for row in rows if len(written[row]) < limits[row] and not is_done(written[row])]
    return written
