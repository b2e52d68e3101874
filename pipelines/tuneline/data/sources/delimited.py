"""Choose the delimiter, header row and quoting of a CSV or TSV file. The `csv` module does the parsing."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

from tuneline.errors import UserError

Record = tuple[int, list[str]]  # the line on which it starts, and its cells
Lines = Callable[[], Iterator[str]]  # reads the file from its start
Known = Callable[[str], bool]  # whether the caller expects a column of this name

MAX_ROW = 16 * 2**20  # characters
HEAD_LINES = 100  # the header lies among these
_SHORT_TITLE = 3  # lines
_NO_DELIMITER = "\x1f"  # csv insists on one, and no text holds this
_QUOTED = re.compile(r'"((?:[^"]++|"")*+)"')


@dataclass(frozen=True)
class Layout:
    delimiter: str
    line: int  # of the header
    header: list[str]  # up to its last name
    needed: int  # a row may leave off its last cells, but none of an expected column
    quoted: bool = True
    spaced: bool = False  # typed as `a, b`


def read_table(lines: Lines, usual: str, known: Known) -> Iterator[Record]:
    """Yield the column names, then each row with exactly one cell for each name."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW + 1))
    if (layout := _find_layout(_head(lines()), usual, known)) is None:
        return
    if layout.delimiter == "\t":
        layout = replace(layout, quoted=_is_quoted(lines, layout))
    # A column without a name is a margin, or the index that pandas writes.
    named = [index for index, name in enumerate(layout.header) if name.strip()]
    yield layout.line, [layout.header[index] for index in named]
    for number, cells in _rows(lines(), layout):
        yield number, [cells[index] for index in named]


def _head(lines: Iterator[str]) -> list[str]:
    head, size = [], 0
    for line in islice(lines, HEAD_LINES):
        head.append(line)
        if (size := size + len(line)) > MAX_ROW // 16:
            break
    return head


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _sample(head: list[str], delimiter: str) -> list[Record]:
    """The first records that are not empty. Lenient, since the delimiter is only a guess."""
    reader, records, start = csv.reader(head, delimiter=delimiter), [], 1
    try:
        for cells in reader:
            if _filled(cells):
                records.append((start, cells))
            start = reader.line_num + 1
    except csv.Error:  # the real reading reports it, with its line
        pass
    return records


def _find_layout(head: list[str], usual: str, known: Known) -> Layout | None:
    delimiters = list(dict.fromkeys([usual, ",", ";", "\t", "|"]))
    if head and (hint := re.fullmatch(r'"?sep=([^"\n])"?[,;\t]*\n?', head[0], re.IGNORECASE)):
        delimiters, head = [hint[1]], ["\n", *head[1:]]
    samples = {delimiter: records for delimiter in delimiters if (records := _sample(head, delimiter))}
    if not samples:
        if len(head) == HEAD_LINES:
            raise UserError(f"no header in the first {HEAD_LINES} lines")
        return None
    delimiter, index = find_header(samples, known) or _guess_header(samples)
    records = samples[delimiter][index:]
    line, header = records[0]
    body = [cells for _, cells in records[1:]]
    spaced = len(header) > 1 and all(cell[:1] == " " for _, cells in records for cell in cells[1:2])
    if len(header) == 1 and delimiter != "\t" and not _is_table(body):
        delimiter = _NO_DELIMITER  # so commas in a lone column need no quotes, as in a sheet saved with semicolons
    if spaced:
        header = next(csv.reader(head[line - 1 :], delimiter=delimiter, skipinitialspace=True))
    width = max((index + 1 for index, name in enumerate(header) if name.strip()), default=0)
    needed = max((index + 1 for index, name in enumerate(header) if known(name)), default=0)
    return Layout(delimiter, line, header[:width], needed, spaced=spaced)


def find_header(samples: dict[str, list[Record]], known: Known) -> tuple[str, int] | None:
    """The delimiter and index of the record that best names expected columns; the earliest of equals."""
    ranks = {}
    for delimiter, records in samples.items():
        filled = [_filled(cells) for _, cells in records]
        for index, (line, cells) in enumerate(records):
            if not (names := len({cell for cell in cells if known(cell.strip(' "'))})):
                continue
            below = [row for _, row in records[index + 1 :]]
            fits = 2 * sum(len(row) > 1 and not _filled(row[len(cells) :]) for row in below) > len(below)
            # Texts hold words such as "input" too, so a header further down needs a title above and rows below.
            above = max(filled[:index], default=0)
            short = index <= _SHORT_TITLE
            if filled[index] == 1:
                likely = short and above <= 1
            else:
                apart = short and line > records[index - 1][0] + 1
                likely = index == 0 or (fits and (names > 1 or above < filled[index] or apart))
            if likely or names > 1:
                ranks[delimiter, index] = (likely, names, fits and filled[index] > 1, -line)
    return max(ranks, key=ranks.__getitem__, default=None)


