"""Examples laid end to end as one row."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tuneline.data.examples import IGNORE, Example
from tuneline.engine.segments import Packing, Segments, ranges, starts, to_device
from tuneline.errors import UserError
from tuneline.models.describe import Head, position_offset

_NONE = torch.empty(0)


@dataclass(frozen=True)
class Layout:
    """What packing must know of a model."""

    head: Head
    position_offset: int = 0
    pad_id: int = 0
    decoder_start_id: int = 0
    pooled: str = "first"  # the tokens that a text's label is read from: first, last or all

    @classmethod
    def of(cls, model: Any, head: Head) -> "Layout":
        config = model.config
        pooled = "all" if config.model_type == "tuneline" else "last" if hasattr(model, "score") else "first"
        if head == "seq2seq" and getattr(config, "decoder_start_token_id", None) is None:
            raise UserError("the decoder has no token to start from: set decoder_start_token_id in the model's config")
        pad, start = (getattr(config, name, None) or 0 for name in ("pad_token_id", "decoder_start_token_id"))
        return cls(head, position_offset(config), pad, start, pooled)


@dataclass(frozen=True)
class Batch:
    inputs: dict[str, Tensor]  # each [1, T]
    packing: Packing
    scored: Tensor  # [S] positions; for a text's label [N, L], with -1 after the tokens to pool
    targets: Tensor = _NONE  # [S]; IGNORE for filler
    owners: Tensor = _NONE  # [S]: 2n for example n's targets, 2n + 1 for its rejected reply's
    reference: Tensor = _NONE  # [N, 2]

    def tensors(self) -> list[Tensor]:
        bounds = [tensor for s in self.packing.all() for tensor in (s.query_bounds, s.key_bounds, s.key_index)]
        everything = [*self.inputs.values(), *bounds, self.scored, self.targets, self.owners, self.reference]
        return [tensor for tensor in everything if tensor is not None]


def targets_of(example: Example) -> np.ndarray:
    """What the model is asked for, in the order in which every engine reports it."""
    labels = np.asarray(example.labels, np.int64)
    return np.concatenate([labels[labels != IGNORE], np.asarray(example.rejected_ids, np.int64)])


def all_targets(examples: Sequence[Example], device: torch.device) -> Tensor:
    return to_device(np.concatenate([targets_of(example) for example in examples]), device)


def pack(examples: Sequence[Example], layout: Layout, device: torch.device, rounded: bool = False) -> Batch:
    """With `rounded`, an unscored filler example brings every shape to one of a few sizes, for CUDA graphs."""
    translating = layout.head == "seq2seq"
    row = _Row(layout)
    for number, example in enumerate(examples):
        labels = np.asarray(example.labels)
        first = row.add(
            np.append(layout.decoder_start_id, labels[:-1]) if translating else example.input_ids,
            example.token_type_ids,
        )
        row.score(2 * number, first + _read_at(example, layout))
        if len(example.rejected_ids):
            # The prompt is in the row once. Its last token predicts the first token of both replies.
            prompt = first + np.arange(example.prompt_length)
            second = row.add(example.rejected_ids, prompt=prompt)
            row.score(2 * number + 1, np.append(prompt[-1], second + np.arange(len(example.rejected_ids) - 1)))
    inputs, own = row.finish(device, rounded)
    packing = Packing(own)
    if translating:
        source_row = _Row(layout)
        for example in examples:
            source_row.add(example.input_ids)
        source_inputs, source = source_row.finish(device, rounded)
        inputs = source_inputs | {f"decoder_{name}": tensor for name, tensor in inputs.items()}
        packing = Packing(own, source, Segments(own.queries, source.keys, device))
    if rounded:
        for segments in packing.all():  # upper bounds, the same for every batch of this size
            segments.longest = int(segments.queries.sum()), int(segments.keys.sum())

    targets = np.concatenate([targets_of(example) for example in examples])
    if layout.head == "sequence":
        width = max(map(len, row.scored))
        width = 1 << (width - 1).bit_length() if rounded else width
        scored, owners = np.stack([_filled(at, width, -1) for at in row.scored]), 2 * np.arange(len(examples))
    else:
        step = max(1, int(own.queries.sum()) // 4)
        size = -(-len(targets) // step) * step if rounded else len(targets)
        owners = np.repeat(row.owners, list(map(len, row.scored)))
        scored, targets, owners = (
            _filled(np.concatenate(row.scored), size, 0),
            _filled(targets, size, IGNORE),
            _filled(owners, size, 0),
        )
    reference = np.array([example.reference for example in examples], np.float32)
    return Batch(inputs, packing, *(to_device(values, device) for values in (scored, targets, owners, reference)))


def _read_at(example: Example, layout: Layout) -> np.ndarray:
    """The positions in an example whose outputs are scored."""
    if layout.head != "sequence":
        return np.flatnonzero(np.asarray(example.labels) != IGNORE) - (layout.head == "causal")
    if layout.pooled == "last":  # as transformers does it: the last token that is not the padding token
        return np.append(0, np.flatnonzero(np.asarray(example.input_ids) != layout.pad_id))[-1:]
    return np.arange(len(example.input_ids) if layout.pooled == "all" else 1)


def _filled(values: np.ndarray, size: int, filler: int) -> np.ndarray:
    return np.concatenate([values, np.full(size - len(values), filler)]).astype(np.int64)


def _next_size(tokens: int) -> int:
    """Above `tokens`: a multiple of 128, or for long rows of about an eighth of the length."""
    step = max(128, 1 << (tokens.bit_length() - 4) if tokens > 2048 else 0)
    return (tokens // step + 1) * step


class _Row:
    """A row as it grows."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.length = layout, 0
        self.ids: list[Any] = []
        self.types: list[Any] = []
        self.prompts: list[np.ndarray] = []
        self.scored: list[np.ndarray] = []
        self.owners: list[int] = []

    def add(self, ids: Any, types: Any = (), prompt: np.ndarray | None = None) -> int:
        """Append a segment, which continues the tokens at the positions `prompt`, and return where it starts."""
        self.ids.append(ids)
        self.types.append(types)
        self.prompts.append(np.arange(0) if prompt is None else prompt)
        self.length += len(ids)
        return self.length - len(ids)

    def score(self, owner: int, positions: np.ndarray) -> None:
        self.owners.append(owner)
        self.scored.append(positions)

    def finish(self, device: torch.device, rounded: bool) -> tuple[dict[str, Tensor], Segments]:
        real, shared = self.length, sum(map(len, self.prompts))
        if rounded:
            # Every gathered key needs a segment, or its gradient is never written. The filler takes the spare ones.
            size = _next_size(real)
            spare = -shared % (size // 2) if shared else 0
            self.add(np.full(size - real, self.layout.pad_id), prompt=np.arange(spare))
        queries, earlier = np.array(list(map(len, self.ids))), np.array(list(map(len, self.prompts)))
        positions = ranges(earlier, queries)
        positions[real:] = 0
        inputs = {"input_ids": np.concatenate(self.ids), "position_ids": positions + self.layout.position_offset}
        if any(map(len, self.types)):
            types = zip(self.types, queries, strict=True)
            inputs["token_type_ids"] = np.concatenate([_filled(given, length, 0) for given, length in types])
        key_index = None
        if shared:
            runs = zip(self.prompts, starts(queries), queries, strict=True)
            key_index = np.concatenate([np.append(prompt, first + np.arange(length)) for prompt, first, length in runs])
        tensors = {name: to_device(values.astype(np.int64)[None], device) for name, values in inputs.items()}
        return tensors, Segments(queries, queries + earlier, device, key_index)
