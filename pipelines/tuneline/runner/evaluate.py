"""A stage's metrics for any model, through the stage's own code."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tuneline import stages
from tuneline.data.places import SourcePlaces
from tuneline.errors import UserError
from tuneline.models.locate import Location, locate_model
from tuneline.recipe.load import anchor, build_recipe
from tuneline.recipe.schema import Trained


def evaluate(
    model: str | Path,
    kind: str,
    data: str | Path,
    overrides: Sequence[str] = (),
    reference: str | Path | None = None,
    trust_remote_code: bool = False,
) -> dict[str, float]:
    """Score `model` on a source's test split, else its validation split, else all of it.

    `overrides` are a stage's settings as `KEY=VALUE`, such as `data.eval_limit=500`. For `dpo`, `reference` is the
    model to compare with: by default the one that `model` was trained from.
    """
    if kind in ("tokenizer", "merge"):
        raise UserError(f"a {kind} stage has no metrics")
    location = locate_model(model, trust_remote_code=trust_remote_code)
    remembered = location.notes.get("scoring", {})
    stage = {"kind": kind, "model": location.name, "data": anchor(data, Path.cwd())} | remembered.get(kind, {})
    document = {"name": "evaluate", "stages": {"evaluate": stage}}
    spec = build_recipe(document, Path.cwd(), [f"evaluate.{override}" for override in overrides]).stages["evaluate"]
    assert isinstance(spec, Trained)

    from tuneline.models.load import load_for_inference

    trained_on = location.notes.get("columns", {}) if kind in remembered else {}
    sources = [replace(SourcePlaces.of(entry), trained_on=trained_on) for entry in spec.data]
    seed = 42 if spec.train.seed is None else spec.train.seed
    scored: Any = stages.create(
        stages.Job(spec, seed, sources, location, trust_remote_code=trust_remote_code, scoring_only=True)
    )

    def scorer(of: Location) -> Any:
        return scored.scorer(load_for_inference(of, scored.head, scored.precision, spec.quantization))

    if not hasattr(scored, "reference_scores"):
        return scored.score(scorer(location), None).values
    start = None
    if reference is not None:
        start = locate_model(reference, trust_remote_code=trust_remote_code)
    elif kind in remembered and location.notes["start"]:  # `push` leaves out a start that is only on this machine
        start = location.find(**location.notes["start"])
    before = start and scored.reference_scores(scorer(start))
    values = scored.score(scorer(location), before).values
    # Against itself a model would score ln 2 and a tie, whatever it has learned.
    return {name: value for name, value in values.items() if start or name not in ("loss", "preference_accuracy")}
