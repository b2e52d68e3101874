"""Running a recipe: each stage is reused, resumed or run, in order."""

import shutil
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from html import escape
from pathlib import Path
from typing import Any

from tuneline import stages, storage
from tuneline.console import say, warn
from tuneline.devices import processes
from tuneline.errors import UserError, blame, releasing_frames, unknown
from tuneline.evaluation.verdicts import results_table
from tuneline.inference.loaded import unload
from tuneline.models.helpers import Helpers
from tuneline.models.locate import ModelRef
from tuneline.recipe.load import load_recipe
from tuneline.recipe.schema import Recipe, stages_needed, upstream
from tuneline.runner import lock
from tuneline.runner.folder import StageFolder, sole_use
from tuneline.runner.plan import check, run_folder
from tuneline.runner.resolve import StagePlan, plan_stage, resolve_stages
from tuneline.runner.summary import keep_earlier_summary, require_no_foreign_files, write_progress, write_summary
from tuneline.runner.watching import Callback, Callbacks, LiveReport, Trackers, check_trackers
lazy from tuneline.devices.device import current_device
lazy from tuneline.publish.card import write_card

_NO_ROWS = {"rows": 0, "kept": 0, "dropped": {}, "truncated": 0, "truncated_tokens": 0, "unused": []}


@dataclass(frozen=True, repr=False)
class Run:
    """`metrics` holds each stage's metrics.json. After a smoke run the folder no longer exists."""

    folder: Path
    metrics: dict[str, dict[str, Any]]

    def model(self, stage: str) -> Path:
        if stage not in self.metrics:
            raise UserError(unknown("stage", stage, self.metrics))
        return StageFolder(self.folder / stage).model

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r}, stages: {', '.join(self.metrics)})"

    def _repr_html_(self) -> str:
        """For a notebook: the table that the command prints."""
        header, *rows = results_table(self.metrics) or [[]]
        lines = [("th", header), *(("td", row) for row in rows)]
        table = "".join(f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in row)}</tr>" for tag, row in lines)
        notes = [f"{name}: {line}" for name, stage in self.metrics.items() for line in stage.get("findings", ())]
        notes.append(f"Report: {self.folder / 'report.html'}")
        return f"<table>{table}</table>" + "".join(f"<p>{escape(note)}</p>" for note in notes)


def run(
    recipe: str | Path | dict[str, Any],
    out: str | Path | None = None,
    overrides: Sequence[str] = (),
    smoke: bool = False,
    trust_remote_code: bool = False,
    report_to: str | Sequence[str] = (),
    callbacks: Sequence[Callback] = (),
) -> Run:
    """Run a recipe, given as a file, a bundled name or a dict, into `out` (default: runs/NAME).

    `overrides` are `STAGE.KEY=VALUE` strings. `smoke` tries a few steps of each stage and keeps nothing.
    `report_to` names trackers, such as `tensorboard`. Each of `callbacks` gets every event, with its `stage`.
    """
    check_trackers(trackers := [report_to] if isinstance(report_to, str) else report_to)
    loaded = load_recipe(recipe, overrides)
    if not smoke:
        return run_recipe(loaded, run_folder(loaded, out), trust_remote_code, trackers=trackers, callbacks=callbacks)
    scratch = processes.once(lambda: Path(tempfile.mkdtemp(prefix="smoke-", dir=storage.cache_folder())))
    try:
        return run_recipe(loaded, scratch, trust_remote_code, smoke=True, callbacks=callbacks)
    finally:
        if processes.rank() == 0:
            shutil.rmtree(scratch, ignore_errors=True)


def run_recipe(
    recipe: Recipe,
    folder: Path,
    trust_remote_code: bool,
    smoke: bool = False,
    trackers: Sequence[str] = (),
    callbacks: Sequence[Callback] = (),
) -> Run:
    with sole_use(folder):
        processes.once(lambda: require_no_foreign_files(folder))
        plans = processes.once(lambda: resolve_stages(recipe, folder, trust_remote_code, smoke))
        for name, estimate in check(plans).items():
            for warning in estimate.get("warnings", []):
                warn(f"{name}: {warning}")
        processes.once(lambda: keep_earlier_summary(recipe, plans, folder))
        done: dict[str, StagePlan] = {}
        for name, plan in plans.items():
            with blame(name):
                if stages_needed(plan.job.spec):
                    plan = processes.once(partial(_with_earlier_results, plan, folder))
                done[name] = plan
                releasing_frames(partial(_carry_out, plan, recipe, done, folder, trackers, callbacks))
                _answer_new_prompts(plan, StageFolder(folder / name))
            if plan.action != "reuse" or len(done) == len(plans):
                processes.once(partial(write_summary, recipe, done, folder))
        return Run(folder, processes.once(lambda: {name: StageFolder(folder / name).metrics for name in done}))


