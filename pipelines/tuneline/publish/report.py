"""`report.html`: one file, with no script and no outside request, in which everyone's text is escaped."""

from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined, Template
from rich.filesize import decimal

from tuneline import storage
from tuneline.evaluation import verdicts
from tuneline.publish import charts
from tuneline.recipe.sweep import in_words


def write_report(
    path: Path, lock: dict[str, Any], metrics: dict[str, dict[str, Any]], running: dict[str, Any] | None = None
) -> None:
    storage.write_text(path, _template().render(recipe=lock["recipe"], stages=metrics, running=running))


@cache
def _template() -> Template:
    pages = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {
        "number": verdicts.number,
        "rows": verdicts.describe_rows,
        "size": decimal,
        "mean": fmean,
        "duration": _duration,
        "origin": _origin,
        "in_words": in_words,
    }
    pages.globals |= {
        "verdict": verdicts.verdict,
        "judged": verdicts.judged,
        "scored_rows": verdicts.scored_rows,
        "charts": charts,
        "zip": zip,
    }
    return pages.get_template("report.html.jinja")


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def _origin(place: str | dict[str, Any]) -> str:
    """A model or a source in a few words. A report gets passed around, so it names no folder of this machine."""
    if isinstance(place, dict):
        return f"fresh {place['type']}, tokenizer of {_origin(place['tokenizer'])}"
    return Path(place).name if Path(place).is_absolute() else place.replace("stage:", "stage ")
