"""Attention and position encodings as PNG files."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

from tuneline.models.describe import context_length, position_offset

_MOST_LABELS, _POSITIONS = 40, 128


def draw(folder: Path, tokens: Sequence[str], weights: Sequence[torch.Tensor], stack: Any) -> list[Path]:
    figures = {f"layer-{number}": _heads(tokens, layer) for number, layer in enumerate(weights, 1)}
    if (encodings := _position_encodings(stack)) is not None:
        figures["positions"] = figure = Figure(figsize=(9, 4), layout="constrained")
        axes = figure.subplots()
        reach = float(encodings.abs().quantile(0.99))
        figure.colorbar(axes.imshow(encodings.numpy(), aspect="auto", cmap="RdBu", vmin=-reach, vmax=reach))
        axes.set(xlabel="dimension", ylabel="position")
    folder.mkdir(parents=True, exist_ok=True)
    for name, figure in figures.items():
        figure.savefig(folder / f"{name}.png", dpi=90)
    return [folder / f"{name}.png" for name in figures]


def _heads(tokens: Sequence[str], layer: torch.Tensor) -> Figure:
    """A row is a query, a column a key."""
    columns = min(4, len(layer))
    rows = math.ceil(len(layer) / columns)
    figure = Figure(figsize=(3.2 * columns, 3.2 * rows))
    figure.subplots_adjust(0.08, 0.1, 0.98, 0.94, 0.45, 0.55)
    for number, head in enumerate(layer, 1):
        axes = figure.add_subplot(rows, columns, number, title=f"head {number}")
        axes.imshow(head.numpy(), vmin=0, vmax=1)
        if len(tokens) <= _MOST_LABELS:  # a token such as $x$ is text, not a formula
            axes.set_xticks(range(len(tokens)), tokens, rotation=90, fontsize=7, parse_math=False)
            axes.set_yticks(range(len(tokens)), tokens, fontsize=7, parse_math=False)
    return figure


def _position_encodings(stack: Any) -> torch.Tensor | None:
    """[positions, width], for a model that adds them to its embeddings; rotary and relative ones have no such table."""
    tables = [
        module
        for name, module in stack.named_modules()
        if name.rpartition(".")[2] in ("positions", "position_embeddings", "wpe")
    ]
    count = min(_POSITIONS, context_length(stack.config) or _POSITIONS)
    return tables[0](torch.arange(count) + position_offset(stack.config)).detach().float() if tables else None
