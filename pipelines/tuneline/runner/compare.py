"""Runs side by side. Each is held against the first, on the same resamples of the same test rows."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tuneline.data.sources.refs import require
from tuneline.errors import UserError
from tuneline.evaluation.intervals import interval
from tuneline.evaluation.verdicts import judged, scored_rows
from tuneline.models.locate import LOCK
from tuneline.recipe import documents
from tuneline.runner.fingerprint import completed, differences
from tuneline.runner.folder import StageFolder

# With any of these changed, a kind's loss or reward is another quantity.
_OF_A_PAIR_LOSS = ("model", "beta", "loss_type", "loss_weights", "label_smoothing", "simpo_gamma", "discopop_tau")
_DEFINED_BY = {
    ("dpo", "loss"): _OF_A_PAIR_LOSS,
    ("kto", "loss"): ("model", "beta", "desirable_weight", "undesirable_weight"),
    ("reward", "loss"): ("center_rewards_coefficient",),
    ("grpo", "reward"): ("rewards", "reward_weights"),
    ("distill", "loss"): ("teacher", "beta", "temperature"),
}


def compare(*runs: str | Path) -> dict[str, Any]:
    """`runs` are run folders, whose stages are matched by name, or stage folders.

    If the first shares no stage's name with the others, each run's last scored stage stands for it.
    """
    if len(runs) < 2:
        raise UserError("name at least two runs to compare")
    paths = [Path(run).expanduser().resolve() for run in runs]
    first, *others = found = list(map(_scored_stages, paths))
    groups = {name: [each.get(name) for each in found] for name in first if any(name in other for other in others)}
    if not groups:
        groups = {" / ".join([*each][-1] for each in found): [[*each.values()][-1] for each in found]}
    common = Path(os.path.commonpath([path.parent for path in paths]))
    return {
        "runs": [path.relative_to(common).as_posix() for path in paths],
        "stages": {
            name: [folder and _beside(folder, folders[0]) for folder in folders] for name, folders in groups.items()
        },
    }


def _scored_stages(path: Path) -> dict[str, StageFolder]:
    require(path)
    names: Sequence[str] = list(documents.read(path / LOCK).get("results", ())) if (path / LOCK).is_file() else ()
    folders = [StageFolder(path / name) for name in names] or [StageFolder(path)]
    finished = [folder for folder in folders if folder.record and folder.model.exists()]
    if not (scored := {folder.path.name: folder for folder in finished if folder.metrics["after"]}):
        raise UserError(f"{path} is neither a run folder nor a stage's folder with scores")
    return scored


def _beside(folder: StageFolder, first: StageFolder | None) -> dict[str, Any]:
    assert first and first.record and folder.record
    metrics, own, other = folder.metrics, folder.resamples, first.resamples
    entry = {"metrics": metrics["after"], "intervals": metrics["intervals"], "change_intervals": {}, "verdicts": {}}
    entry["differences"] = differences(first.record["fingerprint"], folder.record["fingerprint"])
    if folder is first:
        return entry
    if not (own and other):
        return entry | {"unpaired": "a run of 0.2.0 or earlier kept no resamples"}
    if own["test_rows"] != other["test_rows"]:
        return entry | {"unpaired": "the test rows or their tokens differ"}
    settings = [completed(first.record["fingerprint"]), completed(folder.record["fingerprint"])]
    for metric, draws in own["draws"].items():
        keys = ("kind", *_DEFINED_BY[metrics["kind"], metric]) if (metrics["kind"], metric) in _DEFINED_BY else ()
        if metric in other["draws"] and all(settings[0].get(key) == settings[1].get(key) for key in keys):
            entry["change_intervals"][metric] = change = interval(draws, other["draws"][metric])
            entry["verdicts"][metric] = judged(metric, change, scored_rows(metric, metrics))
    return entry
