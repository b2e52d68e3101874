"""Results in words, the same in the terminal, the report and the model card."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

_LOWER_IS_BETTER = ("perplexity", "bits_per_byte", "rmse", "mse", "mae")
_ENDINGS_OF_LOSSES = ("loss", "error", "deviance")  # as scikit-learn names them
FEWEST_ROWS = 6  # fewer all agree by chance over 5% of the time, and then so does every resample


def number(value: float) -> str:
    return f"{value:.4f}" if abs(value) < 10 else f"{value:,.2f}" if abs(value) < 1e6 else f"{value:.3g}"


def is_lower_better(metric: str) -> bool:
    return metric in _LOWER_IS_BETTER or metric.endswith(_ENDINGS_OF_LOSSES)


def scored_rows(metric: str, stage: dict[str, Any]) -> int:
    """How many rows a metric in a stage's metrics.json rests on: all that were held out, unless it says otherwise."""
    return stage.get("scored_rows", {}).get(metric) or stage["data"]["eval"]["kept"]


def judged(metric: str, change_interval: Sequence[float], rows: int) -> str:
    """`better`, `worse`, or `within noise` if the 95% interval of the paired change holds zero."""
    low, high = change_interval
    if low <= 0 <= high or rows < FEWEST_ROWS:
        return "within noise"
    return "better" if (high < 0) == is_lower_better(metric) else "worse"


class Verdict(NamedTuple):
    judged: str
    interval: Sequence[float]
    against: str = ""  # a baseline; otherwise the model before the stage

    def __str__(self) -> str:
        link = "of" if self.judged == "within noise" else "than"
        return f"{self.judged} {link} {self.against}" if self.against else self.judged


def verdict(metric: str, stage: dict[str, Any]) -> Verdict:
    """Anything beats random weights, so such a stage is judged by the first baseline that it does not beat."""
    rows, rivals = scored_rows(metric, stage), filter(None, map(stage.get, ("majority", "baseline")))
    intervals = {rival["name"]: rival["lead_intervals"][metric] for rival in rivals if metric in rival["metrics"]}
    if not (intervals and stage.get("random_start")):
        intervals = {"": stage["change_intervals"][metric]}
    verdicts = [Verdict(judged(metric, interval, rows), interval, name) for name, interval in intervals.items()]
    return next((each for each in verdicts if each.judged != "better"), verdicts[-1])


def results_table(metrics: dict[str, dict[str, Any]]) -> list[list[str]]:
    """A run's scores, under a row of titles; nothing if it has none."""
    rows = [[stage, *row] for stage, found in metrics.items() for row in _results(found)]
    width = 6 if any(row[-1] for row in rows) else 5
    return [row[:width] for row in [["stage", "metric", "before", "after", "verdict", "baseline"], *rows] if rows]


def _results(stage: dict[str, Any]) -> Iterator[list[str]]:
    for where, scores in {"": stage, **stage.get("earlier", {})}.items():
        rival = scores.get("baseline", {"metrics": {}})
        for name, value in scores["after"].items():
            baseline = f"{number(rival['metrics'][name])} ({rival['name']})" if name in rival["metrics"] else ""
            label = f"{name} on {where}'s rows" if where else name
            yield [label, number(scores["before"][name]), number(value), str(verdict(name, scores)), baseline]


def describe_rows(counts: dict[str, Any]) -> str:
    parts = [f"{counts['kept']:,} of {counts['rows']:,} rows kept"]
    lost = f" by {counts['truncated_tokens']:,} tokens in all" if "truncated_tokens" in counts else ""
    parts += [f"{counts['truncated']:,} shortened{lost}"] * bool(counts["truncated"])
    parts += [f"{count:,} dropped ({reason})" for reason, count in counts["dropped"].items()]
    parts += [f"{counts.get('also_in_train', 0):,} also in train"] * bool(counts.get("also_in_train"))
    return ", ".join(parts) + (f"; not used: {', '.join(counts['unused'])}" if counts.get("unused") else "")
