"""What a name in a recipe points at, pinned to its contents. Imports no torch, so that reuse is decided at once."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tuneline.data.sources.files import is_data_file
from tuneline.errors import UserError, unknown
from tuneline.hub import pin_revision
from tuneline.recipe.sections import Data
from tuneline.storage import digest_file, digest_files, file_state

SAMPLES = Path(__file__).parents[1] / "samples"
GENERATED = "sort-digits"
_SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}


@dataclass(frozen=True)
class DatasetRef:
    """A data source: a local `path`, a Hub id with its commit, or the generated sample."""

    source: str
    digest: str
    path: Path | None = None
    name: str | None = None
    revision: str | None = None


@dataclass(frozen=True)
class DataRefs:
    """One entry of a stage's `data`, with its sources located."""

    data: Data
    sources: list[DatasetRef]
    test_source: DatasetRef | None
    trained_on: dict[str, str] = field(default_factory=dict)  # for `evaluate`: the `columns` of the model's stage

    @classmethod
    def of(cls, data: Data) -> "DataRefs":
        revisions = dict.fromkeys(data.source, data.revision) if isinstance(data.revision, str) else data.revision or {}
        sources = [locate_data(source, data.name, revisions.get(source)) for source in data.source]
        if data.eval_source is None:
            return cls(data, sources, None)
        same = dict(zip(data.source, sources, strict=True)).get(data.eval_source)
        return cls(data, sources, same or locate_data(data.eval_source, revision=revisions.get(data.eval_source)))

    @property
    def refs(self) -> list[DatasetRef]:
        return self.sources + ([self.test_source] if self.test_source else [])

    @property
    def columns(self) -> dict[str, str]:
        """Role: column. Only those that `data` names must exist."""
        return self.trained_on | self.data.columns

    def identity(self) -> dict[str, Any]:
        """The entry with contents in place of names, so that a moved file is still the same data."""
        return self.data.model_dump(exclude={"revision"}) | {
            "source": [ref.digest for ref in self.sources],
            "eval_source": self.test_source and self.test_source.digest,
            "columns": self.columns,
        }

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Around reading the local files. What is read is cached under their hashes, so it must be what was hashed."""
        local = {ref.path: ref.digest for ref in self.refs if ref.path}
        states = {path: _state(path) for path in local}
        for path, digest in local.items():
            _require_same(path, _digest(path), digest)
        yield
        for path, state in states.items():
            _require_same(path, _state(path), state)


def _digest(path: Path) -> str:
    return f"sha256:{digest_file(path)}" if path.is_file() else digest_files(data_files(path), path)


def _state(path: Path) -> list[Any]:
    require(path)
    return [(file, file_state(file)) for file in ([path] if path.is_file() else data_files(path))]


def _require_same(path: Path, now: Any, then: Any) -> None:
    if now != then:
        raise UserError(f"{path} was changed after the run began; run it again once the file is saved")


def locate_data(source: str, name: str | None = None, revision: str | None = None) -> DatasetRef:
    if source.startswith("sample:"):
        sample = source.removeprefix("sample:")
        shipped = {path.stem: path for path in sorted(SAMPLES.glob("*.jsonl"))}
        if sample == GENERATED:
            return DatasetRef(source, f"generated:{sample}")
        if sample not in shipped:
            raise UserError(unknown("sample", sample, [*shipped, GENERATED]))
        return DatasetRef(source, _digest(shipped[sample]), shipped[sample])
    path = Path(source)
    if not path.is_absolute():
        commit = pin_revision(source, revision, "dataset")
        return DatasetRef(source, f"hub:{source}@{commit}", name=name, revision=commit)
    if path.is_file():
        return DatasetRef(source, _digest(path), path)
    require(path)
    path = path / name if name and (path / name).is_dir() else path
    if not data_files(path):
        raise UserError(f"{path} holds no data file; it has: {listing(path.iterdir())}")
    return DatasetRef(source, _digest(path), path)


def require(path: Path) -> None:
    """Refuse a missing path, and say what is there instead."""
    if not path.exists():
        nearest = next(folder for folder in path.parents if folder.is_dir())
        raise UserError(f"{path} does not exist; {nearest} has: {listing(nearest.iterdir())}")


def listing(paths: Iterable[Path]) -> str:
    names = sorted(path.name for path in paths if not path.name.startswith("."))
    return (", ".join(names[:20]) or "nothing") + (", ..." if len(names) > 20 else "")


def data_files(folder: Path) -> list[Path]:
    """The data files below a folder, apart from hidden ones, its papers and any run folder kept inside it."""
    found = []
    for parent, folders, names in os.walk(folder):
        here = Path(parent)
        folders[:] = [
            name for name in folders if not name.startswith(".") and not (here / name / "stage.json").exists()
        ]
        names = [name for name in names if not re.match(r"\.|(readme|licen[cs]e|dataset_infos)\b", name.lower())]
        found += [here / name for name in names if name.endswith(".arrow") or is_data_file(here / name)]
    return sorted(found)


def files_by_split(folder: Path) -> dict[str, list[Path]]:
    """Sort a folder's files by the split named in their paths. If none names one, all are `train`."""
    files = data_files(folder)
    splits: dict[str, list[Path]] = {}
    for file in files:
        parts = file.relative_to(folder).parts
        words = re.split(r"[^a-z]+", "/".join(parts).lower())
        named = [split for word in words for split, spellings in _SPLIT_WORDS.items() if word in spellings]
        splits.setdefault(named[-1] if named else re.split(r"[-.]", parts[0])[0], []).append(file)
    return splits if splits.keys() & _SPLIT_WORDS.keys() else {"train": files}
