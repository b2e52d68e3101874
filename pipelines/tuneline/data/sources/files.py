"""Read the rows of one data file, as people save it. Every row comes with the place where it stands."""

import gzip
import io
import json
import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

lazy import pyarrow as pa
lazy import pyarrow.parquet as pq

from tuneline.data.formats.cells import ColumnKey, column_key, without_nulls
from tuneline.data.sources.conll import read_conll
from tuneline.data.sources.delimited import MAX_ROW, Known, Record, read_table
from tuneline.data.sources.sheets import read_sheet
from tuneline.errors import UserError, blame

Rows = Iterator[tuple[int, dict[str, Any]]]

MAX_ARRAY = 128 * 2**20  # characters in a JSON array, which is parsed whole
MAX_DEPTH = 64  # lists and objects inside one another

_FORMATS = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    **dict.fromkeys((".txt", ".text", ".md", ".markdown"), "text"),
    **dict.fromkeys((".conll", ".conllu", ".iob", ".bio"), "conll"),
}
_BINARY_FORMATS = {".parquet": "parquet", ".xlsx": "xlsx"}
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_TOO_DEEP = f"the JSON is nested more than {MAX_DEPTH} levels deep"


def is_data_file(path: Path) -> bool:
    """Whether the name ends in a suffix that `read_rows` takes."""
    return _format(path) is not None


def is_text(path: Path) -> bool:
    return _format(path) == "text"


def is_workbook(path: Path) -> bool:
    return _format(path) == "xlsx"


def header_test(expected: Collection[str]) -> Known:
    return lambda name: column_key(name[:1000]) in expected


def read_rows(path: Path, expected: Collection[str], sheet: str | None = None) -> Rows:
    """Stream (line, row) pairs under canonical column names; JSON arrays and Parquet count records instead of lines.

    `expected` holds the canonical names that the caller knows. They mark the header row of a table, and with `tags`
    among them a text file is read as CoNLL.
    """
    with _explained(path):
        rows = _open(path, expected, sheet)
        if (first := next(rows, None)) is None:
            raise UserError("the file is empty: it holds no rows")
        yield first
        yield from rows


def read_document(path: Path) -> str:
    with _explained(path):
        _require_content(path)
        return _whole(path, MAX_ROW, "a document may hold {:,} characters; split it into several files")


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    with blame(str(path)):
        try:
            yield
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise UserError(f"broken gzip file ({error}); download or compress it again") from error
        except OSError as error:
            raise UserError(f"cannot read the file: {error.strerror or error}") from error


def _format(path: Path) -> str | None:
    name = path.name.lower()
    return _BINARY_FORMATS.get(Path(name).suffix) or _FORMATS.get(Path(name.removesuffix(".gz")).suffix)


def _open(path: Path, expected: Collection[str], sheet: str | None) -> Rows:
    if (kind := _format(path)) is None:
        if path.suffix.lower() in {".xls", ".xlsm", ".xlsb", ".ods", ".numbers"}:
            raise UserError("this type of spreadsheet is not read; save it as .xlsx or as 'CSV UTF-8'")
        raise UserError(f"unknown file type; save it as .parquet, .xlsx or {', '.join(_FORMATS)} (these also with .gz)")
    _require_content(path)
    if kind == "parquet":
        return _parquet(path)
    if kind == "json":
        return _json(path)
    if kind == "xlsx":
        return _named(read_sheet(path, sheet, header_test(expected)))
    if kind == "conll" or (kind == "text" and "tags" in expected):
        return read_conll(_lines(path, MAX_ROW))
    if kind == "text":
        return ((number, {"text": line.removesuffix("\n")}) for number, line in enumerate(_lines(path, MAX_ROW), 1))
    return _named(read_table(lambda: _lines(path, MAX_ROW), "\t" if kind == "tsv" else ",", header_test(expected)))


