"""A stage's fingerprint: every setting that can change its result, with hashes in place of models and data."""

from dataclasses import replace
from typing import Any

from tuneline.recipe.released import NO_LONGER_COUNTED, with_implied_keys
from tuneline.recipe.schema import starts_from
from tuneline.recipe.sections import Affects
from tuneline.recipe.sweep import flattened
from tuneline.stages import Job

Fingerprint = dict[str, Any]  # dotted key: value


def fingerprint(job: Job) -> Fingerprint:
    settings = job.helpers.by_contents(job.spec.settings(Affects.TRAINING)) | {"seed": job.seed}
    if starts_from(job.spec):
        contents, model = job.model_digest or "(not trained yet)", settings["model"]
        settings["model"] = model | {"tokenizer": contents} if isinstance(model, dict) else contents
    if job.template:
        settings["chat_template"] = job.template.digest
    if job.sources:
        settings["data"] = [source.identity() for source in job.sources]
    return dotted(settings)


def dotted(stage: dict[str, Any]) -> dict[str, Any]:
    """A stage's settings under the keys that `--set` takes."""
    data = stage.get("data", [])
    return flattened(stage | {"data": data[0] if len(data) == 1 else dict(enumerate(data))})


def changes(stored: Fingerprint, wanted: Fingerprint, earlier_stage: str | None = None) -> list[str]:
    """What differs, in words. With nothing, the stored result is the wanted one."""
    old, new, found = _in_effect(completed(stored)), _in_effect(wanted), []
    for key in sorted(key for key in old.keys() | new.keys() if old.get(key) != new.get(key)):
        if key in ("model", "model.tokenizer") and earlier_stage:
            found.append(f"{key} changed (stage {earlier_stage})")
        elif key in ("model", "model.tokenizer") or key.endswith((".source", "_source")) or _are_digests(old, new, key):
            found.append(f"the contents of {key} changed")
        else:
            found.append(f"{key} changed from {old.get(key, 'the default')} to {new.get(key, 'the default')}")
    if ("lora.r" in old) != ("lora.r" in new):
        return ["lora was added" if "lora.r" in new else "lora was removed", *(c for c in found if c[:5] != "lora.")]
    return found


def differences(one: Fingerprint, other: Fingerprint) -> list[str]:
    """The same for two that are both stored."""
    return changes(one, completed(other))


def _are_digests(old: Fingerprint, new: Fingerprint, key: str) -> bool:
    return all("sha256:" in str(each.get(key)) for each in (old, new))


def as_it_was_run(job: Job, stored: Fingerprint) -> Job:
    """With the former default of each key that the recipe leaves unset and that `stored` is too old to have."""
    known = {key.rpartition(".")[2] for key in stored}
    if "load_best_model_at_end" not in known:  # up to 0.2.0, which wrote the rank even if it was the default
        known.discard("r")
    implied = with_implied_keys({"kind": job.spec.kind, "data": [{}], "lora": {}})

    def former(section: Any, defaults: dict[str, Any]) -> Any:
        return section.with_defaults({key: value for key, value in defaults.items() if key not in known})

    sources = [replace(source, data=former(source.data, implied["data"][0])) for source in job.sources]
    inner = {
        name: former(block, implied[name]) for name in ("train", "lora") if (block := getattr(job.spec, name, None))
    }
    inner |= {"data": [source.data for source in sources]} if sources else {}
    own = {key: value for key, value in implied.items() if key not in ("data", "train", "lora")}
    return replace(job, spec=former(job.spec, own).model_copy(update=inner), sources=sources)


def completed(stored: Fingerprint) -> Fingerprint:
    """As this release would have written it."""
    sources: list[Any] = [{} for key in stored if key.startswith("data.") and key.endswith(".source")]
    outline = {"kind": stored["kind"], "data": sources, "lora": {} if "lora.r" in stored else None}
    counted = {key: value for key, value in stored.items() if key not in NO_LONGER_COUNTED}
    return dotted(with_implied_keys(outline)) | counted


def _in_effect(settings: Fingerprint) -> Fingerprint:
    overruled = ["train.num_train_epochs"] if settings.get("train.max_steps", -1) > 0 else []
    return {key: value for key, value in settings.items() if value is not None and key not in overruled}
