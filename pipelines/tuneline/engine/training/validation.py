"""Scoring during training, and what follows from it: when to stop, and which step's weights to keep."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tuneline.evaluation.intervals import Scores, interval
from tuneline.evaluation.verdicts import is_lower_better, judged

_BEHIND = 2  # validations in a row at which a trial must be worse than its rival to be stopped
# Shares of the metric. Two nearly equal models can differ the same way on every row, and so beyond noise.
_LEAST_GAIN, _LEAST_LEAD = 0.002, 0.01


class Point(NamedTuple):
    """One validation, by the metric that decides."""

    step: int
    share: float  # of the whole run
    value: float
    draws: list[float]  # on each resample
    rows: int


@dataclass(frozen=True)
class Validation:
    """Every so many `steps`, and after the last, the loop stops to call `score`."""

    steps: int
    score: Callable[[], Scores]
    metric: str = "loss"
    keeps_best: bool = False
    patience: int | None = None
    rival: Sequence[Point] | None = None  # in a sweep: the validations of the best trial so far

    def is_clearly_better(self, point: Point, other: Point, least: float) -> bool:
        is_large = abs(point.value - other.value) > least * abs(other.value)
        return is_large and judged(self.metric, interval(point.draws, other.draws), point.rows) == "better"


@dataclass
class Selection:
    """The validations so far. Outside a sweep, only the best and the last keep their draws."""

    validation: Validation
    points: list[Point] = field(default_factory=list)

    def add(self, step: int, total: int, scores: Scores) -> None:
        metric = self.validation.metric
        point = Point(step, step / total, scores.values[metric], list(scores.draws[metric]), scores.rows[metric])
        self.points.append(point)
        if self.validation.rival is None:
            needed = (self.best.step, step)
            for each in self.points:
                if each.step not in needed:
                    each.draws.clear()

    @property
    def best(self) -> Point:
        """The earliest of equals."""
        return (min if is_lower_better(self.validation.metric) else max)(self.points, key=lambda point: point.value)

    @property
    def has_overfitted(self) -> bool:
        return self.validation.is_clearly_better(self.best, self.points[-1], _LEAST_GAIN)

    @property
    def kept(self) -> Point:
        """The last, unless an earlier one was better beyond noise."""
        return self.best if self.validation.keeps_best and self.has_overfitted else self.points[-1]

    @property
    def stopped(self) -> str | None:
        """Why training should not go on."""
        if not self.points or self.points[-1].share == 1:
            return None
        patience, best_step = self.validation.patience, self.best.step
        if patience and sum(point.step > best_step for point in self.points) >= patience:
            return "it stopped improving"
        recent = self.points[-_BEHIND:]
        return "it fell behind" if len(recent) == _BEHIND and all(map(self._is_behind, recent)) else None

    def _is_behind(self, point: Point) -> bool:
        """Beside the rival as it was no further into its own run. Early on, a trial may only be slow to start."""
        earlier = [other for other in self.validation.rival or () if other.share <= point.share]
        return (
            point.share >= 0.25 and bool(earlier) and self.validation.is_clearly_better(earlier[-1], point, _LEAST_LEAD)
        )

    def report(self) -> dict[str, Any]:
        return {
            "best_step": self.kept.step,
            "validation_rows": self.kept.rows,
            "metric_for_best_model": self.validation.metric,
            "overfitted_after": self.best.step if self.has_overfitted else None,
            "stopped_early": self.stopped,
        }
