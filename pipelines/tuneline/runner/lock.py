"""`recipe.lock.yaml`: all that is needed to repeat a run, and what came of it."""

from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from platform import python_version
from typing import Any

from tuneline import storage
from tuneline.models.locate import LOCK
from tuneline.recipe import documents
from tuneline.recipe.load import map_places, places_in
from tuneline.recipe.schema import Recipe, upstream
from tuneline.recipe.trained import STAGE_PREFIX
from tuneline.runner.resolve import StagePlan

_RECORDED: tuple[str, ...] = (
    "engine",
    "precision",
    "hardware",
    "versions",
    "before",
    "intervals",
    "chosen",
    "findings",
)
_LIBRARIES = (
    "tuneline",
    "torch",
    "transformers",
    "tokenizers",
    "datasets",
    "trl",
    "peft",
    "accelerate",
    "bitsandbytes",
    "numpy",
    "scikit-learn",
    "sacrebleu",
    "pyvi",
)


def versions() -> dict[str, str]:
    installed = {"python": python_version()}
    for library in _LIBRARIES:
        with suppress(PackageNotFoundError):
            installed[library] = version(library)
    return installed


def inputs_of(plan: StagePlan) -> dict[str, Any]:
    """The contents of what a stage takes from outside the run."""
    model = {"model": plan.job.model_digest} if plan.job.model_ref and not upstream(plan.job.spec) else {}
    template = {"chat_template": plan.job.template.digest} if plan.job.template else {}
    helpers = {"helpers": digests} if (digests := plan.job.helpers.from_outside()) else {}
    return model | template | helpers | {"data": [ref.digest for source in plan.job.sources for ref in source.refs]}


def build_lock(recipe: Recipe, done: Mapping[str, StagePlan], metrics: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    """The lock of the finished stages. Its recipe has every default written out and every Hub revision pinned."""
    resolved, results = {}, {}
    for name, plan in done.items():
        result, spec = metrics[name], plan.job.helpers.pinned(plan.job.spec.model_dump(mode="json"))
        if plan.job.model_ref and plan.job.model_ref.revision:
            spec["revision"] = plan.job.model_ref.revision
        if plan.job.template:
            spec["chat_template"] = plan.job.template.name
        if "chat_template_date" in result:
            spec["chat_template_date"] = result["chat_template_date"]
        if result["global_batch_size"]:
            spec["global_batch_size"] = result["global_batch_size"]
        for data, source in zip(spec.get("data", []), plan.job.sources, strict=True):
            data["revision"] = {ref.source: ref.revision for ref in source.refs if ref.revision}
        resolved[name] = spec
        kept = {key: result[key] for key in _RECORDED if key in result}
        if "baseline" in result:
            kept["baseline"] = {key: result["baseline"][key] for key in ("name", "metrics")}
        results[name] = {"inputs": inputs_of(plan), "metrics": result["after"]} | kept
    head = recipe.model_dump(exclude={"stages"})
    return {"format": storage.FORMAT, "recipe": head | {"stages": resolved}, "results": results}


def lineage(lock: dict[str, Any], name: str) -> dict[str, Any]:
    """The part of a lock that leads to one stage, fit to publish: local files are named without their folders."""
    needed, stages = {STAGE_PREFIX + name}, lock["recipe"]["stages"]
    for other in reversed(stages):
        if STAGE_PREFIX + other in needed:
            needed.update(places_in(stages[other]))
    chain = [other for other in stages if STAGE_PREFIX + other in needed]
    public = {
        name: map_places(stages[name], lambda place: f"./{Path(place).name}" if Path(place).is_absolute() else place)
        for name in chain
    }
    return lock | {
        "recipe": lock["recipe"] | {"stages": public},
        "results": {name: lock["results"][name] for name in chain},
    }


def write_lock(lock: dict[str, Any], run_folder: Path) -> bool:
    """Returns whether that changed anything."""
    path = run_folder / LOCK
    text = f"# Repeat this run with: tuneline reproduce {LOCK} --out DIR\n{documents.dump(lock)}"
    changed = not path.exists() or path.read_bytes() != text.encode()
    if changed:
        storage.write_text(path, text)
    return changed
