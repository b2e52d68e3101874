"""A source's splits as tables: counted, with known columns, and readable row by row in small memory."""

import random
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
lazy import datasets
lazy from datasets import Features
lazy from pyarrow import parquet

from tuneline.data.formats.cells import column_key
from tuneline.data.sources import files
from tuneline.data.sources.folders import files_by_split, split_named
from tuneline.data.sources.hub_data import hub_splits
from tuneline.data.sources.refs import DatasetRef
from tuneline.data.sources.sheets import sheets_in
from tuneline.errors import UserError, blame, unknown
from tuneline.recipe.sections import Data

Record = tuple[str, dict[str, Any]]  # where a row stands, for messages, and its cells


@dataclass(frozen=True)
class Table:
    name: str
    size: int
    first: dict[str, Any]  # each column's first value that is not empty
    class_names: dict[str, list[str]]  # for columns that hold labels as numbers
    read: Callable[[np.ndarray], Iterator[Record]]  # the rows that a boolean mask selects
    passed_over: tuple[str, ...] = ()  # the other sheets of its workbook

    def rows(self) -> Iterator[dict[str, Any]]:
        return (row for _, row in self.read(np.ones(self.size, bool)))


Splits = Mapping[str, Callable[[], list[Table]]]


def open_splits(ref: DatasetRef, data: Data, columns: Collection[str], seed: int) -> Splits:
    """The source's splits, each read only when called. `columns` are the names by which to know a header."""
    path = ref.path
    if path is None and ref.revision is None:
        return {"train": partial(_sorted_digits, seed, 0), "test": partial(_sorted_digits, seed, 1)}
    if path and path.is_file() and files.is_workbook(path):
        return _workbook_splits(path, ref.name, columns)
    if path and not ref.is_saved_dataset:
        by_split = {"train": [path]} if path.is_file() else files_by_split(path, ref.documents)
        return {split: partial(_file_tables, paths, columns, ref.documents) for split, paths in by_split.items()}
    errors = (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError)

    def tables(split: str, load: Callable[[], Any]) -> list[Table]:
        with blame(ref.source, *errors):
            return [_dataset_table(f"{ref.source} ({split})", load())]

    with blame(ref.source, *errors):
        if path is None:
            return {split: partial(tables, split, load) for split, load in hub_splits(ref, data, seed).items()}
        loaded = datasets.load_from_disk(path)
    splits = loaded if isinstance(loaded, dict) else {"train": loaded}
    return {str(split): partial(tables, split, partial(splits.get, split)) for split in splits}


def _workbook_splits(path: Path, chosen: str | None, columns: Collection[str]) -> Splits:
    """Sheets with the names of splits are those splits."""
    with blame(str(path), OSError):
        sheets = sheets_in(path, files.header_test(columns))
        if chosen and chosen not in sheets:
            raise UserError(unknown("sheet", chosen, sheets))
    fitting = [chosen] if chosen else [name for name, fits in sheets.items() if fits]
    by_split: dict[Any, Any] = {split_named(name): name for name in fitting}
    if chosen or "train" not in by_split or None in by_split or len(by_split) < len(fitting):
        by_split = {"train": fitting[0] if len(fitting) == 1 else None}  # if there are more, reading it says so
    others = tuple(f"sheet {name}" for name in sheets if name not in by_split.values())
    return {split: partial(_sheet_tables, path, sheet, columns, others) for split, sheet in by_split.items()}


def _sheet_tables(path: Path, sheet: str | None, columns: Collection[str], others: tuple[str, ...]) -> list[Table]:
    return [_file_table(path, partial(files.read_rows, path, columns, sheet), others)]


def _class_names(features: Mapping[str, Any]) -> dict[str, list[str]]:
    inner = {column_key(column): getattr(feature, "feature", feature) for column, feature in features.items()}
    return {column: feature.names for column, feature in inner.items() if hasattr(feature, "names")}


def _dataset_table(name: str, dataset: Any) -> Table:
    def read(mask: np.ndarray) -> Iterator[Record]:
        indices = np.flatnonzero(mask)
        batches = dataset.select(indices).with_format("arrow").iter(1000)
        for index, row in zip(indices, (row for batch in batches for row in files.arrow_rows(batch)), strict=True):
            yield f"{name}, row {index + 1}", row

    _, first = _survey(read(np.arange(len(dataset)) < 100))
    return Table(name, len(dataset), first, _class_names(dataset.features), read)


def _file_tables(paths: list[Path], columns: Collection[str], documents: bool) -> list[Table]:
    texts = [path for path in paths if documents and files.is_text(path)]
    tables = [_documents(texts)] if texts else []
    for path in sorted(set(paths) - set(texts)):
        with blame(str(path), OSError):
            sheets = sheets_in(path, files.header_test(columns)) if files.is_workbook(path) else {}
        others = tuple(f"sheet {name}" for name, fits in sheets.items() if not fits)
        tables.append(_file_table(path, partial(files.read_rows, path, columns), others))
    return tables


def _documents(paths: list[Path]) -> Table:
    def read(mask: np.ndarray) -> Iterator[Record]:
        return ((str(path), {"text": files.read_document(path)}) for path in compress(paths, mask.tolist()))

    return Table(str(paths[0]), len(paths), {"text": ""}, {}, read)


def _survey(rows: Iterator[tuple[Any, dict[str, Any]]]) -> tuple[int, dict[str, Any]]:
    size = 0
    first: dict[str, Any] = {}
    for _, row in rows:
        size += 1
        if not all(map(first.get, row)):
            first = first | {column: value for column, value in row.items() if not first.get(column)}
    return size, first


def _file_table(path: Path, rows: Callable[[], files.Rows], passed_over: tuple[str, ...]) -> Table:
    (size, first), class_names = _survey(rows()), {}
    if path.suffix.lower() == ".parquet":
        class_names = _class_names(Features.from_arrow_schema(parquet.read_schema(path)))
    unit = "row" if {".parquet", ".json", ".xlsx"} & set(map(str.lower, path.suffixes)) else "line"

    def read(mask: np.ndarray) -> Iterator[Record]:
        for number, row in compress(rows(), mask.tolist()):
            yield f"{path}, {unit} {number}", row

    return Table(str(path), size, first, class_names, read, passed_over)


def _sorted_digits(seed: int, split: int) -> list[Table]:
    """Eight digits, tagged with the same digits in order. No sequence is drawn twice, in one split or across them."""
    train, test = 192_000, 5_000
    numbers = random.Random(seed).sample(range(10**8), train + test)
    numbers = numbers[train:] if split else numbers[:train]

    def read(mask: np.ndarray) -> Iterator[Record]:
        for number in compress(numbers, mask.tolist()):
            digits = list(f"{number:08}")
            yield "sample:sort-digits", {"tokens": digits, "tags": sorted(digits)}

    return [Table("sample:sort-digits", len(numbers), {"tokens": [], "tags": []}, {}, read)]
