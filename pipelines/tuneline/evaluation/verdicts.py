"""Results in words, the same in the terminal, the report and the model card."""

from collections.abc import Sequence
from typing import Any

_LOWER_IS_BETTER = ("loss", "perplexity", "bits_per_byte")
_FEWEST_ROWS = 6  # fewer all agree by chance over 5% of the time, and then so does every resample


def number(value: float) -> str:
    return f"{value:.4f}" if abs(value) < 10 else f"{value:,.2f}" if abs(value) < 1e6 else f"{value:.3g}"


def scored_rows(metric: str, stage: dict[str, Any]) -> int:
    """How many rows a metric in a stage's metrics.json rests on: all that were held out, unless it says otherwise."""
    return stage.get("scored_rows", {}).get(metric, stage["data"]["eval"]["kept"])


def verdict(metric: str, change_interval: Sequence[float], stage: dict[str, Any]) -> str:
    """`better`, `worse`, or `within noise` if the 95% interval of the paired change holds zero."""
    low, high = change_interval
    if low <= 0 <= high or scored_rows(metric, stage) < _FEWEST_ROWS:
        return "within noise"
    return "better" if (high < 0) == (metric in _LOWER_IS_BETTER) else "worse"


def describe_rows(counts: dict[str, Any]) -> str:
    parts = [f"{counts['kept']:,} of {counts['rows']:,} rows kept"]
    lost = f" by {counts['truncated_tokens']:,} tokens in all" if "truncated_tokens" in counts else ""
    parts += [f"{counts['truncated']:,} shortened{lost}"] * bool(counts["truncated"])
    parts += [f"{count:,} dropped ({reason})" for reason, count in counts["dropped"].items()]
    parts += [f"{counts.get('also_in_train', 0):,} also in train"] * bool(counts.get("also_in_train"))
    return ", ".join(parts) + (f"; not used: {', '.join(counts['unused'])}" if counts.get("unused") else "")
