"""The course of every stage that trains: score, train, save, reload, check, score again."""

from copy import copy
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

from tuneline.console import warn
from tuneline.data.example import Example
from tuneline.devices import processes
from tuneline.devices.device import current_device
from tuneline.engine.layout import Layout
from tuneline.engine.reload_check import fingerprint_logits, probe_example, require_same_logits
from tuneline.engine.scorer import Scorer
from tuneline.engine.training.checkpoints import Checkpoints
from tuneline.engine.training.validation import Point, Validation
from tuneline.errors import UserError, first_line
from tuneline.evaluation.findings import findings
from tuneline.evaluation.intervals import Scores, before_and_after
from tuneline.models.locate import add_metadata, find_damage
from tuneline.models.rehearsal import rehearse_saving
from tuneline.stages.base import Paths
from tuneline.stages.earlier import earlier_scores
from tuneline.stages.sweep import sweep

TrainedStage = Any  # which imports this module

_PROBE_TOKENS = 256


def run_course(stage: TrainedStage, paths: Paths) -> dict[str, Any]:
    counts = stage.counts()  # every process takes part in finding the data, so it cannot be left to the first use
    work = Checkpoints(paths.checkpoints, stage.spec.train.save_total_limit)
    training = partial(sweep, stage, paths, work, train) if stage.spec.sweep else partial(train, stage, paths, work)
    trained = work.remember("trained", training, lambda: not find_damage(paths.model))
    stage = stage.with_settings(trained["report"].get("chosen", {}))
    current_device().release_memory()
    # From here on only the saved files count, so the scores are those of what the user gets.
    model = stage.saved_model(paths.model)
    probe = _probe(stage, trained.get("probe_tokens"))
    require_same_logits(model, Layout.of(model, stage.head), probe, trained["logits"], paths.model, stage.precision)
    engine = "auto" if trained["report"]["engine"] == "packed" else "stock"
    scorer, before = Scorer.checked(model, stage.head, stage.precision, engine), Scores(**trained["before"])
    if calibration := {} if stage.job.smoke else stage.calibrate(scorer):
        processes.once(lambda: add_metadata(paths.model, calibration=calibration))
    after = _score_trained(stage, scorer, before)
    report = trained["report"] | ({"calibration": calibration} if calibration else {}) | before_and_after(before, after)
    report |= {
        "data": counts,
        "warnings": stage.warnings(),
        "details": {"before": before.details, "after": after.details},
        "random_start": stage.starts_at_random,
        "resamples": {"test_rows": stage.test_digest(), "draws": after.draws},
    }
    if earlier := trained.get("earlier"):
        now = earlier_scores(stage, scorer)
        report["earlier"] = {name: before_and_after(Scores(**then), now[name]) for name, then in earlier.items()}
    report |= processes.once(partial(_baselines, stage, after))
    return report | {"findings": findings(report, stage.spec)}


def _score_trained(stage: TrainedStage, scorer: Scorer, before: Scores) -> Scores:
    """Mending one of the user's `metrics` would change the fingerprint, so its failure would cost the training."""
    try:
        return stage.score(scorer, before)
    except UserError as error:
        if not getattr(stage.spec, "metrics", None):
            raise
        warn(f"`metrics` are left out, and `evaluate` can give them later: {error}")
    without = copy(stage)
    without.spec = stage.spec.model_copy(update={"metrics": []})
    return without.score(scorer, before)


def _baselines(stage: TrainedStage, after: Scores) -> dict[str, Any]:
    found = {}
    for key, baseline in (("majority", stage.majority), ("baseline", stage.baseline)):
        try:
            rival = baseline()
        except (MemoryError, ValueError) as error:  # no baseline is worth a trained model
            warn(f"a baseline is left out: {first_line(error)}")
            continue
        if rival:
            name, scores = rival
            found[key] = {"name": name, "metrics": scores.values, "intervals": scores.intervals()}
            found[key]["lead_intervals"] = after.intervals(since=scores)
    return found


def train(stage: TrainedStage, paths: Paths, work: Checkpoints, rival: list[Point] | None = None) -> dict[str, Any]:
    """Up to the saved model. `work` keeps what the trials of a sweep share, and `rival` is the best of them so far."""
    model = stage.starting_model()
    save = partial(stage.write_model, model, paths.model)
    work.remember("rehearsed", lambda: processes.once(lambda: rehearse_saving(model, stage.factory, save)))
    scorer = stage.scorer(model)
    before = work.remember("before", lambda: asdict(stage.score_start(scorer)))
    own = Checkpoints(paths.checkpoints, work.keep)
    earlier = {}
    if not own.saved() or (work.folder / "earlier.json").exists():  # 0.2.0 began its stages without
        earlier = work.remember("earlier", lambda: {k: asdict(v) for k, v in earlier_scores(stage, scorer).items()})
    validation = _validation(stage, scorer, work, rival)
    result = stage.training(
        scorer, own, paths.events, validation=validation, listener=paths.listener, shared=work
    ).run()
    processes.once(lambda: save(stage.weights_to_save(model, result.weights)))
    return {
        "before": before,
        "earlier": earlier,
        "report": result.report | {"precision": stage.precision},
        "points": result.points,
        "logits": fingerprint_logits(result.model, scorer.layout, _probe(stage, _PROBE_TOKENS), stage.precision),
        "probe_tokens": _PROBE_TOKENS,
    }


def _validation(stage: TrainedStage, scorer: Scorer, work: Checkpoints, rival: list[Point] | None) -> Validation | None:
    """For the model in `scorer`, which has not been trained yet."""
    if (schedule := stage.schedule) is None:
        return None
    start, train = None, stage.spec.train
    if stage.relative_metrics:
        start = Scores(**work.remember("start", lambda: asdict(stage.completion_scores(scorer, schedule.examples))))
    steps = schedule.steps(stage.spec, stage.step_source().total)
    score = partial(stage.measure, scorer, schedule.examples, start)
    return Validation(steps, score, schedule.metric, train.load_best_model_at_end, train.early_stopping_patience, rival)


def _probe(stage: TrainedStage, most_tokens: int | None) -> list[Example]:
    """Two examples. Long ones are cut, since all their logits are held at once."""
    order = np.argsort(stage.train_examples.num_tokens, kind="stable")
    chosen = order[[len(order) // 4, len(order) // 2]].tolist()
    examples = [stage.transform(stage.train_examples[at], 0, at) for at in chosen]
    if most_tokens and any(example.num_tokens > most_tokens for example in examples):
        length = min(most_tokens, stage.max_length)
        return [probe_example(example.input_ids[:length], stage.head) for example in examples]
    return examples
