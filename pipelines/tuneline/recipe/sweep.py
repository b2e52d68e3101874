"""A stage's `sweep`: which keys it may have, and the settings of each trial."""

import math
from itertools import product
from typing import Any

from tuneline.errors import unknown
from tuneline.recipe.sections import Affects, Lora, Train

_MOST_TRIALS = 64
_OF_THE_STAGE: tuple[str, ...] = ("global_batch_size", "beta", "loss_type", "loss_weights", "class_weights")
_OF_THE_STAGE += ("label_smoothing", "simpo_gamma", "discopop_tau", "desirable_weight", "undesirable_weight")
_OF_THE_STAGE += ("center_rewards_coefficient", "num_generations", "scale_rewards")
_FOR_CHOOSING = ("eval_steps", "metric_for_best_model")


def flattened(settings: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    """{a: {b: 1}} -> {a.b: 1}."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def combinations(sweep: dict[str, list[Any]], stage: Any) -> list[dict[str, Any]]:
    """Trials share their tokens, their first scores and their measure, so no key may change one of those."""
    keys = [key for key in _OF_THE_STAGE if key in type(stage).model_fields]
    keys += [f"train.{key}" for key in Train().settings(Affects.TRAINING) if key not in _FOR_CHOOSING]
    keys += [f"lora.{key}" for key in Lora.model_fields]
    for key in sweep:
        if key not in keys:
            raise ValueError(f"sweep: {unknown('key that can be swept', key, keys)}")
        if key.startswith("lora.") and not stage.lora:
            raise ValueError(f"sweep: `{key}` needs a `lora` block")
    if (count := math.prod(map(len, sweep.values()))) > _MOST_TRIALS:
        raise ValueError(f"sweep: these values make {count:,} trials, and the most is {_MOST_TRIALS}")
    return [dict(zip(sweep, values, strict=True)) for values in product(*sweep.values())]


def with_settings(stage: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """A swept value takes the place of the stage's own, and of any that would overrule it."""
    overruling = {"train.max_steps": -1} if "train.num_train_epochs" in settings else {}
    changed: dict[str, Any] = stage | {"sweep": {}}
    for key, value in (overruling | settings).items():
        section, _, name = key.rpartition(".")
        changed |= {section: changed.get(section, {}) | {name: value}} if section else {name: value}
    return changed


def in_words(settings: dict[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in settings.items())
