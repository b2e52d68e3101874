"""A stage's trials, one after another. Each is held against the best so far, on the validation rows alone."""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from tuneline.console import say
from tuneline.devices import processes
from tuneline.devices.device import current_device
from tuneline.engine.training.checkpoints import Checkpoints
from tuneline.engine.training.validation import Point
from tuneline.errors import Diverged, UserError
from tuneline.evaluation.verdicts import is_lower_better, number
from tuneline.recipe.sweep import in_words
from tuneline.stages.base import Paths


def sweep(stage: Any, paths: Paths, work: Checkpoints, train: Callable[..., dict[str, Any]]) -> dict[str, Any]:
    """What `train` gave for the winner, whose model is then in `paths.model`."""
    candidates = stage.spec.trials[: 1 if stage.job.smoke else None]
    trials: list[dict[str, Any]] = []
    best: dict[str, Any] = {}
    for count, settings in enumerate(candidates, 1):
        say(f"  trial {count} of {len(candidates)}: {in_words(settings)}")
        own, rival = _paths_of(paths, count), [Point(*point) for point in best.get("points", ())]
        attempt = partial(_try, partial(train, stage.with_settings(settings), own, work, rival), own)
        outcome = work.remember(f"trial-{count}", attempt) | {"trial": count}
        trials.append(_summary(settings, outcome["report"]))
        if "score" in trials[-1] and (not best or _beats(trials[-1], trials[best["trial"] - 1])):
            best = outcome
        processes.once(partial(_keep_only, paths.checkpoints, count, best.get("trial")))
    if not best:
        raise UserError("every trial of the sweep diverged. Sweep lower learning rates, or try `precision: fp32`.")
    winner = trials[best["trial"] - 1]
    winner["winner"] = True
    say(f"  the winner is {in_words(winner['settings'])}, with validation {winner['metric']} {number(winner['score'])}")
    processes.once(partial(_publish, _paths_of(paths, best["trial"]), paths))
    return best | {"report": best["report"] | {"trials": trials, "chosen": winner["settings"]}}


def _paths_of(paths: Paths, trial: int) -> Paths:
    folder, events = paths.checkpoints / f"trial-{trial}", paths.events.with_suffix(f".{trial}.jsonl")
    return Paths(folder / "model", folder, events, lambda event: paths.listener(event | {"trial": trial}))


def _try(train: Callable[[], dict[str, Any]], own: Paths) -> dict[str, Any]:
    current_device().release_memory()  # of the trial before
    processes.once(lambda: own.checkpoints.mkdir(exist_ok=True))
    try:
        return train()
    except Diverged:
        say("  it diverged")
        return {"report": {"stopped_early": "it diverged"}}


def _summary(settings: dict[str, Any], report: dict[str, Any]) -> dict[str, Any]:
    summary = {"settings": settings, "winner": False}
    summary |= {key: report[key] for key in ("steps", "best_step", "stopped_early", "validation") if key in report}
    if metric := report.get("metric_for_best_model"):
        (kept,) = (entry for entry in report["validation"] if entry["step"] == report["best_step"])
        summary |= {"metric": metric, "score": kept[metric]}
    return summary


def _beats(trial: dict[str, Any], other: dict[str, Any]) -> bool:
    return trial["score"] < other["score"] if is_lower_better(trial["metric"]) else trial["score"] > other["score"]


def _keep_only(folder: Path, finished: int, best: int | None) -> None:
    """Of the finished trials' files, the best one's model."""
    for trial in range(1, finished + 1):
        for path in folder.glob(f"trial-{trial}/checkpoint-*" if trial == best else f"trial-{trial}"):
            shutil.rmtree(path)


def _publish(winner: Paths, paths: Paths) -> None:
    """Copied, so that a run which is killed meanwhile can do it again."""
    shutil.rmtree(paths.model, ignore_errors=True)
    shutil.copytree(winner.model, paths.model)
    shutil.copyfile(winner.events, paths.events)
