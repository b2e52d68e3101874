"""Each stage's fingerprint, and whether it is to be reused, resumed or run. Imports no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tuneline import processes
from tuneline.data.places import SourcePlaces, listing
from tuneline.errors import UserError, blame
from tuneline.models.locate import Location, pin_model
from tuneline.recipe.schema import Recipe, Stage, Trained, starts_from, upstream
from tuneline.runner.folder import StageFolder
from tuneline.stages import Job

# The settings that cannot change the model or its scores. Every other one is part of the fingerprint.
_UNCOUNTED = {"revision": True, "data": True, "train": {"logging_steps", "save_steps", "save_total_limit", "seed"}}


@dataclass(frozen=True)
class Prospect:
    name: str
    job: Job
    fingerprint: dict[str, Any]
    action: Literal["reuse", "resume", "run"]
    reason: str
    found: StageFolder | None  # the folder with this fingerprint, which may have been set aside


def survey(
    recipe: Recipe, run_folder: Path, trust_remote_code: bool = False, smoke: bool = False
) -> dict[str, Prospect]:
    prospects: dict[str, Prospect] = {}
    for name, spec in recipe.stages.items():
        with blame(name):
            sources = [SourcePlaces.of(data) for data in getattr(spec, "data", [])]
            location, earlier = None, prospects.get(upstream(spec) or "")
            if earlier and earlier.found and earlier.action == "reuse":
                location = Location(str(earlier.found.model), None, trust_remote_code)
            elif not earlier and (start := starts_from(spec)):
                location = pin_model(start, getattr(spec, "revision", None), trust_remote_code)
            own_seed = spec.train.seed if isinstance(spec, Trained) else None
            seed = recipe.seed if own_seed is None else own_seed
            job = Job(spec, seed, sources, location, None, _batch_size(spec), trust_remote_code, smoke)
            prospects[name] = prospect(name, job, run_folder)
    return prospects


def _batch_size(spec: Stage) -> int:
    if not isinstance(spec, Trained):
        return 0
    per_process = spec.train.per_device_train_batch_size * spec.train.gradient_accumulation_steps
    return spec.global_batch_size or per_process * processes.count()


def fingerprint(job: Job) -> dict[str, Any]:
    """All that a result depends on, as `key: value`, with contents in place of the names of models and data."""
    settings = job.spec.model_dump(mode="json", exclude_defaults=True, exclude=_UNCOUNTED) | {"seed": job.seed}
    if starts_from(job.spec):
        contents = job.location.digest() if job.location else "(not trained yet)"
        settings["model"] = (
            settings["model"] | {"tokenizer": contents} if isinstance(settings["model"], dict) else contents
        )
    for number, source in enumerate(job.sources):
        settings["data" if len(job.sources) == 1 else f"data.{number}"] = source.identity()
    if getattr(job.spec, "lora", None):
        settings["lora"] = {"r": job.spec.lora.r} | settings["lora"]  # so that `lora: {}` leaves a trace
    return _flat(settings)


def _flat(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def prospect(name: str, job: Job, run_folder: Path) -> Prospect:
    wanted, folder = fingerprint(job), StageFolder(run_folder / name)
    if folder.record is None and folder.path.exists() and listing(folder.path.iterdir()) != "nothing":
        raise UserError(f"{folder.path} exists and is not a stage's folder; choose another --out")
    matching = [other for other in folder.with_earlier() if other.record and other.record["fingerprint"] == wanted]
    for other in matching:
        if other.finished:
            reason = "nothing changed" if other == folder else f"{other.path.name} has these settings"
            return Prospect(name, job, wanted, "reuse", reason, other)
    for other in matching:
        if not other.model.exists() and other.checkpoints.exists():
            return Prospect(name, job, wanted, "resume", "it was not finished", other)
    if folder.record is None:
        return Prospect(name, job, wanted, "run", "it has not run yet", None)
    changed = changes(folder.record["fingerprint"], wanted, upstream(job.spec))
    return Prospect(name, job, wanted, "run", "; ".join(changed) or "its result is incomplete", None)


def changes(old: dict[str, Any], new: dict[str, Any], earlier_stage: str | None = None) -> list[str]:
    found = []
    for key in sorted(key for key in old.keys() | new.keys() if old.get(key) != new.get(key)):
        if key in ("model", "model.tokenizer") and earlier_stage:
            found.append(f"{key} changed (stage {earlier_stage})")
        elif key in ("model", "model.tokenizer") or key.endswith((".source", ".eval_source")):
            found.append(f"the contents of {key} changed")
        else:
            found.append(f"{key} changed from {old.get(key, 'the default')} to {new.get(key, 'the default')}")
    return found
