"""Examples laid end to end as one row. Each branch of a tree is a segment, which attends to the tokens it continues."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from tuneline.data.example import SOURCE_IDS, TOKEN_TYPES, Branch, Example
from tuneline.devices.device import Device
from tuneline.engine.layout import Layout
from tuneline.engine.packing.segments import Packing, Segments, ranges, round_up, starts
from tuneline.engine.targets import targets_of
from tuneline.objectives.base import Targets

_MOST_SPARE_COMPLETIONS, _LEAST_LONGEST = 16, 256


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
        return [
            *inputs,
            targets.ids,
            targets.weights,
            targets.completion_ids,
            targets.is_real,
            *targets.extras.values(),
        ]

    def shape(self) -> tuple[Any, ...]:
        """Batches of one shape differ only in the values of their `tensors`."""
        return *(tensor.shape for tensor in self.tensors()), *(each.max_seqlen for each in self.row.packing.all())


@dataclass(frozen=True)
class Rounding:
    """Brings every shape of a batch to one of a few sizes, with filler segments that are not in the loss."""

    completions: int  # their number is padded to a multiple of this
    longest: int  # and so is the length that a kernel is told to expect

    @classmethod
    def of(cls, heaviest: Sequence[Example]) -> Rounding:
        branches = [branch for example in heaviest for branch in example.branches()]
        paths = [len(shared) + end - start for shared, start, end in branches]
        sources = [len(example.extras.get(SOURCE_IDS, ())) for example in heaviest]
        return cls(min(len(branches), _MOST_SPARE_COMPLETIONS), max(*paths, *sources, _LEAST_LONGEST))

    def fillers(self, tokens: int) -> int:
        """So many that none of them is longer than `longest`."""
        return tokens // self.longest + 2

    def segments(self, queries: np.ndarray, keys: np.ndarray, device: Device, key_positions: Any) -> Segments:
        bounds = [min(int(each.sum()), round_up(each.max(), self.longest)) for each in (queries, keys)]
        count = round_up(len(queries), self.completions + _MOST_SPARE_COMPLETIONS)
        return Segments(queries, keys, device, key_positions, count=count, max_seqlen=(bounds[0], bounds[1]))


def pack(examples: Sequence[Example], layout: Layout, device: Device, rounding: Rounding | None = None) -> Batch:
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
    fillers = rounding.fillers(sum(example.num_tokens for example in examples)) if rounding else 0
    segments_of = rounding.segments if rounding else Segments
    inputs, queries, keys, key_positions = row.finish(device, fillers)
    packing = Packing(segments_of(queries, keys, device, key_positions))
    if layout.head == "seq2seq":
        source_row = _RowBuilder(layout)
        for example in examples:
            source_row.add(example.extras[SOURCE_IDS])
        source_inputs, source, _, _ = source_row.finish(device, fillers)
        inputs = source_inputs | {f"decoder_{name}": tensor for name, tensor in inputs.items()}
        packing = Packing(packing.own, *(segments_of(each, source, device, None) for each in (source, queries)))

    completions = round_up(len(outputs), rounding.completions) if rounding else len(outputs)
    if layout.head == "sequence":
        width = max(map(len, outputs))
        width = round_up(width, rounding.longest) if rounding and width > 1 else width
        outputs += [np.zeros(1)] * (completions - len(outputs))
        positions = np.stack([_filled(at, width, -1) for at in outputs])
    else:
        step = int(queries.sum()) // 4 if rounding else 1
        positions = _filled(np.concatenate(outputs), round_up(sum(map(len, outputs)), step), 0)
    packed_row = PackedRow(inputs, packing, device.tensor(positions), np.array(example_ids + [-1] * fillers))
    return Batch(packed_row, targets_of(examples, device, len(positions), completions))


def _output_positions(example: Example, branch: Branch, layout: Layout) -> np.ndarray:
    """The positions in an example whose outputs give the branch's targets."""
    own = np.arange(branch.start, branch.end)
    if layout.head == "sequence":
        if layout.pooled == "last":  # as transformers does it: the last token that is not the padding token
            path = np.append(branch.shared, own)
            return np.append(path[0], path[example.input_ids[path] != layout.pad_id])[-1:]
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

    def finish(self, device: Device, fillers: int) -> tuple[dict[str, Tensor], np.ndarray, np.ndarray, Any]:
        """The model's inputs; each segment's number of queries and of keys; and where those keys are, if gathered."""
        real, shared = self.length, sum(map(len, self.shared))
        if fillers:
            # Every gathered key needs a segment, or its gradient is never written. The fillers take the spare ones.
            size = _next_size(real + fillers - 1)
            padding, spare = np.full(size - real, self.layout.pad_id), np.arange(-shared % (size // 2))
            for ids, keys in zip(np.array_split(padding, fillers), np.array_split(spare, fillers), strict=True):
                self.add(ids, shared=keys)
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
        return tensors, queries, queries + earlier, key_positions
