"""What a name in a recipe points at, pinned to its contents. Imports no torch, so that reuse is decided at once."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tuneline.data.sources.folders import data_files
from tuneline.errors import UserError, unknown
from tuneline.hub import pin_revision
from tuneline.recipe.sections import Columns, Data
from tuneline.storage import digest_file, digest_files, file_state

SAMPLES = Path(__file__).parents[1] / "samples"
GENERATED = "sort-digits"


@dataclass(frozen=True)
class DatasetRef:
    """A data source: a local `path`, a Hub id with its commit, or the generated sample."""

    source: str
    digest: str
    path: Path | None = None
    name: str | None = None  # a Hub data set's configuration, or a workbook's sheet
    revision: str | None = None
    documents: bool = False  # whether a text file is one row, and not a row on each line
    only_scored: bool = False

    @property
    def is_saved_dataset(self) -> bool:
        return bool(self.path and any((self.path / name).exists() for name in ("state.json", "dataset_dict.json")))


@dataclass(frozen=True)
class DataRefs:
    """One entry of a stage's `data`, with its sources located."""

    data: Data
    sources: list[DatasetRef]
    test_source: DatasetRef | None
    validation_source: DatasetRef | None = None
    trained_on: Columns = field(default_factory=dict)  # for `evaluate`: the `columns` of the model's stage

    @classmethod
    def of(cls, data: Data, documents: bool = False) -> DataRefs:
        revisions = dict.fromkeys(data.source, data.revision) if isinstance(data.revision, str) else data.revision or {}
        sources = [locate_data(source, data.name, revisions.get(source), documents) for source in data.source]
        located = dict(zip(data.source, sources, strict=True))

        def other(source: str | None) -> DatasetRef | None:
            if source is None:
                return None
            return located.get(source) or locate_data(source, None, revisions.get(source), documents)

        return cls(data, sources, other(data.eval_source), other(data.validation_source))

    @property
    def refs(self) -> list[DatasetRef]:
        return [*self.sources, *filter(None, (self.test_source, self.validation_source))]

    @property
    def columns(self) -> Columns:
        """Role: column. Only those that `data` names must exist."""
        return self.trained_on | self.data.columns

    def identity(self) -> dict[str, Any]:
        """The entry with contents in place of names, so that a moved file is still the same data."""
        return self.data.model_dump(exclude={"revision"}) | {
            "source": [ref.digest for ref in self.sources],
            "eval_source": self.test_source and self.test_source.digest,
            "validation_source": self.validation_source and self.validation_source.digest,
            "columns": self.columns,
        }

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Around reading the local files. What is read is cached under their hashes, so it must be what was hashed."""
        local, documents = {ref.path: ref.digest for ref in self.refs if ref.path}, self.sources[0].documents
        states = {path: _state(path, documents) for path in local}
        for path, digest in local.items():
            _require_same(path, _digest(path, documents), digest)
        yield
        for path, state in states.items():
            _require_same(path, _state(path, documents), state)


def _digest(path: Path, documents: bool = False) -> str:
    return f"sha256:{digest_file(path)}" if path.is_file() else digest_files(data_files(path, documents), path)


def _state(path: Path, documents: bool) -> list[Any]:
    require(path)
    return [(file, file_state(file)) for file in ([path] if path.is_file() else data_files(path, documents))]


def _require_same(path: Path, now: Any, then: Any) -> None:
    if now != then:
        raise UserError(f"{path} was changed after the run began; run it again once the file is saved")


def locate_data(source: str, name: str | None, revision: str | None, documents: bool) -> DatasetRef:
    if source.startswith("sample:"):
        sample = source.removeprefix("sample:")
        shipped = {path.stem: path for path in sorted(SAMPLES.glob("*.jsonl"))}
        if sample == GENERATED:
            return DatasetRef(source, f"generated:{sample}")
        if sample not in shipped:
            raise UserError(unknown("sample", sample, [*shipped, GENERATED]))
        return DatasetRef(source, _digest(shipped[sample]), shipped[sample], documents=documents)
    path = Path(source)
    if not path.is_absolute():
        commit = pin_revision(source, revision, "dataset")
        return DatasetRef(source, f"hub:{source}@{commit}", name=name, revision=commit, documents=documents)
    if path.is_file():
        return DatasetRef(source, _digest(path), path, name, documents=documents)
    require(path)
    path = path / name if name and (path / name).is_dir() else path
    if not data_files(path, documents):
        raise UserError(f"{path} holds no data file; it has: {listing(path.iterdir())}")
    return DatasetRef(source, _digest(path, documents), path, documents=documents)


def require(path: Path) -> None:
    """Refuse a missing path, and say what is there instead."""
    if not path.exists():
        nearest = next(folder for folder in path.parents if folder.is_dir())
        raise UserError(f"{path} does not exist; {nearest} has: {listing(nearest.iterdir())}")


def listing(paths: Iterable[Path]) -> str:
    names = sorted(path.name for path in paths if not path.name.startswith("."))
    return (", ".join(names[:20]) or "nothing") + (", ..." if len(names) > 20 else "")
