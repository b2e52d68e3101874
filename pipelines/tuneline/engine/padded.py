"""The same examples as the padded rectangles that stock models take."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tuneline.data.examples import IGNORE, Example
from tuneline.engine.batch import Layout


def sequences(example: Example) -> list[Example]:
    """A preference pair as its two whole sequences; any other example as it is."""
    if not len(example.rejected_ids):
        return [example]
    prompt, rejected = example.input_ids[: example.prompt_length], example.rejected_ids
    return [example, Example(np.append(prompt, rejected), np.append(np.full(len(prompt), IGNORE), rejected))]


def rectangle(rows: Sequence[Any], filler: int, left: bool = False) -> Tensor:
    tensors = [torch.tensor(np.asarray(row), dtype=torch.long) for row in rows]
    return torch.nn.utils.rnn.pad_sequence(tensors, True, filler, "left" if left else "right")


def pad(examples: Sequence[Example], layout: Layout) -> dict[str, Tensor]:
    rows = [sequence for example in examples for sequence in sequences(example)]
    inputs = {
        "input_ids": rectangle([row.input_ids for row in rows], layout.pad_id),
        "attention_mask": rectangle([np.ones(len(row.input_ids)) for row in rows], 0),
        "labels": rectangle([row.labels for row in rows], IGNORE),
    }
    if any(len(row.token_type_ids) for row in rows):
        types = [row.token_type_ids if len(row.token_type_ids) else np.zeros(len(row.input_ids)) for row in rows]
        inputs["token_type_ids"] = rectangle(types, 0)
    if layout.head == "sequence":
        inputs["labels"] = inputs["labels"][:, 0]
    if layout.head == "seq2seq":
        shifted = [np.append(layout.decoder_start_id, row.labels[:-1]) for row in rows]
        inputs["decoder_input_ids"] = rectangle(shifted, layout.pad_id)
    return inputs


def padded_logits(model: Any, examples: Sequence[Example], layout: Layout, device: torch.device) -> Tensor:
    """[S, V] from the model's own forward pass, which knows nothing of packing."""
    inputs = {name: tensor.to(device) for name, tensor in pad(examples, layout).items()}
    labels = inputs.pop("labels")
    output = model(**inputs, **({"use_cache": False} if layout.head in ("causal", "seq2seq") else {}))
    if layout.head == "causal":
        return output.logits[:, :-1][labels[:, 1:] != IGNORE]
    return (output.last_hidden_state if layout.head == "bare" else output.logits)[labels != IGNORE]
