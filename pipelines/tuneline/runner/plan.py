"""The check of a whole recipe before anything trains, which is also what `plan` shows."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tuneline import stages
from tuneline.errors import blame
from tuneline.recipe.load import load_recipe
from tuneline.recipe.schema import Recipe, upstream
from tuneline.recipe.trained import STAGE_PREFIX
from tuneline.runner.resolve import StagePlan, resolve_stages
from tuneline.runner.summary import require_no_foreign_files


def plan(
    recipe: str | Path | dict[str, Any],
    out: str | Path | None = None,
    overrides: Sequence[str] = (),
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """What `run` would do with the same arguments. No weights are loaded and the run folder is not touched."""
    loaded = load_recipe(recipe, overrides)
    folder = run_folder(loaded, out)
    plans = resolve_stages(loaded, folder, trust_remote_code)
    require_no_foreign_files(folder)
    estimates = check(plans, everything=True)
    return {
        "name": loaded.name,
        "out": str(folder),
        "stages": {
            name: {"kind": planned.job.spec.kind, "action": planned.action, "reason": planned.reason} | estimates[name]
            for name, planned in plans.items()
        },
    }


def run_folder(recipe: Recipe, out: str | Path | None) -> Path:
    return (Path("runs") / recipe.name if out is None else Path(out).expanduser()).resolve()


def check(plans: dict[str, StagePlan], everything: bool = False) -> dict[str, dict[str, Any]]:
    """Prepare the data and build the shapes of each stage that has work to do. The run finds that data in the cache."""
    created: dict[str, stages.Stage] = {}
    estimates = {}
    for name, planned in plans.items():
        if everything or planned.action != "reuse":
            pending = None if planned.job.model_ref else created.get(upstream(planned.job.spec) or "")
            unmade = set(getattr(planned.job.spec, "helpers", ())) - planned.job.helpers.models.keys()
            helpers = {helper: created[helper.removeprefix(STAGE_PREFIX)] for helper in unmade}
            with blame(name):
                created[name] = stages.create(replace(planned.job, pending=pending, pending_helpers=helpers))
                estimates[name] = created[name].plan()
    return estimates
