"""Predictions as a file. It is written aside and then renamed, and a text never becomes a formula in it."""

import csv
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from datetime import date
from pathlib import Path
from typing import Any

lazy import openpyxl
lazy import pyarrow as pa
lazy from openpyxl.cell import WriteOnlyCell
lazy from pyarrow import parquet

from tuneline import storage
from tuneline.data.formats.rows import Row
from tuneline.data.sources.refs import require
from tuneline.errors import UserError, blame

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")  # and what would read as its escape
_EXCEL_ROWS, _EXCEL_CHARACTERS, _EXCEL_INTEGER = 1_048_575, 32_767, 10**15


def output_path(output: str | Path, input: Any) -> Path:
    """Checked before any work is done."""
    path = Path(output).expanduser().resolve()
    if path.suffix.lower() not in _WRITERS or path.is_dir():
        raise UserError(f"--output must be a file that ends in {', '.join(_WRITERS)}")
    require(path.parent)
    if isinstance(input, str | Path) and path == Path(input).expanduser().resolve():
        raise UserError("--output is the input file, which would be lost; choose another name")
    return path


def write_rows(rows: Iterable[Row], path: Path) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        _WRITERS[path.suffix.lower()](rows, partial)
        storage.commit(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def json_line(row: Row) -> str:
    text = json.dumps(row, ensure_ascii=False, default=_as_json)
    # JSON allows these as they are, but they steer terminals, and some readers take them for line ends.
    return re.sub("[\x7f-\x9f\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", text)


def _as_json(value: Any) -> Any:
    return value.astype(float).round(7).tolist() if hasattr(value, "astype") else str(value)


def _json_lines(rows: Iterable[Row], path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(json_line(row) + "\n" for row in rows)


def _parquet(rows: Iterable[Row], path: Path) -> None:
    header, *lines = _grid(rows)
    columns = {}
    for at, name in enumerate(header):
        with blame(f"the column {name} has values of several types; write .jsonl", pa.ArrowException, OverflowError):
            columns[name] = pa.array([_cell(line[at]) if name == "candidates" else line[at] for line in lines])
    parquet.write_table(pa.table(columns), path)


def _csv(rows: Iterable[Row], path: Path) -> None:
    """With the mark by which Excel knows UTF-8."""

    def inert(value: Any) -> Any:
        is_formula = isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value)
        return f"'{value}" if is_formula else value

    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows(map(inert, line) for line in _grid(map(_flat, rows)))


def _xlsx(rows: Iterable[Row], path: Path) -> None:
    lines, book = _grid(_fitting_excel(map(_flat, rows))), openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("predictions")

    def as_cell(value: Any) -> Any:
        is_exact = isinstance(value, float | None) or (isinstance(value, int) and abs(value) < _EXCEL_INTEGER)
        if is_exact or (isinstance(value, date) and not getattr(value, "tzinfo", None)):
            return value
        cell = WriteOnlyCell(sheet, _for_xml(str(value)))
        cell.data_type = "s"
        return cell

    for line in lines:
        sheet.append(list(map(as_cell, line)))
    book.save(path)


def _for_xml(text: str) -> str:
    return _NOT_IN_XML.sub(lambda match: f"_x{ord(match[0]):04X}_", text)


def _fitting_excel(rows: Iterable[Row]) -> Iterator[Row]:
    for number, row in enumerate(rows, 1):
        if number > _EXCEL_ROWS or any(len(_for_xml(str(value))) > _EXCEL_CHARACTERS for value in row.values()):
            limits = f"{_EXCEL_ROWS:,} rows, and {_EXCEL_CHARACTERS:,} characters in a cell"
            raise UserError(f"row {number:,} does not fit: Excel takes {limits}. Write .csv instead.")
        yield row


def _cell(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else value


def _flat(row: Row) -> Row:
    """A cell for each label's probability. Labels are joined as `classification` reads them; other lists are JSON."""
    cells: Row = {}
    for name, value in row.items():
        if name == "probabilities" and isinstance(value, dict):
            cells |= {f"probability_{label}": probability for label, probability in value.items()}
        elif name == "prediction" and isinstance(value, list):
            cells[name] = (" " if "tokens" in row else "; ").join(map(str, value))
        else:
            cells[name] = _cell(value)
    return cells


def _grid(rows: Iterable[Row]) -> list[list[Any]]:
    """The names of all columns, and then each row. A column may first appear in the last one."""
    listed = list(rows)
    names = list(dict.fromkeys(name for row in listed for name in row))
    return [names, *([row.get(name) for name in names] for row in listed)]


_WRITERS: dict[str, Callable[[Iterable[Row], Path], None]] = {
    ".csv": _csv,
    ".xlsx": _xlsx,
    ".jsonl": _json_lines,
    ".parquet": _parquet,
}
