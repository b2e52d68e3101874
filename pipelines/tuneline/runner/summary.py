"""The run folder's lock file and report, which take the place of no file but an earlier state of themselves."""

from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any

from tuneline.console import say
from tuneline.errors import UserError
from tuneline.models.locate import LOCK
from tuneline.recipe import documents
from tuneline.recipe.schema import Recipe
from tuneline.runner import lock
from tuneline.runner.folder import StageFolder
from tuneline.runner.resolve import StagePlan
lazy from tuneline.publish.report import write_report

REPORT = "report.html"
_REPORT_MARK = " · tuneline</title>".encode()


def require_no_foreign_files(run_folder: Path) -> None:
    report, locked = run_folder / REPORT, run_folder / LOCK
    foreign = [report] if report.exists() and _REPORT_MARK not in report.read_bytes() else []
    foreign += [locked] if locked.exists() and _read_lock(locked) is None else []
    if foreign:
        raise UserError(f"{foreign[0]} is not one that a run wrote, and would be lost; move it or choose another --out")


def _read_lock(path: Path) -> tuple[str, list[str]] | None:
    """The names of its recipe and of its stages."""
    try:
        document = documents.read(path)
        return document["recipe"]["name"], list(document["results"])
    except UserError, KeyError, TypeError:
        return None


def keep_earlier_summary(recipe: Recipe, plans: Mapping[str, StagePlan], run_folder: Path) -> None:
    """Number the lock and the report if they are another recipe's, or tell of a result that is about to be replaced."""
    if (earlier := _read_lock(run_folder / LOCK)) is None:
        return
    name, stages = earlier
    staying = {plan.folder for plan in plans.values() if plan.action == "reuse"}
    if name == recipe.name and all(StageFolder(run_folder / stage) in staying for stage in stages):
        return
    files = [run_folder / LOCK, run_folder / REPORT]
    numbered = ([file.with_suffix(f".{number}{file.suffix}") for file in files] for number in count(1))
    aside = next(paths for paths in numbered if not any(path.exists() for path in paths))
    for file, path in zip(files, aside, strict=True):
        if file.exists():
            file.rename(path)
    say(f"the earlier lock is now {aside[0]}")


def write_summary(recipe: Recipe, done: Mapping[str, StagePlan], run_folder: Path) -> None:
    metrics = {name: StageFolder(run_folder / name).metrics for name in done}
    locked = lock.build_lock(recipe, done, metrics)
    if lock.write_lock(locked, run_folder) or not (run_folder / REPORT).exists():
        write_report(run_folder / REPORT, locked, metrics)


def write_progress(recipe: Recipe, done: Mapping[str, StagePlan], run_folder: Path, running: dict[str, Any]) -> None:
    """The report, with the curves so far of the stage that is running."""
    metrics = {name: StageFolder(run_folder / name).metrics for name in done}
    write_report(run_folder / REPORT, lock.build_lock(recipe, done, metrics), metrics, running)
