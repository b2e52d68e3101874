"""`recipe.lock.yaml`: all that is needed to repeat a run, and what came of it."""

from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from platform import python_version
from typing import Any

from tuneline import storage
from tuneline.recipe import documents
from tuneline.recipe.schema import Recipe, upstream
from tuneline.runner.survey import Prospect

LOCK = "recipe.lock.yaml"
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
    found = {"python": python_version()}
    for library in _LIBRARIES:
        with suppress(PackageNotFoundError):
            found[library] = version(library)
    return found


def inputs_of(found: Prospect) -> dict[str, Any]:
    """The contents of what a stage takes from outside the run."""
    start = found.job.location
    model = {"model": start.digest()} if start and not upstream(found.job.spec) else {}
    return model | {"data": [place.digest for source in found.job.sources for place in source.places]}


def build_lock(recipe: Recipe, done: Mapping[str, Prospect], metrics: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    """The lock of the finished stages. Its recipe has every default written out and every Hub revision pinned."""
    resolved, results = {}, {}
    for name, found in done.items():
        result, spec = metrics[name], found.job.spec.model_dump(mode="json", exclude_none=True)
        if found.job.location and found.job.location.revision:
            spec["revision"] = found.job.location.revision
        if result["global_batch_size"]:
            spec["global_batch_size"] = result["global_batch_size"]
        for data, source in zip(spec.get("data", []), found.job.sources, strict=True):
            data["revision"] = {place.source: place.revision for place in source.places if place.revision}
        resolved[name] = spec
        kept = {
            key: result[key] for key in ("engine", "precision", "hardware", "versions", "intervals") if key in result
        }
        results[name] = {"inputs": inputs_of(found), "metrics": result["after"]} | kept
    head = recipe.model_dump(exclude={"stages"})
    return {"format": storage.FORMAT, "recipe": head | {"stages": resolved}, "results": results}


def write_lock(lock: dict[str, Any], run_folder: Path) -> bool:
    """Returns whether that changed anything."""
    text, path = (
        f"# Repeat this run with: tuneline reproduce {LOCK} --out DIR\n{documents.dump(lock)}",
        run_folder / LOCK,
    )
    changed = not path.exists() or path.read_bytes() != text.encode()
    if changed:
        storage.write_text(path, text)
    return changed
