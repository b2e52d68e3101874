"""Repeating a run from its lock file alone, and judging whether the results agree."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from tuneline import processes, storage
from tuneline.errors import UserError, blame
from tuneline.models.locate import LOCK
from tuneline.recipe import documents
from tuneline.recipe.load import build_recipe, validated
from tuneline.runner.lock import inputs_of
from tuneline.runner.run import Run, run_recipe
from tuneline.runner.survey import survey

_EXACT, _LEAST = 1e-6, 1e-3


class _Result(BaseModel):
    inputs: dict[str, Any]
    metrics: dict[str, float]
    intervals: dict[str, tuple[float, float]]
    hardware: dict[str, Any]
    versions: dict[str, Any]
    engine: str | None = None
    precision: str | None = None


class _Lock(BaseModel):
    format: int
    recipe: dict[str, Any]
    results: dict[str, _Result]


@dataclass(frozen=True)
class Comparison:
    stage: str
    metric: str
    recorded: float
    repeated: float | None
    tolerance: float

    @property
    def agrees(self) -> bool:
        return self.repeated is not None and abs(self.repeated - self.recorded) <= self.tolerance


@dataclass(frozen=True)
class Reproduction:
    run: Run
    differences: list[str]  # in hardware, versions, engine and precision
    comparisons: list[Comparison]

    @property
    def agrees(self) -> bool:
        return all(comparison.agrees for comparison in self.comparisons)


def reproduce(
    lock: str | Path, out: str | Path, overrides: Sequence[str] = (), trust_remote_code: bool = False
) -> Reproduction:
    """Run a lock file's recipe into `out` and compare the metrics. `overrides` can say where local files are now."""
    path = Path(lock).resolve()
    path, folder = path / LOCK if path.is_dir() else path, Path(out).resolve()
    document = documents.read(path)
    with blame(str(path)):
        if "results" not in document:
            raise UserError(f"this is not a lock file; a run writes one as {LOCK}")
        recorded = validated(_Lock, storage.readable(document))
        recipe = build_recipe(recorded.recipe, path.parent, overrides)
        if recipe.stages.keys() != recorded.results.keys():
            raise UserError("its recipe and its results do not have the same stages")
    if folder == path.parent:
        raise UserError("--out is the lock's own run folder, whose results would only be compared with themselves")

    for name, found in processes.once(lambda: survey(recipe, folder, trust_remote_code)).items():
        now, then = inputs_of(found), recorded.results[name].inputs
        places = [place.source for source in found.job.sources for place in source.places]
        for source, digest in zip(places, now["data"], strict=True):
            if digest not in then.get("data", []):
                raise UserError(f"{name}: the data in {source} has changed since the lock was written")
        if now != then:
            raise UserError(f"{name}: its model or its list of data is not what the lock was written with")

    repeated = run_recipe(recipe, folder, trust_remote_code)
    differences = {
        name: list(_differences(result, repeated.metrics[name])) for name, result in recorded.results.items()
    }
    # A CPU repeats itself bit for bit. Anything else rounds differently, and training amplifies that.
    exact = not any(differences.values()) and all(
        result.hardware.get("device") == "cpu" for result in recorded.results.values()
    )
    comparisons = [
        Comparison(
            name,
            metric,
            value,
            repeated.metrics[name]["after"].get(metric),
            _tolerance(value, result.intervals.get(metric), exact),
        )
        for name, result in recorded.results.items()
        for metric, value in result.metrics.items()
    ]
    return Reproduction(
        repeated, list(dict.fromkeys(line for lines in differences.values() for line in lines)), comparisons
    )


def _tolerance(value: float, interval: tuple[float, float] | None, exact: bool) -> float:
    """Where runs cannot be equal, they may differ by as much as the choice of scored rows already does."""
    scale = max(1.0, abs(value))
    low, high = interval or (value, value)
    return _EXACT * scale if exact else max((high - low) / 2, _LEAST * scale)


def _differences(recorded: _Result, repeated: dict[str, Any]) -> Iterator[str]:
    then = recorded.versions | recorded.hardware | {"engine": recorded.engine, "precision": recorded.precision}
    now = repeated["versions"] | repeated["hardware"] | {key: repeated.get(key) for key in ("engine", "precision")}
    for key in then | now:
        if then.get(key) != now.get(key):
            yield f"{key}: recorded {then.get(key)}, now {now.get(key)}"
