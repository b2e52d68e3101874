"""Scores with bootstrap intervals.

Every metric is a formula of sums over the test rows, so a resample of the rows is just other weights in those sums.
The resamples depend only on the number of rows, which pairs any two scorings of the same rows.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

RESAMPLES = 1000
Formula = Callable[[np.ndarray], Mapping[str, float]]


@dataclass(frozen=True)
class Scores:
    values: dict[str, float] = field(default_factory=dict)
    draws: dict[str, list[float]] = field(default_factory=dict)  # each value on each resample
    details: dict[str, Any] = field(default_factory=dict)
    rows: dict[str, int] = field(default_factory=dict)  # how many each value rests on

    def __or__(self, other: Scores) -> Scores:
        return Scores(**{name: mine | getattr(other, name) for name, mine in vars(self).items()})

    def intervals(self, since: Scores | None = None) -> dict[str, list[float]]:
        """95% percentile intervals: of the values, or of their paired change `since` another scoring."""
        return {
            name: np.percentile(np.subtract(draws, since.draws[name] if since else 0), [2.5, 97.5]).tolist()
            for name, draws in self.draws.items()
            if since is None or name in since.draws
        }


def bootstrap(statistics: Any, formula: Formula) -> Scores:
    """`statistics` is [rows, k], dense or sparse, and `formula` turns its k column sums into metrics."""
    rows = statistics.shape[0]
    generator = np.random.default_rng(0)
    resampled = [
        formula(np.bincount(generator.integers(rows, size=rows), minlength=rows) @ statistics) for _ in range(RESAMPLES)
    ]
    values = {name: float(value) for name, value in formula(np.ones(rows) @ statistics).items()}
    draws = {name: [float(draw[name]) for draw in resampled] for name in values}
    return Scores(values, draws, rows=dict.fromkeys(values, rows))


def means(**per_row: Any) -> Scores:
    """Metrics that are plain means over the rows."""
    table = np.column_stack([*per_row.values()]).astype(float)
    return bootstrap(table, lambda sums: dict(zip(per_row, sums / len(table), strict=True)))
