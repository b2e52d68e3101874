"""The check and the description of a stage that trains, without its weights."""

from typing import Any

from tuneline.engine.packing.attention import Unpackable
from tuneline.engine.packing.recognition import require_recognised
from tuneline.engine.scorer import cannot_be_packed
from tuneline.engine.training.arguments import check_arguments
from tuneline.models.load import without_adapter
from tuneline.models.lora import adapter_settings, check_stackable
from tuneline.stages.estimate import estimate
from tuneline.stages.preview import preview

TrainedStage = Any  # which imports this module


def plan_training(stage: TrainedStage) -> dict[str, Any]:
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
        if any(key.startswith("lora.") for key in settings):
            trial.factory.skeleton()
    source, schedule = stage.step_source(), stage.schedule
    first = stage.transform(stage.train_examples[0], 0, 0)
    return estimate(stage.factory, source, schedule is not None) | {
        "data": stage.counts(),
        "settings": {key: value for key, value in stage.settings_in_force().items() if key not in stage.spec.sweep},
        "validation": schedule and schedule.describe(stage.spec, source.total),
        "trials": stage.spec.trials,
        "example": preview(first, stage.head, stage.tokenizer, stage.labels, stage.branch_label),
        "max_length": stage.max_length,
        "warnings": stage.warnings(),
    }


def _adapter_beneath(stage: TrainedStage) -> dict[str, Any] | None:
    """The settings of the adapter that the stage starts from, whether or not it has been trained yet."""
    pending: Any = stage.job.pending
    if pending and getattr(pending.spec, "train", None):
        return pending.spec.lora.given() if pending.factory.saves_adapter else None
    return adapter_settings(stage.factory.model_ref) if stage.factory.model_ref else None
