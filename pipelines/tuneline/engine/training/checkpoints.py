"""A stage's unfinished work. Everything here is written aside and then renamed, so a kill leaves it whole or absent."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from tuneline import integrity, storage
from tuneline.console import warn
from tuneline.devices import processes
from tuneline.errors import UserError

STATE = "trainer_state.json"


@dataclass(frozen=True)
class Checkpoints:
    folder: Path
    keep: int = 1

    @property
    def _partial(self) -> Path:
        return self.folder / "partial"

    def saved(self) -> list[Path]:
        """Oldest first."""
        return sorted(self.folder.glob("checkpoint-*"), key=_step_of)

    def has(self, step: int) -> bool:
        return processes.once(lambda: step in map(_step_of, self.saved()))

    def latest(self, required: Sequence[str]) -> Path | None:
        """The latest one that is whole. A damaged one is named and put out of the way."""

        def find() -> Path | None:
            for checkpoint in reversed(self.saved()):
                if (damage := integrity.find_damage(checkpoint, required)) is None:
                    return checkpoint
                warn(f"passing over {checkpoint}, as {damage}")
                aside = checkpoint.with_name(f"damaged-{checkpoint.name}")
                shutil.rmtree(aside, ignore_errors=True)
                checkpoint.rename(aside)
            return None

        return processes.once(find)

    def save(self, step: int, state: dict[str, Any], write: Callable[[Path], None]) -> None:
        """Every process calls `write` with the folder to fill."""
        partial = self._partial / f"checkpoint-{step}"

        def begin() -> None:
            shutil.rmtree(self._partial, ignore_errors=True)
            partial.mkdir(parents=True)
            storage.write_json(partial / STATE, state)

        try:
            processes.once(begin)
            processes.everywhere(lambda: as_os_error(lambda: write(partial)))
            processes.once(lambda: self._commit(partial))
        except OSError as error:
            shutil.rmtree(self._partial, ignore_errors=True)
            where = f"{self.folder}, where {shutil.disk_usage(self.folder).free / 2**30:.1f} GiB are free"
            raise UserError(f"step {step} could not be saved in {where}: {error}. {self.status()}") from error

    def _commit(self, partial: Path) -> None:
        integrity.seal(partial)
        storage.commit(partial, self.folder / partial.name)
        for old in self.saved()[: -self.keep]:
            shutil.rmtree(old.rename(self._partial / old.name))

    def status(self) -> str:
        saved = self.saved()
        return f"The same command goes on from step {_step_of(saved[-1])}." if saved else "There is no checkpoint yet."

    def remember(self, name: str, work: Callable[[], Any], still_holds: Callable[[], bool] = lambda: True) -> Any:
        """The JSON result of `work`, which every process takes part in, done only once in the life of a stage."""
        path = self.folder / f"{name}.json"
        if not processes.once(lambda: path.exists() and _is_whole(path) and still_holds()):
            result = work()
            processes.once(lambda: storage.write_json(path, result))
        return processes.once(lambda: storage.read_json(path))


def _is_whole(path: Path) -> bool:
    if damage := integrity.file_damage(path):
        warn(f"in {path.parent}, {damage}; it is worked out again")
    return not damage


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def as_os_error(write: Callable[[], Any]) -> Any:
    """torch and safetensors each report a full disk as an error of their own."""
    try:
        return write()
    except (RuntimeError, SafetensorError) as error:
        if isinstance(error, SafetensorError) or "inline_container" in str(error) or "iostream" in str(error):
            raise OSError(f"the disk is full or cannot be written to ({error})") from error
        raise
