"""The check and the description of a stage that trains, without its weights."""

from functools import partial
from typing import Any

from tuneline.devices import launch
from tuneline.engine.packing.attention import Unpackable
from tuneline.engine.packing.recognition import require_recognised
from tuneline.engine.scorer import cannot_be_packed
from tuneline.engine.training.arguments import check_arguments
from tuneline.errors import UserError
from tuneline.models.load import skeleton, without_adapter
from tuneline.models.lora import adapter_settings, check_stackable
from tuneline.stages.estimate import estimate

TrainedStage = Any  # which imports this module


def plan_training(stage: TrainedStage) -> dict[str, Any]:
    if stage.spec.kind in ("kto", "grpo", "distill") and launch.is_sharded() and not launch.uses_fsdp2():
        raise UserError(f"of the sharded launches, only `fsdp2` can run {stage.spec.kind}")
    if stage.spec.engine == "packed":
        try:
            require_recognised(without_adapter(stage.factory.skeleton()), stage.head)
        except Unpackable as reason:
            raise cannot_be_packed(reason) from None
    for settings in stage.spec.trials or [{}]:
        trial = stage.with_settings(settings)
        if (earlier := _adapter_beneath(stage)) is not None and stage.factory.saves_adapter:
            check_stackable(earlier, trial.spec.lora.given())
        check_arguments(trial.spec.train, stage.precision)
        trial.objective()
        trial.step_source()
        if any(key.startswith("lora.") for key in settings):
            trial.factory.skeleton()
    source, schedule = stage.step_source(), stage.schedule
    besides = sum(map(partial(_helper_bytes, stage), set(stage.spec.helpers)))
    return estimate(stage.factory, source, schedule is not None, stage.keeps_starting_weights, besides) | {
        "global_batch_size": stage.job.global_batch_size,
        "data": stage.counts(),
        "settings": {key: value for key, value in stage.settings_in_force().items() if key not in stage.spec.sweep},
        "validation": schedule and schedule.describe(stage.spec, source.total),
        "trials": stage.spec.trials,
        "example": stage.preview(),
        "max_length": stage.max_length,
        "warnings": stage.warnings(),
    }


def _helper_bytes(stage: TrainedStage, name: str) -> int:
    _, config, head, _ = stage.helper(name)
    number = 4 if stage.precision == "fp32" else 2
    return number * skeleton(config, head, (), stage.job.trust_remote_code).num_parameters()


def _adapter_beneath(stage: TrainedStage) -> dict[str, Any] | None:
    """The settings of the adapter that the stage starts from, whether or not it has been trained yet."""
    pending: Any = stage.job.pending
    if pending and getattr(pending.spec, "train", None):
        return pending.spec.lora.given() if pending.factory.saves_adapter else None
    return adapter_settings(stage.factory.model_ref) if stage.factory.model_ref else None
