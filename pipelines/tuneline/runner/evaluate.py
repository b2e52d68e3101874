"""A stage's metrics for any model, through the stage's own code."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tuneline import stages
from tuneline.console import warn
from tuneline.data.sources.refs import DataRefs
from tuneline.data.sources.splits import TRAINED_ROWS
from tuneline.errors import UserError
from tuneline.evaluation.intervals import Scores
from tuneline.inference.loaded import unload
from tuneline.models.helpers import Helpers
from tuneline.models.locate import ModelRef, locate_model
from tuneline.models.templates import TemplateRef
from tuneline.recipe.load import build_recipe, map_places
from tuneline.recipe.released import with_implied_keys
from tuneline.recipe.tables import with_stored_tables
from tuneline.recipe.trained import STAGE_PREFIX, Trained
lazy from tuneline.models.load import load_for_inference


class Evaluation(dict[str, float]):
    """Metric: value. Each has its 95% `intervals` and its number of `rows`; `data` says what became of the rows."""

    def __init__(self, scores: Scores, data: dict[str, Any]) -> None:
        for name in [name for name, rows in scores.rows.items() if not rows]:
            warn(f"{name} is left out, as it applies to none of these rows")
            scores = scores.without(name)
        super().__init__(scores.values)
        self.intervals, self.rows, self.data = scores.intervals(), scores.rows, data


def evaluate(
    model: str | Path,
    kind: str,
    data: Any,
    overrides: Sequence[str] = (),
    reference: str | Path | None = None,
    trust_remote_code: bool = False,
    include_trained: bool = False,
    metrics: Sequence[Any] = (),
) -> Evaluation:
    """Score `model` on a source's test split, else its validation split, else all of it.

    `overrides` are a stage's settings as `KEY=VALUE`, such as `data.eval_limit=500`. For `dpo` and `kto`, `reference`
    is the model to compare with: by default the one that `model` was trained from. Rows that it was trained on are left
    out, unless `include_trained`. `data` can be a table, and `metrics` can be functions.
    """
    if kind in ("tokenizer", "merge"):
        raise UserError(f"a {kind} stage has no metrics")
    model_ref = locate_model(model, trust_remote_code=trust_remote_code)
    remembered = model_ref.metadata.get("scoring", {})
    settings = {"kind": kind, "model": model_ref.name, "data": with_stored_tables(data)}
    if kind in remembered:  # which for a model of 0.2.0 lacks the later keys
        settings |= {key: value for key, value in with_implied_keys(settings).items() if key == "chat_template"}
        settings |= remembered[kind]
    if model_ref.folder:  # a teacher or a reward that was a stage lies beside it
        run = model_ref.folder.parent.parent
        settings = map_places(settings, lambda place: re.sub(f"^{STAGE_PREFIX}", lambda _: f"{run}{os.sep}", place))
    document = {"name": "evaluate", "stages": {"evaluate": settings | ({"metrics": list(metrics)} if metrics else {})}}
    spec = build_recipe(document, Path.cwd(), [f"evaluate.{override}" for override in overrides]).stages["evaluate"]
    assert isinstance(spec, Trained)

    trained_on = model_ref.metadata.get("columns", {}) if kind in remembered else {}
    sources = [replace(DataRefs.of(entry, spec.reads_documents), trained_on=trained_on) for entry in spec.data]
    seed = 42 if spec.train.seed is None else spec.train.seed
    job = stages.Job(spec, seed, sources, model_ref, trust_remote_code=trust_remote_code, scoring_only=True)
    job = replace(job, helpers=Helpers.of(spec, {}, trust_remote_code))
    trained_rows = None if include_trained else model_ref.local_file(TRAINED_ROWS)
    stage: Any = stages.create(replace(job, template=TemplateRef.of(spec), trained_rows=trained_rows))

    unload()

    def scorer(of: ModelRef) -> Any:
        loaded = load_for_inference(of, stage.head, stage.precision, spec.quantization)
        stage.adapt(loaded)
        return stage.scorer(loaded)

    if not stage.relative_metrics:
        return Evaluation(stage.score(scorer(model_ref), None), stage.test_examples.counts)
    start = None
    if reference is not None:
        start = locate_model(reference, trust_remote_code=trust_remote_code)
    elif kind in remembered and model_ref.metadata["start"]:  # `push` leaves out a start that is only on this machine
        start = model_ref.find(**model_ref.metadata["start"])
    before = start and stage.completion_scores(scorer(start), stage.test_examples)
    scores = stage.score(scorer(model_ref), before)
    # Against itself a model would score ln 2 and a tie, whatever it has learned.
    return Evaluation(scores if start else scores.without(*stage.relative_metrics), stage.test_examples.counts)
