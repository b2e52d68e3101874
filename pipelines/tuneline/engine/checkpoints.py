"""A stage's unfinished work. Everything here is written aside and then renamed, so a kill leaves it whole or absent."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from tuneline import processes, storage
from tuneline.errors import UserError


@dataclass(frozen=True)
class Checkpoints:
    folder: Path
    keep: int = 1

    @property
    def partial(self) -> Path:
        return self.folder / "partial"

    def complete(self) -> list[Path]:
        """Oldest first."""
        return sorted(self.folder.glob("checkpoint-*"), key=step_of)

    def save(self, step: int, write: Callable[[], None]) -> None:
        """`write` fills `partial/checkpoint-STEP`, in every process."""
        processes.once(lambda: shutil.rmtree(self.partial, ignore_errors=True))
        try:
            processes.everywhere(lambda: as_os_error(write))
            processes.once(lambda: self._commit(f"checkpoint-{step}"))
        except OSError as error:
            shutil.rmtree(self.partial, ignore_errors=True)
            where = f"{self.folder}, where {shutil.disk_usage(self.folder).free / 2**30:.1f} GiB are free"
            raise UserError(f"step {step} could not be saved in {where}: {error}. {self.status()}") from error

    def _commit(self, name: str) -> None:
        storage.commit(self.partial / name, self.folder / name)
        for old in self.complete()[: -self.keep]:
            shutil.rmtree(old.rename(self.partial / old.name))

    def status(self) -> str:
        saved = self.complete()
        return f"The same command goes on from step {step_of(saved[-1])}." if saved else "There is no checkpoint yet."

    def remember(self, name: str, work: Callable[[], Any]) -> Any:
        """The JSON result of `work`, which every process takes part in, done only once in the life of a stage."""
        path = self.folder / f"{name}.json"
        if not processes.once(path.exists):
            result = work()
            processes.once(lambda: storage.write_json(path, result))
        return processes.once(lambda: storage.read_json(path))


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def as_os_error(write: Callable[[], Any]) -> Any:
    """torch and safetensors each report a full disk as an error of their own."""
    try:
        return write()
    except (RuntimeError, SafetensorError) as error:
        if isinstance(error, SafetensorError) or "inline_container" in str(error) or "iostream" in str(error):
            raise OSError(f"the disk is full or cannot be written to ({error})") from error
        raise
