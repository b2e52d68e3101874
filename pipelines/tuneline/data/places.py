"""What a name in a recipe points at, pinned to its contents. Imports no torch, so that reuse is decided at once."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tuneline.data.files import is_data_file
from tuneline.errors import UserError, unknown
from tuneline.hub import pin_revision
from tuneline.recipe.sections import Data
from tuneline.storage import digest_file, digest_files

SAMPLES = Path(__file__).parent / "samples"
GENERATED = "sort-digits"
_SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}


@dataclass(frozen=True)
class Place:
    """A data source: a local `path`, a Hub id with its commit, or the generated sample."""

    source: str
    digest: str
    path: Path | None = None
    name: str | None = None
    revision: str | None = None


@dataclass(frozen=True)
class SourcePlaces:
    """One entry of a stage's `data`, with its sources located."""

    data: Data
    sources: list[Place]
    scored: Place | None
    trained_on: dict[str, str] = field(default_factory=dict)  # for `evaluate`: the `columns` of the model's stage

    @classmethod
    def of(cls, data: Data) -> "SourcePlaces":
        revisions = dict.fromkeys(data.source, data.revision) if isinstance(data.revision, str) else data.revision or {}
        sources = [locate_data(source, data.name, revisions.get(source)) for source in data.source]
        if data.eval_source is None:
            return cls(data, sources, None)
        same = dict(zip(data.source, sources, strict=True)).get(data.eval_source)
        return cls(data, sources, same or locate_data(data.eval_source, revision=revisions.get(data.eval_source)))

    @property
    def places(self) -> list[Place]:
        return self.sources + ([self.scored] if self.scored else [])

    @property
    def columns(self) -> dict[str, str]:
        """Role: column. Only those that `data` names must exist."""
        return self.trained_on | self.data.columns

    def identity(self) -> dict[str, Any]:
        """The entry with contents in place of names, so that a moved file is still the same data."""
        settings = self.data.model_dump(exclude_defaults=True, exclude={"revision"})
        settings |= {"columns": self.columns} if self.columns else {}
        scored = {"eval_source": self.scored.digest} if self.scored else {}
        return settings | {"source": [place.digest for place in self.sources]} | scored


def locate_data(source: str, name: str | None = None, revision: str | None = None) -> Place:
    if source.startswith("sample:"):
        sample = source.removeprefix("sample:")
        shipped = {path.stem: path for path in sorted(SAMPLES.glob("*.jsonl"))}
        if sample == GENERATED:
            return Place(source, f"generated:{sample}")
        if sample not in shipped:
            raise UserError(unknown("sample", sample, [*shipped, GENERATED]))
        return Place(source, f"sha256:{digest_file(shipped[sample])}", shipped[sample])
    path = Path(source)
    if not path.is_absolute():
        commit = pin_revision(source, revision, "dataset")
        return Place(source, f"hub:{source}@{commit}", name=name, revision=commit)
    if path.is_file():
        return Place(source, f"sha256:{digest_file(path)}", path)
    require(path)
    path = path / name if name and (path / name).is_dir() else path
    if not (files := data_files(path)):
        raise UserError(f"{path} holds no data file; it has: {listing(path.iterdir())}")
    return Place(source, digest_files(files, path), path)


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
