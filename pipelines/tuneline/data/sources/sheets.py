"""The sheets of an Excel workbook, with each cell as the text that a CSV file saved from it would hold."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

lazy import openpyxl
lazy from openpyxl.utils.escape import unescape

from tuneline.data.sources.delimited import HEAD_LINES, Known, Record, find_header
from tuneline.errors import UserError

MAX_UNPACKED = 2**30  # bytes


@contextmanager
def _workbook(path: Path, values: bool = True) -> Iterator[Any]:
    """With each formula's last result, or else with the formulas."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(part.file_size for part in archive.infolist()) > MAX_UNPACKED:
                raise UserError(f"a workbook may hold {MAX_UNPACKED:,} bytes, unpacked; save larger data as CSV")
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions, which we do not read
            book = openpyxl.load_workbook(path, read_only=True, data_only=values)
        with closing(book):
            yield book
    except (zipfile.BadZipFile, KeyError, SyntaxError, ValueError, EOFError) as error:
        raise UserError(
            f"not a workbook that can be read ({error}); it may be damaged, have a password, or be of another type"
        ) from error


def sheets_in(path: Path, known: Known) -> dict[str, bool]:
    """For each sheet that is not empty, whether it is visible and has a header that the caller knows."""
    with _workbook(path) as book:
        heads = {sheet: list(islice(_records(sheet), HEAD_LINES)) for sheet in book.worksheets}
    return {
        sheet.title: sheet.sheet_state == "visible" and find_header({"": head}, known) is not None
        for sheet, head in heads.items()
        if head
    }


def only_sheet(path: Path, known: Known) -> str | None:
    sheets = sheets_in(path, known)
    if len(fitting := [name for name, fits in sheets.items() if fits]) > 1:
        raise UserError(f"the sheets {', '.join(fitting)} all have the columns; choose one with `name` under `data`")
    return next(iter(fitting or sheets), None)


def read_sheet(path: Path, name: str | None, known: Known) -> Iterator[Record]:
    """Yield the column names, then each row with exactly one cell for each name."""
    if (name := name or only_sheet(path, known)) is None:
        return
    with _workbook(path) as book, _workbook(path, values=False) as formulas:
        records = _records(book[name], formulas[name])
        head = list(islice(records, HEAD_LINES))
        _, index = find_header({"": head}, known) or ("", 0)
        line, header = head[index]
        named = [column for column, title in enumerate(header) if title.strip()]
        yield line, [header[column] for column in named]
        for number, cells in chain(head[index + 1 :], records):
            if len(named) > 1 and cells == header:
                raise UserError(f"row {number}: the header appears again; remove this row")
            yield number, [cells[column] if column < len(cells) else "" for column in named]


def _records(sheet: Any, formulas: Any = None) -> Iterator[Record]:
    """The rows that are not empty."""
    sheets = [sheet, formulas] if formulas else [sheet]
    for each in sheets:
        each.reset_dimensions()  # some programs store wrong ones
    for number, (cells, *written) in enumerate(zip(*(each.iter_rows() for each in sheets), strict=True), 1):
        for cell, source in zip(cells, *written, strict=True) if written else ():
            if source.data_type == "f" and cell.value is None and cell.data_type == "n":
                raise UserError(f"{source.coordinate}: a formula has no result yet; open and save the file in Excel")
        if any(map(str.strip, texts := list(map(_text, cells)))):
            yield number, texts


def _text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        width = len(cell.number_format) if re.fullmatch("0+", cell.number_format or "") else 0  # as for postcodes
        return (str(value) if isinstance(value, int) else f"{value:.15g}").zfill(width)
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else re.sub(r"\r\n?", "\n", unescape(str(value)))
