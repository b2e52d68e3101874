"""From a cell as it was stored to a text, a label or a list."""

import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any
from unicodedata import normalize

from tuneline.errors import UserError

# With a leading zero it is a code, and no number: `01` stays apart from `1`.
_NUMBER = re.compile(r"[-+−]?((0|[1-9][0-9]{0,20})(\.[0-9]{0,20}|,[0-9]{1,2})?|\.[0-9]{1,20})([eE][-+]?[0-9]{1,2})?")
_GROUPED = re.compile(r"[-+−]?[1-9]\d{0,2}(?P<mark>[,.\s])\d{3}((?P=mark)\d{3})*(?P<decimals>(?!(?P=mark))[.,]\d+)?")
_FULL_WIDTH = str.maketrans("０１２３４５６７８９．－", "0123456789.-")
_BLANKS: tuple[Any, ...] = ("", [], {}, "[]", "{}")
_VERDICTS = {
    **dict.fromkeys(("true", "1", "yes", "good", "up", "thumbs_up", "👍"), True),
    **dict.fromkeys(("false", "0", "-1", "no", "bad", "down", "thumbs_down", "👎"), False),
}


class Dropped(Exception):
    """A well-formed row that has nothing to teach. It is counted under this reason."""


class ColumnKey(str):
    """A column's canonical name, which remembers how it was `written`."""

    written: str


def column_key(name: str) -> str:
    """The canonical form of a column name: `Source Text` and `source-text` are both `source_text`."""
    return re.sub(r"[\s-]+", "_", normalize("NFC", name.strip().casefold()))


def is_blank(value: Any) -> bool:
    return value is None or value != value or value in _BLANKS


def text(value: Any, required: str | None = None) -> str:
    """The cell in NFC. A blank one drops its row if `required` says what it was meant to be."""
    if isinstance(value, (list, dict, bytes)):
        hint = "; a dotted name in `columns` reaches into it" * isinstance(value, dict)
        raise UserError(f"expected text, found a {type(value).__name__}{hint}")
    string = "" if value is None or value != value else normalize("NFC", str(value))
    if required and (not string or string.isspace()):
        raise Dropped(f"empty {required}")
    return string


def spelling(value: Any) -> str:
    """One for each value, whichever program wrote it: `1`, `1.0` and `+1` are `1`, and `TRUE` is `true`."""
    string = text(value).strip()
    if _NUMBER.fullmatch(digits := string.translate(_FULL_WIDTH)):
        return f"{Decimal(digits.replace(',', '.').replace('−', '-')).normalize() + 0:f}"
    return string.lower() if string.lower() in ("true", "false") else string


def label(value: Any, names: Sequence[str] | None) -> str:
    if isinstance(value, list):
        raise UserError("a label is a list, where one name was expected")
    name = text(spelling(value), "label")
    if names and not isinstance(value, str) and re.fullmatch(r"-?\d+", name):
        if int(name) < 0:
            raise Dropped("empty label")
        return text(spelling(names[int(name)]), "label")
    return name


def verdict(value: Any) -> bool | None:
    """True for a thumb up, False for a thumb down, and None for anything else."""
    return None if isinstance(value, list | dict) else _VERDICTS.get(spelling(value).lower().replace(" ", "_"))


def weight(value: Any) -> float:
    """1 if none is given."""
    if is_blank(value):
        return 1.0
    name = spelling(value)
    if not re.fullmatch(r"true|false|[0-9.]+", name) or name.count(".") > 1:
        raise UserError(f"a weight must be true, false or a number from 0 up, not {name[:40]!r}")
    return float(name == "true" if name.isalpha() else name)


def number(value: Any, what: str) -> float:
    """Thousands may be grouped, where that cannot be taken for a decimal mark: `1,200.5` but not `1,200`."""
    if isinstance(value, str) and (grouped := _GROUPED.fullmatch(value.strip())):
        mark = grouped["mark"]
        if mark.isspace() or grouped["decimals"] or value.count(mark) > 1:
            value = value.replace(mark, "").replace(",", ".")
    with suppress(ValueError):
        if math.isfinite(found := float(spelling(value))):
            return found
    raise UserError(f"a {what} must be a number, not {str(value)[:40]!r}")


def items(value: Any) -> list[Any]:
    """A list, which a spreadsheet cell can hold only as JSON or as words with spaces between."""
    value = unpacked(value, r"""\[["'\d].*\]$""")
    if isinstance(value, dict):
        raise UserError("expected a list, found a dict")
    return value if isinstance(value, list) else text(value).split()


def words(value: Any) -> list[str]:
    return list(map(text, items(value)))


def unpacked(value: Any, opening: str = r"\s*[\[{]") -> Any:
    """The value that a cell holds as JSON text, if it begins so."""
    if not isinstance(value, str) or not re.match(opening, value):
        return value
    try:
        return json.loads(value)
    except (json.JSONDecodeError, RecursionError) as error:
        raise UserError(f"the cell looks like a list or an object but is not valid JSON: {error}") from None


def without_nulls(value: Any, kept: Sequence[str] = ()) -> Any:
    """Arrow gives all objects of a column the same keys, so those that one of them lacked read as null."""
    if isinstance(value, dict):
        return {key: without_nulls(part, kept) for key, part in value.items() if part is not None or key in kept}
    return [without_nulls(part, kept) for part in value] if isinstance(value, list) else value
