"""Who hears of a running stage's events: the report, the trackers that `--report-to` names, and callbacks."""

import time
from collections.abc import Callable, Sequence
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path
from typing import Any

lazy from accelerate.tracking import LOGGER_TYPE_TO_CLASS

from tuneline.console import warn
from tuneline.errors import UserError, first_line, unknown
from tuneline.recipe.sweep import flattened

Callback = Callable[[dict[str, Any]], Any]
TRACKERS = ("tensorboard", "wandb", "mlflow", "trackio")
_SECONDS_BETWEEN_REPORTS = 30
_PREFIXES = {"log": "train", "validation": "validation", "test": "test"}


def check_trackers(names: Sequence[str]) -> None:
    for name in names:
        if name not in TRACKERS:
            raise UserError(f"--report-to: {unknown('tracker', name, TRACKERS)}")
        if find_spec(name) is None:
            raise UserError(f"--report-to {name} needs that library: run `pip install {name}`")


class Trackers:
    """A run of each tracker for a stage, or for each trial of its sweep. One that fails costs only itself."""

    def __init__(self, names: Sequence[str], project: str, stage: Path, spec: Any) -> None:
        self.names, self.project, self.stage, self.spec = list(dict.fromkeys(names)), project, stage, spec
        self.run: str | None = None
        self.running: dict[str, Any] = {}

    def hear(self, event: dict[str, Any]) -> None:
        if self.names and (prefix := _PREFIXES.get(event["event"])):
            run = self.stage.name + (f"-trial-{event['trial']}" if "trial" in event else "")
            if run != self.run:
                self.close()
                self.run = run
                self._each(lambda name: self._start(name, run, event.get("trial")))
            others = ("event", "time", "step", "trial")
            values = {f"{prefix}/{key}": value for key, value in event.items() if key not in others}
            self._each(lambda name: self.running[name].log(values, step=event["step"]))

    def _start(self, name: str, run: str, trial: int | None) -> None:
        tracker = LOGGER_TYPE_TO_CLASS[name]
        if name == "tensorboard":
            self.running[name] = tracker(run, self.stage / "tensorboard")
        else:
            self.running[name] = tracker(self.project, **{"run_name" if name == "mlflow" else "name": run})
        self.running[name].start()
        spec = self.spec.with_settings(self.spec.trials[trial - 1]) if trial else self.spec
        settings = flattened(
            spec.model_dump(mode="json", exclude={"model", "data", "chat_template"}, exclude_none=True)
        )
        plain = {key: value if isinstance(value, int | float) else str(value) for key, value in settings.items()}
        self.running[name].store_init_configuration(plain)

    def close(self) -> None:
        if self.run:
            self._each(lambda name: self.running.pop(name).finish())
        self.run = None

    def _each(self, action: Callable[[str], Any]) -> None:
        for name in list(self.names):
            try:
                action(name)
            except Exception as error:  # each library has errors of its own, for a lost connection among others
                warn(f"{name} failed, and gets no more of this stage: {first_line(error)}")
                self.names.remove(name)


class Callbacks:
    """One that fails costs only itself."""

    def __init__(self, stage: str, callbacks: Sequence[Callback]) -> None:
        self.stage, self.callbacks = stage, list(callbacks)

    def hear(self, event: dict[str, Any]) -> None:
        for callback in list(self.callbacks):
            try:
                callback(deepcopy({"stage": self.stage} | {key: event[key] for key in event if key != "earlier"}))
            except Exception as error:
                warn(f"a callback failed, and gets no more of this stage: {type(error).__name__}: {first_line(error)}")
                self.callbacks.remove(callback)


class LiveReport:
    """Has the report written again after each validation, and every so often between."""

    def __init__(self, name: str, write: Callable[[dict[str, Any]], None]) -> None:
        self.name, self.write, self.written = name, write, time.monotonic()
        self.events: list[dict[str, Any]] = []

    def hear(self, event: dict[str, Any]) -> None:
        if event["event"] == "start":
            self.total, self.events = event["total"], list(event["earlier"])
        self.events.append(event)
        if event["event"] == "validation" or time.monotonic() > self.written + _SECONDS_BETWEEN_REPORTS:
            curves = {kind: [each for each in self.events if each["event"] == kind] for kind in ("log", "validation")}
            progress = {"name": self.name, "trial": event.get("trial"), "step": event["step"], "total": self.total}
            self.write(progress | {"history": curves["log"], "validation": curves["validation"]})
            self.written = time.monotonic()
