"""Finding each stage's inputs, and whether it is to be reused, resumed or run. Imports no torch."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from tuneline.data.sources.refs import DataRefs, listing
from tuneline.devices import processes
from tuneline.errors import UserError, blame
from tuneline.models.helpers import Helpers
from tuneline.models.locate import ModelRef, pin_model
from tuneline.models.templates import TemplateRef
from tuneline.recipe.schema import Recipe, Stage, starts_from, upstream
from tuneline.recipe.trained import Trained
from tuneline.runner.fingerprint import Fingerprint, as_it_was_run, changes, fingerprint
from tuneline.runner.folder import StageFolder
from tuneline.stages import Job


@dataclass(frozen=True)
class StagePlan:
    name: str
    job: Job
    fingerprint: Fingerprint
    action: Literal["reuse", "resume", "run"]
    reason: str
    folder: StageFolder | None  # the one with this fingerprint, which may have been set aside


def resolve_stages(
    recipe: Recipe, run_folder: Path, trust_remote_code: bool = False, smoke: bool = False
) -> dict[str, StagePlan]:
    plans: dict[str, StagePlan] = {}
    for name, spec in recipe.stages.items():
        with blame(name):
            sources = [DataRefs.of(data, getattr(spec, "reads_documents", False)) for data in getattr(spec, "data", [])]
            model_ref, earlier = None, plans.get(upstream(spec) or "")
            if earlier and earlier.folder and earlier.action == "reuse":
                model_ref = ModelRef(str(earlier.folder.model), None, trust_remote_code)
            elif not earlier and (start := starts_from(spec)):
                model_ref = pin_model(start, getattr(spec, "revision", None), trust_remote_code)
            own_seed = spec.train.seed if isinstance(spec, Trained) else None
            seed = recipe.seed if own_seed is None else own_seed
            job = Job(spec, seed, sources, model_ref, None, _batch_size(spec), trust_remote_code, smoke)
            reused = {
                other: plan.folder.model for other, plan in plans.items() if plan.folder and plan.action == "reuse"
            }
            job = replace(job, template=TemplateRef.of(spec), helpers=Helpers.of(spec, reused, trust_remote_code))
            plans[name] = plan_stage(name, job, run_folder)
    return plans


def _batch_size(spec: Stage) -> int:
    if not isinstance(spec, Trained):
        return 0
    return spec.global_batch_size or spec.train.per_process_batch_size * processes.count()


def plan_stage(name: str, job: Job, run_folder: Path) -> StagePlan:
    job = replace(job, model_digest=job.model_ref.digest() if job.model_ref else None)
    wanted, folder = fingerprint(job), StageFolder(run_folder / name)
    if folder.record is None and folder.path.exists() and listing(folder.path.iterdir()) != "nothing":
        raise UserError(f"{folder.path} exists and is not a stage's folder; choose another --out")
    stored = [(other, record["fingerprint"]) for other in folder.with_earlier() if (record := other.record)]
    jobs = [(other, then, as_it_was_run(job, then)) for other, then in stored]
    matching = [(other, same) for other, then, same in jobs if not changes(then, fingerprint(same))]
    for other, same in matching:
        if other.model.exists() and not other.damage():
            reason = "nothing changed" if other == folder else f"{other.path.name} has these settings"
            return StagePlan(name, same, fingerprint(same), "reuse", reason + _kept(job, same), other)
    for other, same in matching:
        if not other.model.exists() and other.checkpoints.exists():
            return StagePlan(name, same, fingerprint(same), "resume", "it was not finished" + _kept(job, same), other)
    if folder.record is None:
        return StagePlan(name, job, wanted, "run", "it has not run yet", None)
    changed = changes(folder.record["fingerprint"], wanted, upstream(job.spec))
    return StagePlan(
        name, job, wanted, "run", "; ".join(changed) or f"its result is not whole ({folder.damage()})", None
    )


def _kept(job: Job, as_run: Job) -> str:
    return " (it keeps the defaults that it began with)" * (fingerprint(job) != fingerprint(as_run))
