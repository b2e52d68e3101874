"""Examples laid end to end as one row. Each branch of a tree is a segment, which attends to the tokens it continues."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from tuneline.data.example import SOURCE_IDS, TOKEN_TYPES, Branch, Example
from tuneline.devices.device import Device
from tuneline.engine.layout import Layout
from tuneline.engine.packing.segments import Packing, Segments, ranges, starts
from tuneline.engine.targets import targets_of
from tuneline.objectives.base import Targets


@dataclass(frozen=True)
class PackedRow:
    """All that a forward pass takes."""

    inputs: dict[str, Tensor]  # each [1, T]
    packing: Packing
    output_positions: Tensor  # [S]; for a text's label [N, L], with -1 after the tokens to pool
    example_ids: np.ndarray  # for each segment, the example that it is of


@dataclass(frozen=True)
class Batch:
    row: PackedRow
    targets: Targets

    def tensors(self) -> list[Tensor]:
        row, targets = self.row, self.targets
        bounds = [tensor for s in row.packing.all() for tensor in (s.cu_seqlens_q, s.cu_seqlens_k, s.key_index)]
        inputs = [*row.inputs.values(), *(tensor for tensor in bounds if tensor is not None), row.output_positions]
        return [*inputs, targets.ids, targets.weights, targets.completion_ids, *targets.extras.values()]


def pack(examples: Sequence[Example], layout: Layout, device: Device, rounded: bool = False) -> Batch:
    """With `rounded`, a filler segment brings every shape to one of a few sizes, for CUDA graphs."""
    row, outputs, example_ids = _RowBuilder(layout), [], []
    for number, example in enumerate(examples):
        first = row.length
        ids = layout.decoder_input_ids(example) if layout.head == "seq2seq" else example.input_ids
        types = example.extras.get(TOKEN_TYPES, ())
        for branch in example.branches():
            own = slice(branch.start, branch.end)
            row.add(ids[own], types[own], first + branch.shared)
            outputs.append(first + _output_positions(example, branch, layout))
            example_ids.append(number)
    inputs, segments = row.finish(device, rounded)
    packing = Packing(segments)
    if layout.head == "seq2seq":
        source_row = _RowBuilder(layout)
        for example in examples:
            source_row.add(example.extras[SOURCE_IDS])
        source_inputs, source = source_row.finish(device, rounded)
        inputs = source_inputs | {f"decoder_{name}": tensor for name, tensor in inputs.items()}
        packing = Packing(segments, source, Segments(segments.queries, source.keys, device))
    if rounded:
        for each in packing.all():  # upper bounds, the same for every batch of this size
            each.max_seqlen = int(each.queries.sum()), int(each.keys.sum())

    if layout.head == "sequence":
        width = max(map(len, outputs))
        width = 1 << (width - 1).bit_length() if rounded else width
        positions = np.stack([_filled(at, width, -1) for at in outputs])
    else:
        step = max(1, int(segments.queries.sum()) // 4) if rounded else 1
        positions = _filled(np.concatenate(outputs), -(-sum(map(len, outputs)) // step) * step, 0)
    packed_row = PackedRow(inputs, packing, device.tensor(positions), np.array(example_ids + [-1] * rounded))
    return Batch(packed_row, targets_of(examples, device, len(positions)))


def _output_positions(example: Example, branch: Branch, layout: Layout) -> np.ndarray:
    """The positions in an example whose outputs give the branch's targets."""
    own = np.arange(branch.start, branch.end)
    if layout.head == "sequence":
        if layout.pooled == "last":  # as transformers does it: the last token that is not the padding token
            return np.append(0, own[example.input_ids != layout.pad_id])[-1:]
        return own[:1] if layout.pooled == "first" else own
    in_loss = example.weights[own] != 0
    if layout.head != "causal":
        return own[in_loss]
    # Each token is predicted by the one before it on its path, so a parent's last token serves all its children.
    if in_loss[0] and not len(branch.shared):
        raise ValueError("nothing predicts the first token of a root, so its weight must be 0")
    return np.append(branch.shared[-1] if len(branch.shared) else 0, own[:-1])[in_loss]


def _filled(values: Any, size: int, filler: int) -> np.ndarray:
    return np.concatenate([values, np.full(size - len(values), filler)]).astype(np.int64)


def _next_size(tokens: int) -> int:
    """Above `tokens`: a multiple of 128, or for long rows of about an eighth of the length."""
    step = max(128, 1 << (tokens.bit_length() - 4) if tokens > 2048 else 0)
    return (tokens // step + 1) * step


class _RowBuilder:
    def __init__(self, layout: Layout) -> None:
        self.layout, self.length = layout, 0
        self.ids: list[np.ndarray] = []
        self.types: list[Any] = []
        self.shared: list[np.ndarray] = []

    def add(self, ids: np.ndarray, types: Any = (), shared: np.ndarray | None = None) -> None:
        """Append a segment, which continues the tokens at the row's positions `shared`."""
        self.ids.append(ids)
        self.types.append(types)
        self.shared.append(np.arange(0) if shared is None else shared)
        self.length += len(ids)

    def finish(self, device: Device, rounded: bool) -> tuple[dict[str, Tensor], Segments]:
        real, shared = self.length, sum(map(len, self.shared))
        if rounded:
            # Every gathered key needs a segment, or its gradient is never written. The filler takes the spare ones.
            size = _next_size(real)
            spare = -shared % (size // 2) if shared else 0
            self.add(np.full(size - real, self.layout.pad_id), shared=np.arange(spare))
        queries, earlier = np.array(list(map(len, self.ids))), np.array(list(map(len, self.shared)))
        positions = ranges(earlier, queries)
        positions[real:] = 0
        inputs = {"input_ids": np.concatenate(self.ids), "position_ids": positions + self.layout.position_offset}
        if any(map(len, self.types)):
            types = zip(self.types, queries.tolist(), strict=True)
            inputs[TOKEN_TYPES] = np.concatenate([_filled(given, length, 0) for given, length in types])
        key_positions = None
        if shared:
            runs = zip(self.shared, starts(queries), queries, strict=True)
            paths = [np.append(before, first + np.arange(length)) for before, first, length in runs]
            key_positions = np.concatenate(paths)
        tensors = {name: device.tensor(values.astype(np.int64)[None]) for name, values in inputs.items()}
        return tensors, Segments(queries, queries + earlier, device, key_positions)
