"""Tables that are given from Python: a list of dicts, a DataFrame or a `Dataset`. Neither library is imported here."""

import json
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

lazy from pyarrow import parquet

from tuneline import storage
from tuneline.errors import UserError
from tuneline.recipe.sections import Data

_SPLITS = {"train": "train", "test": "test", "eval": "test"} | dict.fromkeys(
    ("validation", "valid", "val", "dev"), "validation"
)
_SOURCES = ("source", "eval_source", "validation_source")


def _is(value: Any, library: str, kind: str) -> bool:
    return library in sys.modules and isinstance(value, getattr(sys.modules[library], kind))


def is_table(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(isinstance(row, Mapping) for row in value)
    return _is(value, "pandas", "DataFrame") or _is(value, "datasets", "Dataset")


def records(table: Any) -> Iterator[dict[str, Any]]:
    """Its rows, in plain Python values. A DataFrame's index is a column if it has a name."""
    if _is(table, "pandas", "DataFrame"):
        named = [name for name in table.index.names if name and name not in table.columns]
        frame = table.reset_index(named) if named else table
        if frame.columns.has_duplicates:
            raise UserError(f"two columns are named {frame.columns[frame.columns.duplicated()][0]!r}; rename one")
        table = (dict(zip(frame.columns, row, strict=True)) for row in frame.itertuples(index=False, name=None))
    elif _is(table, "datasets", "Dataset"):
        table = table.with_format(None)
    return ({str(name): plain(value) for name, value in row.items()} for row in table)


def plain(value: Any) -> Any:
    """With None for each of the ways in which a value can be missing."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple | set):
        return list(map(plain, sorted(value, key=str) if isinstance(value, set) else value))
    if isinstance(value, Mapping):
        return {key: plain(part) for key, part in value.items()}
    return None if type(value).__name__ in ("NAType", "NaTType") or value != value else value


def with_stored_tables(data: Any) -> Any:
    """A stage's `data`, with the path of a file in place of each table."""
    if isinstance(data, dict) and "source" in data:
        return data | {key: _stored(data[key]) for key in _SOURCES if key in data}
    if isinstance(data, list) and (not is_table(data) or all(map(_is_block, data))):
        return list(map(with_stored_tables, data))
    return _stored(data)


def _is_block(fields: Mapping[str, Any]) -> bool:
    """And not a row that has a column named `source`."""
    return "source" in fields and fields.keys() <= Data.model_fields.keys()


def _stored(source: Any) -> Any:
    """In the cache, under the hash of its contents. So the same rows are the same data, whichever object holds them."""
    has_splits = isinstance(source, dict) and bool(source) and all(map(is_table, source.values()))
    if not has_splits and not is_table(source):
        return list(map(_stored, source)) if isinstance(source, list) else source
    with tempfile.TemporaryDirectory(dir=storage.cache_folder()) as scratch:
        tables = {_SPLITS.get(name, name): table for name, table in source.items()} if has_splits else {"rows": source}
        if has_splits and (len(tables) < len(source) or source.keys() - _SPLITS.keys()):
            raise UserError(f"the splits are {', '.join(source)}; give only train, validation and test, once each")
        files = [_write(table, Path(scratch), name) for name, table in tables.items()]
        folder = storage.cached("tables", storage.digest_files(files, Path(scratch)), lambda into: _move(files, into))
    return str(folder / "data" if has_splits else folder / "data" / files[0].name)


def _write(table: Any, folder: Path, name: str) -> Path:
    if _is(table, "datasets", "Dataset"):  # Parquet keeps the names of its classes
        path, schema = folder / f"{name}.parquet", table.features.arrow_schema
        with parquet.ParquetWriter(path, schema) as file:
            for batch in table.with_format("arrow").iter(1000):
                file.write_table(batch.combine_chunks().cast(schema))
        return path
    with (path := folder / f"{name}.jsonl").open("w", encoding="utf-8", newline="\n") as lines:
        lines.writelines(json.dumps(row, default=str) + "\n" for row in records(table))
    return path


def _move(files: list[Path], into: Path) -> None:
    (into / "data").mkdir()
    for file in files:
        shutil.move(file, into / "data")
