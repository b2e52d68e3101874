"""Examples as the padded rectangles that stock models take: a row for each completion."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tuneline.data.example import SCORES, SOURCE_IDS, TOKEN_TYPES, Example
from tuneline.engine.layout import Layout
from tuneline.objectives.base import IGNORE


def rectangle(rows: Sequence[Any], filler: int, left: bool = False) -> Tensor:
    tensors = [torch.tensor(np.asarray(row), dtype=torch.long) for row in rows]
    return torch.nn.utils.rnn.pad_sequence(tensors, True, filler, "left" if left else "right")


def pad(examples: Sequence[Example], layout: Layout) -> dict[str, Tensor]:
    """A stock model's inputs, with its `labels`."""
    paths = [path for example in examples for path in example.paths()]
    sequences = [path.extras.get(SOURCE_IDS, path.input_ids) for path in paths]
    inputs = {
        "input_ids": rectangle(sequences, layout.pad_id),
        "attention_mask": rectangle([np.ones(len(ids)) for ids in sequences], 0),
        "labels": rectangle(list(map(_labels, paths)), IGNORE),
    }
    if any(len(path.extras.get(TOKEN_TYPES, ())) for path in paths):
        inputs[TOKEN_TYPES] = rectangle([path.extras[TOKEN_TYPES] for path in paths], 0)
    if SCORES in paths[0].extras:
        inputs["labels"] = torch.from_numpy(np.stack([path.extras[SCORES] for path in paths]))
    elif layout.head == "sequence":
        inputs["labels"] = inputs["labels"].amax(1)  # a path has one, among IGNOREs
    if layout.head == "seq2seq":
        inputs["decoder_input_ids"] = rectangle(list(map(layout.decoder_input_ids, paths)), layout.pad_id)
    return inputs


def _labels(path: Example) -> np.ndarray:
    labels = np.full(len(path.input_ids), IGNORE)
    labels[path.weights != 0] = path.target_ids
    return labels


def target_ids(examples: Sequence[Example], device: torch.device) -> Tensor:
    """[S]."""
    return torch.from_numpy(np.concatenate([example.target_ids for example in examples])).to(device, torch.long)


def padded_logits(model: Any, examples: Sequence[Example], layout: Layout, device: torch.device) -> Tensor:
    """[S, V] from the model's own forward pass, which knows nothing of packing."""
    return padded_forward(model, examples, layout, device)[0]


def padded_forward(
    model: Any, examples: Sequence[Example], layout: Layout, device: torch.device, **options: Any
) -> tuple[Tensor, Any, Tensor]:
    """Those logits, the model's whole output, and the attention mask that it was given."""
    inputs = {name: tensor.to(device) for name, tensor in pad(examples, layout).items()}
    labels = inputs.pop("labels")
    output = model(**inputs, **options, **({"use_cache": False} if layout.head in ("causal", "seq2seq") else {}))
    values = output.last_hidden_state if layout.head == "bare" else output.logits
    if layout.head == "causal":  # prompt tuning puts tokens of its own in front
        values, labels = values[:, -labels.shape[1] : -1], labels[:, 1:]
    return values if layout.head == "sequence" else values[labels != IGNORE], output, inputs["attention_mask"]
