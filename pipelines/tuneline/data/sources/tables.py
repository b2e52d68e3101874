"""A source's splits as tables: counted, with known columns, and readable row by row in small memory."""

import random
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from tuneline.data.formats.cells import column_key
from tuneline.data.sources.files import read_rows
from tuneline.data.sources.refs import DatasetRef, files_by_split
from tuneline.errors import blame

Record = tuple[str, dict[str, Any]]  # where a row stands, for messages, and its cells


@dataclass(frozen=True)
class Table:
    name: str
    size: int
    first: dict[str, Any]  # each column's first value that is not empty
    class_names: dict[str, list[str]]  # for columns that hold labels as numbers
    read: Callable[[np.ndarray], Iterator[Record]]  # the rows that a boolean mask selects


def open_splits(ref: DatasetRef, columns: Collection[str], seed: int) -> Mapping[str, Callable[[], list[Table]]]:
    """The source's splits, each read only when called. `columns` are the names by which to know a header."""
    import datasets

    if ref.path is None and ref.revision is None:
        return {"train": partial(_sorted_digits, seed, 0), "test": partial(_sorted_digits, seed, 1)}
    if ref.path is not None and ref.path.is_file():
        return {"train": partial(_file_tables, [ref.path], columns)}
    if ref.path is not None and not any((ref.path / name).exists() for name in ("state.json", "dataset_dict.json")):
        return {split: partial(_file_tables, files, columns) for split, files in files_by_split(ref.path).items()}
    with blame(ref.source, OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError):
        loaded = datasets.load_from_disk(ref.path) if ref.path else _load_from_hub(ref)
    splits = loaded if isinstance(loaded, dict) else {"train": loaded}
    return {str(split): partial(_dataset_tables, f"{ref.source} ({split})", rows) for split, rows in splits.items()}


def _load_from_hub(ref: DatasetRef) -> Any:
    import datasets

    builder = datasets.load_dataset_builder(ref.source, ref.name, revision=ref.revision)
    as_written = {"na_filter": False} if builder.name == "csv" else {}  # or the text "NA" would be a missing value
    return datasets.load_dataset(ref.source, ref.name, revision=ref.revision, **as_written)


def _class_names(features: Mapping[str, Any]) -> dict[str, list[str]]:
    inner = {column_key(column): getattr(feature, "feature", feature) for column, feature in features.items()}
    return {column: feature.names for column, feature in inner.items() if hasattr(feature, "names")}


def _dataset_tables(name: str, dataset: Any) -> list[Table]:
    def read(mask: np.ndarray) -> Iterator[Record]:
        indices = np.flatnonzero(mask)
        batches = dataset.select(indices).with_format("arrow").iter(1000)
        for index, row in zip(indices, (row for batch in batches for row in batch.to_pylist()), strict=True):
            yield f"{name}, row {index + 1}", {column_key(column): value for column, value in row.items()}

    first = next((row for _, row in read(np.arange(len(dataset)) == 0)), {})
    return [Table(name, len(dataset), first, _class_names(dataset.features), read)]


def _file_tables(paths: list[Path], columns: Collection[str]) -> list[Table]:
    return [_file_table(path, columns) for path in paths]


def _file_table(path: Path, columns: Collection[str]) -> Table:
    unit, class_names, size = "line", {}, 0
    first: dict[str, Any] = {}
    for _, row in read_rows(path, columns):
        size += 1
        if not all(map(first.get, row)):
            first = first | {column: value for column, value in row.items() if not first.get(column)}
    if path.suffix.lower() == ".parquet":
        from datasets import Features
        from pyarrow import parquet

        unit, class_names = "row", _class_names(Features.from_arrow_schema(parquet.read_schema(path)))
    elif ".json" in map(str.lower, path.suffixes):
        unit = "row"

    def read(mask: np.ndarray) -> Iterator[Record]:
        for number, row in compress(read_rows(path, columns), mask.tolist()):
            yield f"{path}, {unit} {number}", row

    return Table(str(path), size, first, class_names, read)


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
