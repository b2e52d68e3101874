"""What a training stage will do and need, worked out from shapes alone."""

from itertools import groupby
from typing import Any

import numpy as np

from tuneline import hardware, processes
from tuneline.data.examples import IGNORE, Example, Examples
from tuneline.engine.arguments import check_arguments
from tuneline.engine.budget import ENOUGH_ON_A_CPU, Budget, activation_bytes
from tuneline.engine.steps import Steps
from tuneline.models.describe import Head
from tuneline.models.start import Start

_RUNTIME_BYTES = {"cpu": 0.75 * 2**30}  # Python and the libraries, where they share the model's memory


def outlook(start: Start, steps: Steps, scored: Examples, tokenizer: Any) -> dict[str, Any]:
    check_arguments(start.spec.train, start.precision)
    weights = list(start.skeleton().parameters())
    total = sum(weight.numel() for weight in weights)
    trained = sum(weight.numel() for weight in weights if weight.requires_grad)
    sizes = steps.dataset.sizes(start.head)
    longest, device = int(sizes.max()), hardware.device().type

    tokens = int(np.sort(sizes)[-max(1, steps.batch_size // processes.count()) :].sum())
    tokens = max(
        longest, min(tokens, start.spec.micro_batch_tokens or (ENOUGH_ON_A_CPU if device == "cpu" else tokens))
    )
    number = 4 if start.precision == "fp32" else 2
    frozen = {"4bit": 0.6, "8bit": 1.1}.get(start.quantization or "", number)
    # A trained weight comes with its gradient, Adam's two moments, and under autocast a rounded copy.
    fixed = _RUNTIME_BYTES.get(device, 0) + (total - trained) * frozen + trained * (16 + number % 4)
    chosen = Budget(tokens, bool(start.spec.train.activation_checkpointing))
    saved = 4 * (trained if start.saves_adapter else total)
    return {
        "data": {"train": steps.dataset.counts, "eval": scored.counts},
        "examples": len(sizes),
        "tokens": {
            "total": int(sizes.sum()),
            "median": int(np.median(sizes)),
            "p95": int(np.percentile(sizes, 95)),
            "longest": longest,
        },
        "steps": steps.total,
        "global_batch_size": steps.batch_size,
        "precision": start.precision,
        "parameters": total,
        "trainable_parameters": trained,
        "memory_bytes": int(fixed + activation_bytes(start.config, chosen, longest, start.precision)),
        "least_memory_bytes": int(
            fixed + activation_bytes(start.config, Budget(longest, True), longest, start.precision)
        ),
        "disk_bytes": saved + 12 * trained * (start.spec.train.save_total_limit + 1),
        "example": _shown(steps.view(steps.dataset[0], 0, 0), start.head, tokenizer, list(start.labels)),
    }


def _shown(example: Example, head: Head, tokenizer: Any, labels: list[str]) -> list[dict[str, Any]]:
    """The example as pieces of text, each scored or not. An answer that is not part of the input follows an arrow."""

    def piece(text: str, scored: bool = False) -> dict[str, Any]:
        return {"text": text, "scored": scored}

    def answer(target: Any) -> list[dict[str, Any]]:
        return [piece(" → "), piece(labels[target[0]] if labels else tokenizer.decode(target), True)]

    ids, targets = np.asarray(example.input_ids).tolist(), np.asarray(example.labels).tolist()
    if head in ("sequence", "seq2seq"):
        return [piece(tokenizer.decode(ids)), *answer(targets)]
    pieces = []
    if head == "causal":
        for scored, run in groupby(zip(ids, targets, strict=True), lambda pair: pair[1] != IGNORE):
            pieces.append(piece(tokenizer.decode([token for token, _ in run]), scored))
        rejected = np.asarray(example.rejected_ids).tolist()
        return pieces + ([piece("\nrather than:"), piece(tokenizer.decode(rejected), True)] if rejected else [])
    for token, target in zip(tokenizer.convert_ids_to_tokens(ids), targets, strict=True):
        pieces += [piece(f" {token}"), *(answer([target]) if target != IGNORE else [])]
    return pieces
