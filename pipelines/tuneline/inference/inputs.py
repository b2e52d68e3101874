"""The texts that a command is given: as arguments, in a table or in a file."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tuneline.data.formats import cells
from tuneline.data.formats.columns import cell, column_names, find_columns, has_column
from tuneline.data.formats.rows import Row, RowFormat
from tuneline.data.sources.files import canonical, read_rows
from tuneline.data.sources.refs import require
from tuneline.errors import UserError, blame
from tuneline.recipe.sections import Columns
from tuneline.recipe.tables import is_table, plain, records

Texts = Any  # a string; strings or pairs of them; dicts, a DataFrame or a Dataset


class Input(NamedTuple):
    row: Row  # with `text`, and with `text_pair` or `tokens` if the model takes them
    columns: Row  # all that its table has, under the names that it has there
    used: Sequence[str] = ()  # those of them that `row` repeats


def read_inputs(
    texts: Texts,
    file: Any,
    column: str | None = None,
    roles: Sequence[str] = ("text",),
    trained_on: Columns | None = None,
) -> Iterator[Input]:
    """The text is in the first of `roles` that a table has.

    `trained_on` is the `columns` of the model's stage, which count where the table has them.
    """
    mapping = {role: name for role, name in (trained_on or {}).items() if role in roles}
    mapping |= {roles[0]: column} if column else {}
    if file is not None and not (isinstance(texts, tuple | list) and not texts):
        raise UserError("give texts or --input, not both")
    if isinstance(file, str | Path):
        require(path := Path(file).expanduser().absolute())
        rows = read_rows(path, column_names([RowFormat.of_texts(*roles)], mapping))
        return (_in_table(f"{path}, row {number}", row, roles, mapping, column) for number, row in rows)
    given = [texts] if isinstance(texts, str) else texts if file is None else file
    if isinstance(given, Mapping | bytes) or not isinstance(given, Iterable):
        hint = "; a file is given as `input`" * isinstance(given, Path)
        raise UserError(
            f"expected a text, a list of texts or dicts, a DataFrame or a Dataset, not {type(given).__name__}{hint}"
        )
    items = enumerate(records(given) if is_table(given) else map(plain, given), 1)
    return (
        _in_table(f"row {number}", canonical(item), roles, mapping, column)
        if isinstance(item, dict)
        else _alone(item, roles)
        for number, item in items
    )


def _as_given(value: Any) -> str:
    """Not yet normalised, so that offsets are those of the user's own string."""
    return value if isinstance(value, str) else cells.text(value)


def _alone(item: Any, roles: Sequence[str]) -> Input:
    row: Row
    if not isinstance(item, list):
        row = {"text": _as_given(item)}
    elif "tokens" in roles:
        row = {"tokens": cells.words(item)}
    elif "text_pair" in roles and len(item) == 2:
        row = {"text": _as_given(item[0]), "text_pair": _as_given(item[1])}
    else:
        raise UserError(f"expected a text{' or a pair of texts' * ('text_pair' in roles)}, found a list of {len(item)}")
    return Input(row, row, list(row))


def _in_table(where: str, stored: Row, roles: Sequence[str], mapping: Columns, column: str | None) -> Input:
    found = find_columns(roles, stored, mapping)
    main = next((role for role in roles if role in found and role != "text_pair"), None)
    with blame(where):
        if main is None or (column and not has_column(stored, column)):
            wanted = column or " or ".join(str(mapping.get(role) or role) for role in roles if role != "text_pair")
            raise UserError(f"found the columns {', '.join(stored)}, but not {wanted}; name one with --column")
        value = cell(stored, found[main])
        row: Row = {"tokens": cells.words(value)} if main == "tokens" else {"text": _as_given(value)}
        if "text_pair" in found:
            row["text_pair"] = _as_given(cell(stored, found["text_pair"]))
    written = {name: getattr(name, "written", name) for name in stored}
    whole = [names[0] for role, names in found.items() if role in (main, "text_pair") and len(names) == 1]
    return Input(
        row, {written[name]: plain(value) for name, value in stored.items()}, [written.get(name, "") for name in whole]
    )
