"""Metrics over the tokens in the loss: sums over all of them, never means of batches."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tuneline.evaluation.intervals import Scores, bootstrap


def by_row(rows: np.ndarray, *per_example: Sequence[float] | np.ndarray) -> np.ndarray:
    """[rows, k] sums of k numbers for each example, since the pieces of one row are not independent."""
    numbers = np.unique(rows, return_inverse=True)[1]
    return np.column_stack([np.bincount(numbers, weights=np.asarray(values, float)) for values in per_example])


def token_loss(rows: np.ndarray, log_probs: Sequence[np.ndarray], perplexity: bool = True) -> Scores:
    def formula(sums: np.ndarray) -> dict[str, float]:
        loss = -sums[0] / sums[1]
        return {"loss": loss} | ({"perplexity": math.exp(min(loss, 700))} if perplexity else {})

    return bootstrap(by_row(rows, [part.sum(dtype=float) for part in log_probs], list(map(len, log_probs))), formula)


def token_accuracy(rows: np.ndarray, right: Sequence[np.ndarray]) -> Scores:
    table = by_row(rows, [part.sum() for part in right], list(map(len, right)))
    return bootstrap(table, lambda sums: {"accuracy": sums[0] / sums[1]})


def mean_over_rows(name: str, values: np.ndarray, rows: np.ndarray) -> Scores:
    """Of the values that are not NaN. `rows` has each one's row, and a row can have several."""
    table = by_row(rows, np.nan_to_num(values), np.isfinite(values))
    scores = bootstrap(table, lambda sums: {name: sums[0] / max(1, sums[1])})
    return replace(scores, rows={name: int(np.count_nonzero(table[:, 1]))})
