"""Scores with bootstrap intervals.

Every metric is a formula of sums over the test rows, so a resample of the rows is just other weights in those sums.
The resamples depend only on the number of rows, which pairs any two scorings of the same rows.
"""

from collections.abc import Callable, Mapping, Sequence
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

    def without(self, *names: str) -> Scores:
        """The other metrics, and no details."""
        parts = {name: part for name, part in vars(self).items() if name != "details"}
        return Scores(**{name: {key: part[key] for key in part if key not in names} for name, part in parts.items()})

    def intervals(self, since: Scores | None = None) -> dict[str, list[float]]:
        """95% percentile intervals: of the values, or of their paired change `since` another scoring."""
        return {
            name: interval(draws, since.draws[name] if since else None)
            for name, draws in self.draws.items()
            if since is None or name in since.draws
        }


def interval(draws: Sequence[float], since: Sequence[float] | None = None) -> list[float]:
    return np.percentile(np.subtract(draws, since or 0), [2.5, 97.5]).tolist()


def before_and_after(before: Scores, after: Scores) -> dict[str, Any]:
    """Two scorings, as metrics.json has them."""
    return {
        "before": before.values,
        "after": after.values,
        "intervals": after.intervals(),
        "scored_rows": after.rows,
        "before_rows": before.rows,
        "before_intervals": before.intervals(),
        "change_intervals": after.intervals(since=before),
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
