"""A stage's folder in a run. A result is never overwritten, and it counts only once its model is renamed into place."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from tuneline import integrity, storage
from tuneline.devices import processes
from tuneline.errors import UserError
from tuneline.models.locate import find_damage
from tuneline.stages import Paths


@dataclass(frozen=True)
class StageFolder:
    path: Path

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def partial_model(self) -> Path:
        return self.path / "model.partial"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def record(self) -> dict[str, Any] | None:
        """What the stage was started with: its fingerprint and its batch size."""
        return storage.read_json(self.path / "stage.json") if (self.path / "stage.json").exists() else None

    @property
    def metrics(self) -> dict[str, Any]:
        return storage.read_json(self.path / "metrics.json")

    @property
    def resamples(self) -> dict[str, Any] | None:
        """Each metric on each resample of the test rows, and a digest of those rows."""
        return storage.read_json(path) if (path := self.path / "resamples.json").exists() else None

    @property
    def while_running(self) -> Paths:
        return Paths(self.partial_model, self.checkpoints, self.path / "events.jsonl")

    def damage(self) -> str | None:
        """What keeps this from being a whole result, in words."""
        for part in (self.model, self.path / "metrics.json"):
            if not part.exists():
                return f"{part.name} is missing"
        if damage := integrity.file_damage(self.path / "metrics.json"):
            return damage
        return find_damage(self.model, has_weights=self.metrics["kind"] != "tokenizer")

    def with_earlier(self) -> list[StageFolder]:
        """This folder, then those that were set aside from it: NAME.1, NAME.2 and so on."""
        return [self, *map(StageFolder, sorted(self.path.parent.glob(f"{self.path.name}.[0-9]*")))]

    def set_aside(self) -> Path | None:
        """Make way for another result. Returns where the old one went, if there was any work to keep."""
        if not self.path.exists():
            return None
        work = [*self.checkpoints.rglob("checkpoint-*"), *self.checkpoints.glob("trial-*.json")]
        if not any(path.exists() for path in (self.model, self.partial_model, *work)):
            shutil.rmtree(self.checkpoints, ignore_errors=True)
            for file in (*self.path.glob(".*.partial"), self.path / "stage.json", *self.path.glob("events*.jsonl")):
                file.unlink(missing_ok=True)
            if not any(self.path.iterdir()):
                self.path.rmdir()
                return None
        names = (self.path.with_name(f"{self.path.name}.{number}") for number in count(1))
        return self.path.rename(next(name for name in names if not name.exists()))

    def begin(self, record: dict[str, Any]) -> None:
        self.path.mkdir(exist_ok=True)
        storage.write_json(self.path / "stage.json", {"format": storage.FORMAT} | record)
        self.checkpoints.mkdir(exist_ok=True)

    def write_metrics(self, metrics: dict[str, Any]) -> None:
        storage.write_json(self.path / "metrics.json", metrics)

    def finish(self, metrics: dict[str, Any]) -> None:
        if resamples := metrics.pop("resamples", None):
            storage.write_json(self.path / "resamples.json", resamples)
        self.write_metrics(metrics)
        storage.commit(self.partial_model, self.model)
        self.tidy()

    def tidy(self) -> None:
        shutil.rmtree(self.checkpoints, ignore_errors=True)


@contextmanager
def sole_use(run_folder: Path) -> Iterator[None]:
    """Refuse a second run on the same folder. The system frees the lock however its process ends."""
    lock = FileLock(run_folder / ".lock")

    def acquire() -> None:
        run_folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise UserError(f"another run is using {run_folder}; wait for it, or choose another --out") from None

    was_there = run_folder.exists()
    processes.once(acquire)
    try:
        yield
    finally:
        if lock.is_locked and not was_there and [path.name for path in run_folder.iterdir()] == [".lock"]:
            shutil.rmtree(run_folder, ignore_errors=True)  # the recipe was refused before anything ran
        lock.release()
