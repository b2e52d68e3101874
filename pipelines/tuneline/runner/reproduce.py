"""Repeating a run from its lock file alone, and judging whether the results agree."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from tuneline import storage
from tuneline.devices import processes
from tuneline.errors import UserError, blame
from tuneline.models.locate import LOCK
from tuneline.recipe import documents
from tuneline.recipe.load import build_recipe, validated
from tuneline.recipe.released import with_implied_keys
from tuneline.recipe.schema import Recipe
from tuneline.runner.fingerprint import dotted
from tuneline.runner.lock import inputs_of
from tuneline.runner.resolve import resolve_stages
from tuneline.runner.run import Run, run_recipe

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
    differences: list[str]  # what `overrides` changed; then hardware, versions, engine and precision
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
        as_locked, recipe = (build_recipe(_in_full(recorded), path.parent, sets) for sets in ((), overrides))
        if recipe.stages.keys() != recorded.results.keys():
            raise UserError("its recipe and its results do not have the same stages")
    if folder == path.parent:
        raise UserError("--out is the lock's own run folder, whose results would only be compared with themselves")

    for name, plan in processes.once(lambda: resolve_stages(recipe, folder, trust_remote_code)).items():
        now, then = inputs_of(plan), recorded.results[name].inputs
        names = [ref.source for source in plan.job.sources for ref in source.refs]
        for source, digest in zip(names, now["data"], strict=True):
            if digest not in then.get("data", []):
                raise UserError(f"{name}: the data in {source} has changed since the lock was written")
        if now != then:
            raise UserError(
                f"{name}: its model, chat template, teacher, rewards or list of data is not that of the lock"
            )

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
    environment = dict.fromkeys(line for lines in differences.values() for line in lines)
    return Reproduction(repeated, [*_overridden(as_locked, recipe), *environment], comparisons)


def _in_full(lock: _Lock) -> dict[str, Any]:
    """So that no default of today's takes the place of a value that the run had."""
    if not isinstance(stages := lock.recipe.get("stages"), dict):
        return lock.recipe
    full = {name: with_implied_keys(stage) for name, stage in stages.items()}
    for name, result in lock.results.items():
        on_a_gpu_in_fp32 = result.precision == "fp32" and result.hardware.get("device") != "cpu"
        if on_a_gpu_in_fp32 and isinstance(full.get(name), dict):  # as `auto` was up to 0.2.0 on a T4 and on MPS
            full[name] = full[name] | {"precision": "fp32"}
    return lock.recipe | {"stages": full}


def _overridden(as_locked: Recipe, repeated: Recipe) -> Iterator[str]:
    def settings(recipe: Recipe) -> dict[str, Any]:
        top = recipe.model_dump(mode="json")
        stages = top.pop("stages").items()
        return top | {f"{name}.{key}": value for name, stage in stages for key, value in dotted(stage).items()}

    return _changed(settings(as_locked), settings(repeated))


def _tolerance(value: float, interval: tuple[float, float] | None, exact: bool) -> float:
    """Where runs cannot be equal, they may differ by as much as the choice of test rows already does."""
    scale = max(1.0, abs(value))
    low, high = interval or (value, value)
    return _EXACT * scale if exact else max((high - low) / 2, _LEAST * scale)


def _differences(recorded: _Result, repeated: dict[str, Any]) -> Iterator[str]:
    then = recorded.versions | recorded.hardware | {"engine": recorded.engine, "precision": recorded.precision}
    now = repeated["versions"] | repeated["hardware"] | {key: repeated.get(key) for key in ("engine", "precision")}
    return _changed(then, now)


def _changed(then: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
    for key in then | now:
        if then.get(key) != now.get(key):
            yield f"{key}: recorded {then.get(key)}, now {now.get(key)}"