def _with_earlier_results(plan: StagePlan, folder: Path) -> StagePlan:
    """Now that the stages which it needs have run."""
    job, trust = plan.job, plan.job.trust_remote_code
    models = {name: StageFolder(folder / name).model for name in stages_needed(job.spec)}
    if earlier := upstream(job.spec):
        job = replace(job, model_ref=ModelRef(str(models[earlier]), None, trust))
    return plan_stage(plan.name, replace(job, helpers=Helpers.of(job.spec, models, trust)), folder)


def _carry_out(
    plan: StagePlan,
    recipe: Recipe,
    done: dict[str, StagePlan],
    run_folder: Path,
    trackers: Sequence[str],
    callbacks: Sequence[Callback],
) -> None:
    folder = StageFolder(run_folder / plan.name)
    verb = {"reuse": "reused", "resume": "resuming", "run": "running"}[plan.action]
    say(f"{plan.name}: {verb}, as {plan.reason}", "bold")
    record = processes.once(lambda: _make_way(plan, folder))
    if plan.action == "reuse":
        return
    started = time.monotonic()
    unload()
    current_device().release_memory()  # of a run that was interrupted in this process
    current_device().reset_peak_memory()
    # A stage keeps the batch that it began with, on however many devices it goes on.
    job = replace(plan.job, global_batch_size=record["global_batch_size"], earlier=_earlier_jobs(plan.job, done))
    finished = {name: other for name, other in done.items() if other is not plan}
    report = LiveReport(plan.name, partial(write_progress, recipe, finished, run_folder))
    with closing(Trackers(trackers if processes.rank() == 0 else (), recipe.name, folder.path, job.spec)) as tracking:
        called = Callbacks(plan.name, callbacks if processes.rank() == 0 else ())

        def hear(event: dict[str, Any]) -> None:
            report.hear(event)
            tracking.hear(event)
            called.hear(event)

        results = stages.create(job).run(replace(folder.while_running, listener=hear))
        if results.get("after"):
            for listener in (tracking, called):
                listener.hear({"event": "test", "step": results.get("steps", 0)} | results["after"])
    current_device().release_memory()
    metrics = {
        "format": storage.FORMAT,
        "kind": plan.job.spec.kind,
        "engine": None,
        "resumed_from_step": 0,
        "before": {},
        "after": {},
        "intervals": {},
        "history": [],
        "validation": [],
        "speed": {"train_seconds": 0.0, "tokens_per_second": 0.0},
        **results,
        "data": dict.fromkeys(("train", "validation", "eval"), _NO_ROWS) | results.get("data", {}),
        "stage_seconds": time.monotonic() - started,
        "global_batch_size": record["global_batch_size"],
        "hardware": current_device().describe(),
        "versions": lock.versions(),
    }
    processes.once(lambda: _finish(recipe, done, folder, metrics))


def _earlier_jobs(job: stages.Job, done: dict[str, StagePlan]) -> dict[str, stages.Job]:
    name = upstream(job.spec)
    if name is None or not isinstance(job.spec.model, str):  # fresh weights take only a tokenizer from it
        return {}
    return {name: done[name].job} | _earlier_jobs(done[name].job, done)


def _answer_new_prompts(plan: StagePlan, folder: StageFolder) -> None:
    """`prompts` are no part of the fingerprint, so a stage that is reused or resumed may have answered others."""
    metrics = processes.once(lambda: folder.metrics)
    details = metrics.get("details", {})
    answered = ([answer["prompt"] for answer in moment.get("answers", [])] for moment in details.values())
    if any(prompts != getattr(plan.job.spec, "prompts", []) for prompts in answered):
        for moment, answers in stages.create(plan.job).answer_prompts(folder.model).items():
            details[moment]["answers"] = answers
        processes.once(lambda: folder.write_metrics(metrics))


def _make_way(plan: StagePlan, folder: StageFolder) -> dict[str, Any]:
    """Put the right folder under the stage's name, and return its record."""
    if plan.folder != folder:
        if aside := folder.set_aside():
            say(f"  the earlier result is now in {aside}")
        if plan.folder:
            plan.folder.path.rename(folder.path)
        else:
            folder.begin({"fingerprint": plan.fingerprint, "global_batch_size": plan.job.global_batch_size})
    if plan.action == "reuse":
        folder.tidy()
    _relink(folder.path.parent)
    assert folder.record
    return folder.record


def _relink(run_folder: Path) -> None:
    """Stock loaders find an adapter's base by its path, which a move of either folder changes."""
    for model in run_folder.glob("*/model"):
        with suppress(UserError):  # a base that is gone matters only to whoever loads this adapter
            ModelRef(str(model)).relink()


def _finish(recipe: Recipe, done: dict[str, StagePlan], folder: StageFolder, metrics: dict[str, Any]) -> None:
    name = folder.path.name
    earlier = {other: StageFolder(folder.path.with_name(other)).metrics for other in done if other != name}
    lineage = lock.lineage(lock.build_lock(recipe, done, earlier | {name: metrics}), name)
    lock.write_lock(lineage, folder.partial_model)
    write_card(folder.partial_model, lineage)
    folder.finish(metrics)