def _require_content(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs.github.com/spec/"):
            raise UserError("this is a Git LFS pointer, not the data; run 'git lfs pull'")


def _whole(path: Path, limit: int, complaint: str) -> str:
    text = io.StringIO()
    for line in _lines(path, limit):
        text.write(line)
        if text.tell() > limit:
            raise UserError(complaint.format(limit))
    return text.getvalue()


def _lines(path: Path, limit: int) -> Iterator[str]:
    """The lines of the file, with every kind of line end turned into LF."""
    opener = gzip.open if path.name.lower().endswith(".gz") else open
    number = 1
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            while line := file.readline(limit + 1):
                if len(line) > limit:
                    advice = "save larger data as JSON Lines" if limit == MAX_ARRAY else "put each row on its own line"
                    raise UserError(f"line {number}: longer than the limit of {limit:,} characters; {advice}")
                if number == 1 and "\0" in line[:4]:
                    raise UserError("line 1: not UTF-8 text (byte 0x00); save the file as UTF-8")
                yield line
                number += 1
    except UnicodeDecodeError as error:
        # Text is decoded a block ahead, so the bad byte may lie some lines further on.
        number += error.object.count(b"\n", 0, error.start)
        byte = error.object[error.start]
        raise UserError(f"line {number}: not UTF-8 text (byte 0x{byte:02x}); save the file as UTF-8") from error


@lru_cache(maxsize=32)  # the rows of a JSON file repeat the same names
def _keys(names: tuple[str, ...]) -> tuple[str, ...]:
    seen: dict[str, str] = {}
    for name in names:
        if (key := column_key(name)) in seen:
            raise UserError(f"the columns {seen[key]!r} and {name!r} have the same name; rename or remove one")
        remembering = ColumnKey(key)
        seen[remembering] = remembering.written = name
    return tuple(seen)


def canonical(row: dict[str, Any]) -> dict[str, Any]:
    """The row under canonical column names."""
    return dict(zip(_keys(tuple(row)), row.values(), strict=True))


def _named(table: Iterator[Record]) -> Rows:
    number, header = next(table, (1, []))
    with blame(f"line {number}"):
        keys = _keys(tuple(header))
    for number, cells in table:
        yield number, dict(zip(keys, cells, strict=True))


def _json(path: Path) -> Rows:
    # The content decides, since arrays get saved as .jsonl and JSON Lines as .json.
    if next(filter(str.strip, _lines(path, MAX_ARRAY)), "").lstrip().startswith("["):
        yield from _json_array(path)
        return
    for number, line in enumerate(_lines(path, MAX_ROW), 1):
        if line.isspace():
            continue
        try:
            value = _parse(line, _DECODER)
            # Walking every row would double the time, and few rows can fail the walk.
            if _SURROGATE_ESCAPE.search(line) or line.count("[") + line.count("{") > MAX_DEPTH:
                _measure(value)
            row = _row(value)
        except json.JSONDecodeError as error:
            cause = f"invalid JSON at column {min(error.pos + 1, len(line))} ({error.msg})"
            raise UserError(f"line {number}: {cause}; write one object on each line, or one array of them") from error
        except UserError as error:
            raise UserError(f"line {number}: {error}") from error
        yield number, row


def _json_array(path: Path) -> Rows:
    complaint = "a JSON array may hold {:,} characters; save larger data as JSON Lines"
    try:
        values = _parse(_whole(path, MAX_ARRAY, complaint), _ARRAY_DECODER)
    except json.JSONDecodeError as error:
        cause = f"invalid JSON at column {error.colno} ({error.msg})"
        raise UserError(f"line {error.lineno}: {cause}; write one array of objects, or one on each line") from error
    for number, value in enumerate(values, 1):
        with blame(f"record {number}"):
            if _measure(value) > MAX_ROW:
                raise UserError(f"longer than the limit of {MAX_ROW:,} characters")
            row = _row(value)
        yield number, row


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        raise UserError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is given twice")
    return result


def _object_or_error(pairs: list[tuple[str, Any]]) -> dict[str, Any] | UserError:
    """In an array the error takes the object's place, and `_measure` raises it once the record is known."""
    try:
        return _object(pairs)
    except UserError as error:
        return error


def _constant(name: str) -> float | None:
    return None if name == "NaN" else float(name)  # Python writes a table's missing values as NaN


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_constant=_constant)
_ARRAY_DECODER = json.JSONDecoder(object_pairs_hook=_object_or_error, parse_constant=_constant)


def _parse(text: str, decoder: json.JSONDecoder) -> Any:
    try:
        return decoder.decode(text)
    except json.JSONDecodeError:
        raise
    except ValueError:
        raise UserError("a number has too many digits; put quotes around it") from None
    except RecursionError:
        raise UserError(_TOO_DEEP) from None


def _measure(value: Any, depth: int = 1) -> int:
    """The characters that a JSON value holds. Refuses what later steps would crash on."""
    if isinstance(value, UserError):
        raise value
    if isinstance(value, str):
        if not value.isascii() and (half := _SURROGATE.search(value)):
            raise UserError(f"{half[0]!a} is a lone surrogate, half of a character; mend or remove it")
        return len(value)
    if not isinstance(value, list | dict):
        return 1
    if depth > MAX_DEPTH:
        raise UserError(_TOO_DEEP)
    return sum(_measure(part, depth + 1) for part in ([*value, *value.values()] if isinstance(value, dict) else value))


def _row(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UserError(f'a row must be a JSON object such as {{"text": "..."}}, not {json.dumps(value)[:40]}')
    return canonical(value)


def arrow_rows(batch: Any) -> list[dict[str, Any]]:
    """A record batch's rows, without the nulls that stand for absent keys in its nested values."""
    nested = [field.name for field in batch.schema if "struct" in str(field.type)]
    return [canonical(row | {name: without_nulls(row[name]) for name in nested}) for row in batch.to_pylist()]


def _parquet(path: Path) -> Rows:
    number = 0
    try:
        # Buffered reads keep a large row group out of memory.
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            for batch in file.iter_batches(batch_size=256, use_threads=False):
                for index in range(len(batch) if batch.nbytes > MAX_ROW else 0):
                    if batch.slice(index, 1).nbytes > MAX_ROW:
                        raise UserError(f"record {number + index + 1}: larger than the limit of {MAX_ROW:,} bytes")
                yield from enumerate(arrow_rows(batch), number + 1)
                number += len(batch)
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise UserError(f"broken Parquet file after {number:,} records ({error})") from error