def _guess_header(samples: dict[str, list[Record]]) -> tuple[str, int]:
    """With no name to go by: the delimiter that splits most records alike, and the first such record."""
    ranks = {}
    for delimiter, records in samples.items():
        [(width, count)] = Counter(len(cells) for _, cells in records).most_common(1)
        full = (index for index, (_, cells) in enumerate(records) if len(cells) == width and _filled(cells) > 1)
        ranks[delimiter, next(full, 0)] = count / len(records) if width > 1 else 0
    return max(ranks, key=ranks.__getitem__)


def _is_table(rows: list[list[str]]) -> bool:
    """Whether the rows under a lone name all split alike, and not at the commas of prose."""
    alike = len({len(cells) for cells in rows}) == 1 and len(rows[0]) > 1
    return alike and not any(cells[-1].startswith(" ") for cells in rows)


def _records(lines: Iterable[str], layout: Layout) -> Iterator[Record]:
    """The records from the header on."""
    start, size = layout.line, 0

    def bounded() -> Iterator[str]:
        nonlocal size
        for line in islice(lines, layout.line - 1, None):
            if (size := size + len(line)) > MAX_ROW:
                raise UserError(f"line {start}: longer than the limit of {MAX_ROW:,} characters; is a quote unclosed?")
            yield line

    reader = csv.reader(
        bounded(),
        delimiter=layout.delimiter,
        quoting=csv.QUOTE_MINIMAL if layout.quoted else csv.QUOTE_NONE,
        skipinitialspace=layout.spaced,
        strict=True,
    )
    try:
        for cells in reader:
            yield start, cells
            start, size = layout.line + reader.line_num, 0
    except csv.Error as error:
        cause = "a quote is never closed" if "end of data" in str(error) else "a quote is unclosed or text follows it"
        raise UserError(
            f'line {start}: {cause}; put quotes around the whole cell and write each " in it as ""'
        ) from error


def _rows(lines: Iterable[str], layout: Layout) -> Iterator[Record]:
    width = len(layout.header)
    for number, cells in islice(_records(lines, layout), 1, None):
        if not any(map(str.strip, cells)) or (cells == ["```"] and layout.line > 1):  # the end of a pasted code block
            continue
        if len(cells) != width:
            if len(cells) < layout.needed or _filled(cells[width:]):
                amount = "more" if len(cells) > width else "fewer"
                raise UserError(
                    f"line {number}: {amount} cells ({len(cells)}) than the header on line {layout.line} has columns "
                    f"({width}); put quotes around a cell that holds the delimiter or a line break"
                )
            cells = cells[:width] + [""] * (width - len(cells))
        if width > 1 and cells == layout.header:
            raise UserError(f"line {number}: the header appears again; remove this line")
        yield number, cells


def _is_quoted(lines: Lines, layout: Layout) -> bool:
    """Whether quotes in a TSV file enclose cells or are text. Both are common, and only the whole file tells."""
    if not any(line[0] == '"' or '\t"' in line for line in lines()):
        return True
    plain = replace(layout, quoted=False)
    if next(_records(lines(), plain))[1][: len(layout.header)] != layout.header:
        return True
    for _, cells in _records(lines(), plain):
        if 0 < len(cells) < len(layout.header) and cells[-1].startswith('"') and not _QUOTED.fullmatch(cells[-1]):
            return True  # a row that stops short inside a quote goes on in the next line
    escapes, excel = False, True  # Excel quotes exactly the cells that hold a comma or a quote
    try:
        for _, cells in _rows(lines(), plain):
            for cell in cells:
                inner = _QUOTED.fullmatch(cell)
                escapes = escapes or bool(inner and '""' in inner[1])
                excel = excel and ("," in cell if inner else "," not in cell and '"' not in cell)
    except UserError:
        return True
    swallowed = None
    try:
        for number, cells in _rows(lines(), layout):
            if swallowed is None and any("\n" in cell for cell in cells):
                swallowed = number
    except UserError:
        return False
    if swallowed and not escapes:
        raise UserError(
            f"line {swallowed}: cannot tell whether the quote here is text or opens a cell of several lines; "
            "if it opens a cell, put quotes around the column names too; otherwise save the file as CSV or JSON Lines"
        )
    return escapes or excel
