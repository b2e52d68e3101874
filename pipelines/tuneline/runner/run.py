"""Running a recipe: each stage is reused, resumed or run, in order."""

import shutil
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from tuneline import processes, stages, storage
from tuneline.console import say, warn
from tuneline.errors import UserError, blame
from tuneline.models.locate import Location
from tuneline.recipe.load import load_recipe
from tuneline.recipe.schema import Recipe, upstream
from tuneline.runner import lock
from tuneline.runner.folder import StageFolder, sole_use
from tuneline.runner.plan import check, run_folder
from tuneline.runner.survey import Prospect, prospect, survey

_NO_ROWS = {"rows": 0, "kept": 0, "dropped": {}, "truncated": 0}


@dataclass(frozen=True)
class Run:
    """`metrics` holds each stage's metrics.json. After a smoke run the folder no longer exists."""

    folder: Path
    metrics: dict[str, dict[str, Any]]

    def model(self, stage: str) -> Path:
        return StageFolder(self.folder / stage).model


def run(
    recipe: str | Path,
    out: str | Path | None = None,
    overrides: Sequence[str] = (),
    smoke: bool = False,
    trust_remote_code: bool = False,
) -> Run:
    """Run a recipe file, or a bundled recipe, into `out` (default: runs/NAME).

    `overrides` are `STAGE.KEY=VALUE` strings. `smoke` tries a few steps of each stage and keeps nothing.
    """
    loaded = load_recipe(recipe, overrides)
    if not smoke:
        return run_recipe(loaded, run_folder(loaded, out), trust_remote_code)
    scratch = processes.once(lambda: Path(tempfile.mkdtemp(prefix="smoke-", dir=storage.cache_folder())))
    try:
        return run_recipe(loaded, scratch, trust_remote_code, smoke=True)
    finally:
        if processes.rank() == 0:
            shutil.rmtree(scratch, ignore_errors=True)


def run_recipe(recipe: Recipe, folder: Path, trust_remote_code: bool, smoke: bool = False) -> Run:
    with sole_use(folder):
        prospects = processes.once(lambda: survey(recipe, folder, trust_remote_code, smoke))
        for name, outlook in check(prospects).items():
            for warning in outlook.get("warnings", []):
                warn(f"{name}: {warning}")
        done: dict[str, Prospect] = {}
        for name, found in prospects.items():
            with blame(name):
                if earlier := upstream(found.job.spec):
                    location = Location(str(StageFolder(folder / earlier).model), None, trust_remote_code)
                    found = processes.once(partial(prospect, name, replace(found.job, location=location), folder))
                done[name] = found
                _carry_out(found, recipe, done, folder)
            if found.action != "reuse" or len(done) == len(prospects):
                processes.once(partial(_summarise, recipe, done, folder))
        return Run(folder, processes.once(lambda: {name: StageFolder(folder / name).metrics for name in done}))


def _carry_out(found: Prospect, recipe: Recipe, done: dict[str, Prospect], run_folder: Path) -> None:
    folder = StageFolder(run_folder / found.name)
    verb = {"reuse": "reused", "resume": "resuming", "run": "running"}[found.action]
    say(f"{found.name}: {verb}, as {found.reason}", "bold")
    record = processes.once(lambda: _make_way(found, folder))
    if found.action == "reuse":
        return
    from tuneline import hardware

    started = time.monotonic()
    # A stage keeps the batch that it began with, on however many devices it goes on.
    stage = stages.create(replace(found.job, global_batch_size=record["global_batch_size"]))
    results = stage.run(folder.partial_model, folder.checkpoints)
    del stage
    hardware.release_memory()
    metrics = {
        "format": storage.FORMAT,
        "kind": found.job.spec.kind,
        "engine": None,
        "resumed_from_step": 0,
        "before": {},
        "after": {},
        "intervals": {},
        "history": [],
        "speed": {"train_seconds": 0.0, "tokens_per_second": 0.0},
        "data": {"train": _NO_ROWS, "eval": _NO_ROWS},
        **results,
        "stage_seconds": time.monotonic() - started,
        "global_batch_size": record["global_batch_size"],
        "hardware": hardware.describe(),
        "versions": lock.versions(),
    }
    processes.once(lambda: _finish(recipe, done, folder, metrics))


def _make_way(found: Prospect, folder: StageFolder) -> dict[str, Any]:
    """Put the right folder under the stage's name, and return its record."""
    if found.found != folder:
        if aside := folder.set_aside():
            say(f"  the earlier result is now in {aside}")
        if found.found:
            found.found.path.rename(folder.path)
        else:
            folder.begin({"fingerprint": found.fingerprint, "global_batch_size": found.job.global_batch_size})
    if folder.finished:
        folder.tidy()
    _relink(folder.path.parent)
    assert folder.record
    return folder.record


def _relink(run_folder: Path) -> None:
    """Stock loaders find an adapter's base by its path, which a move of either folder changes."""
    for model in run_folder.glob("*/model"):
        with suppress(UserError):  # a base that is gone matters only to whoever loads this adapter
            Location(str(model)).relink()


def _finish(recipe: Recipe, done: dict[str, Prospect], folder: StageFolder, metrics: dict[str, Any]) -> None:
    from tuneline.publish.card import write_card

    name = folder.path.name
    earlier = {other: StageFolder(folder.path.with_name(other)).metrics for other in done if other != name}
    lineage = lock.lineage(lock.build_lock(recipe, done, earlier | {name: metrics}), name)
    lock.write_lock(lineage, folder.partial_model)
    write_card(folder.partial_model, lineage)
    folder.finish(metrics)


def _summarise(recipe: Recipe, done: dict[str, Prospect], folder: Path) -> None:
    metrics = {name: StageFolder(folder / name).metrics for name in done}
    locked = lock.build_lock(recipe, done, metrics)
    if lock.write_lock(locked, folder) or not (folder / "report.html").exists():
        from tuneline.publish.report import write_report

        write_report(folder / "report.html", locked, metrics)
