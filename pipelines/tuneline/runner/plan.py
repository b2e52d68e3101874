"""The check of a whole recipe before anything trains, which is also what `plan` shows."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tuneline import stages
from tuneline.errors import blame
from tuneline.recipe.load import load_recipe
from tuneline.recipe.schema import Recipe, upstream
from tuneline.runner.survey import Prospect, survey


def plan(
    recipe: str | Path, out: str | Path | None = None, overrides: Sequence[str] = (), trust_remote_code: bool = False
) -> dict[str, Any]:
    """What `run` would do with the same arguments. No weights are loaded and the run folder is not touched."""
    loaded = load_recipe(recipe, overrides)
    folder = run_folder(loaded, out)
    prospects = survey(loaded, folder, trust_remote_code)
    outlooks = check(prospects, everything=True)
    return {
        "name": loaded.name,
        "out": str(folder),
        "stages": {
            name: {"kind": found.job.spec.kind, "action": found.action, "reason": found.reason} | outlooks[name]
            for name, found in prospects.items()
        },
    }


def run_folder(recipe: Recipe, out: str | Path | None) -> Path:
    return (Path("runs") / recipe.name if out is None else Path(out).expanduser()).resolve()


def check(prospects: dict[str, Prospect], everything: bool = False) -> dict[str, dict[str, Any]]:
    """Prepare the data and build the shapes of each stage that has work to do. The run finds that data in the cache."""
    created: dict[str, stages.Stage] = {}
    outlooks = {}
    for name, found in prospects.items():
        if everything or found.action != "reuse":
            pending = None if found.job.location else created.get(upstream(found.job.spec) or "")
            with blame(name):
                created[name] = stages.create(replace(found.job, pending=pending))
                outlooks[name] = created[name].plan()
    return outlooks
