"""An example as `plan` shows it."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from tuneline.data.example import SOURCE_IDS, Example
from tuneline.models.describe import Head

Piece = dict[str, Any]


def preview(example: Example, head: Head, tokenizer: Any, labels: Sequence[str], branch_label: str) -> list[Piece]:
    """Pieces of text, each in the loss (`scored`) or not. An answer that is not part of the input follows an arrow."""

    def answer(target: list[int]) -> list[Piece]:
        return [_piece(" → "), _piece(labels[target[0]] if labels else tokenizer.decode(target), True)]

    ids, in_loss, targets = example.input_ids.tolist(), (example.weights != 0).tolist(), example.target_ids.tolist()
    if head in ("sequence", "seq2seq"):
        return [_piece(tokenizer.decode(example.extras.get(SOURCE_IDS, ids))), *answer(targets)]
    pieces = []
    if head == "causal":
        for _, start, end in example.branches():
            pieces += [_piece(f"\n{branch_label}")] if start else []
            for trained, run in groupby(range(start, end), in_loss.__getitem__):
                pieces.append(_piece(tokenizer.decode([ids[at] for at in run]), trained))
        return pieces
    remaining = iter(targets)
    for token, trained in zip(tokenizer.convert_ids_to_tokens(ids), in_loss, strict=True):
        pieces += [_piece(f" {token}"), *(answer([next(remaining)]) if trained else [])]
    return pieces


def _piece(text: str, in_loss: bool = False) -> Piece:
    return {"text": text, "scored": in_loss}
