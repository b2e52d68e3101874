"""The texts that a command is given, as arguments or in a file."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from tuneline.data.formats import cells
from tuneline.data.formats.columns import cell, column_names, find_columns, has_column
from tuneline.data.formats.rows import Row, RowFormat
from tuneline.data.sources.files import read_rows
from tuneline.data.sources.refs import require
from tuneline.errors import UserError, blame
from tuneline.recipe.sections import Columns

Texts = str | Iterable[str | tuple[str, str]]


def read_inputs(
    texts: Texts,
    file: str | Path | None,
    column: str | None = None,
    roles: Sequence[str] = ("text",),
    trained_on: Columns | None = None,
) -> Iterator[Row]:
    """Rows with `text`, and with `text_pair` or `tokens` if `roles` has them. The text is in the first role found.

    `trained_on` is the `columns` of the model's stage, which count where the file has them.
    """
    if file is None:
        return map(_given, [texts] if isinstance(texts, str) else texts)
    if texts:
        raise UserError("give texts or --input, not both")
    path = Path(file).expanduser().absolute()
    require(path)
    mapping = {role: name for role, name in (trained_on or {}).items() if role in roles}
    return _rows(path, list(roles), mapping | ({roles[0]: column} if column else {}), column)


def _given(text: str | tuple[str, str]) -> Row:
    if isinstance(text, tuple | list):
        return dict(zip(("text", "text_pair"), map(cells.text, text), strict=True))
    return {"text": cells.text(text)}


def _rows(path: Path, roles: list[str], mapping: Columns, column: str | None) -> Iterator[Row]:
    for number, row in read_rows(path, column_names([RowFormat.of_texts(*roles)], mapping)):
        found = find_columns(roles, row, mapping)
        main = next((role for role in roles if role in found and role != "text_pair"), None)
        with blame(f"{path}, row {number}"):
            if main is None or (column and not has_column(row, column)):
                wanted = column or " or ".join(str(mapping.get(role) or role) for role in roles if role != "text_pair")
                raise UserError(f"found the columns {', '.join(row)}, but not {wanted}; name one with --column")
            value = cell(row, found[main])
            parsed: Row = {"tokens": cells.words(value)} if main == "tokens" else {"text": cells.text(value)}
            if "text_pair" in found:
                parsed["text_pair"] = cells.text(cell(row, found["text_pair"]))
        yield parsed
