"""The labels that a cell holds, and one numbering of them for all splits, matched by name."""

import ast
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from tuneline.data.formats import cells
from tuneline.data.formats.cells import Dropped, spelling
from tuneline.errors import UserError

_SEPARATORS = (";", "|", "\n", ",")
_LIST = re.compile(r"""\[\s*(["'\d].*)?\]""", re.DOTALL)


def labels_in(value: Any, class_names: Sequence[str] | None, separator: str | None) -> list[str]:
    """A list may be written out, as JSON or as pandas saves it. An empty one means that no label applies.

    With None for a `separator`, a text is one label whatever it looks like.
    """
    if separator is not None and isinstance(value, str) and _LIST.fullmatch(written := value.strip()):
        with suppress(ValueError, SyntaxError, RecursionError):
            value = ast.literal_eval(
                re.sub(r"""(?<=['"\d])\s+(?=['"\d])(?=(?:[^'"]|'[^']*'|"[^"]*")*$)""", ",", written)
            )
    if not isinstance(value, list):
        parts = value.split(separator) if separator and isinstance(value, str) else [value]
        value = [part for part in parts if cells.text(part).strip()] or parts[:1]
    elif _is_multi_hot([spelling(part) for part in value], bool(class_names)):
        raise UserError("the label is a list of 0s and 1s; list the labels that apply, or give each its own column")
    return sorted({cells.label(part, class_names) for part in value})


def _is_multi_hot(values: list[str], are_named: bool) -> bool:
    """[0, 1] can be two labels, but beside it such data has [1, 0]."""
    can_be_labels = len(values) < 2 or values == ["0", "1"] or (are_named and values == ["1", "0"])
    return set(values) <= {"0", "1"} and not can_be_labels


def labels_across(columns: Mapping[str, Any]) -> list[str]:
    """Of a row with several columns for its labels. Each says yes or no to its own name, or holds a label."""
    filled = {name: value for name, value in columns.items() if not cells.is_blank(value)}
    if not filled:
        raise Dropped("empty label")
    verdicts = {
        name: cells.verdict(value) or cells.text(value).strip().lower() == "x" for name, value in filled.items()
    }
    return [name if verdicts[name] else value for name, value in filled.items() if cells.verdict(value) is not False]


def separator_of(labels: Collection[str], known: Collection[str] = (), surely: bool = False) -> str:
    """What stands between several labels in one cell, if these distinct cells show that; `surely` some hold several.

    `billing;bug` holds two if one of them is found in another cell too. A comma is also a part of names such as
    `Paris, France`, so there half of the parts must stand alone somewhere, or among the `known` labels.
    """
    for separator in _SEPARATORS:
        lists = [{part.strip() for part in label.split(separator)} - {""} for label in labels if label not in known]
        parts = {part for each in lists if len(each) > 1 for part in each}
        alone = parts & {*known, *labels}
        shared = parts & {part for part, count in Counter(part for each in lists for part in each).items() if count > 1}
        if parts and (surely or (2 * len(alone) >= len(parts) if separator == "," else alone or shared)):
            return separator
    return ""


def look_like_scores(counts: Mapping[str, int]) -> bool:
    """Numbers, of which several are fractions, or of which most come only once."""
    if not all(re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?", label) for label in counts):
        return False
    return sum("." in label for label in counts) >= 3 or len(counts) > max(20, sum(counts.values()) / 2)


def ordered_labels(seen: Iterable[str], declared: Sequence[str]) -> list[str]:
    """The labels in use: in the order that the data set declares, then in natural order, with 2 before 10."""

    def natural(label: str) -> tuple[list[str], str]:
        return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", label)], label

    rest = set(seen)
    return [label for label in dict.fromkeys(declared) if label in rest] + sorted(rest - set(declared), key=natural)


def match_labels(labels: Sequence[str], declared: Sequence[str], model_labels: Sequence[str]) -> dict[str, int]:
    """The model's output for each of the data's labels.

    Names are matched as they are, then in any case, then as abbreviations (`neg`, `NEGATIVE`). Only where one side has
    no names, just numbers or `LABEL_0`, are they matched by number.
    """
    numbered = all(name == f"LABEL_{index}" for index, name in enumerate(model_labels))
    rules = [
        lambda label, name, index: label == name,
        lambda label, name, index: label == spelling(name),
        lambda label, name, index: label.casefold() == name.casefold(),
        lambda label, name, index: label.isalpha() and len(label) > 2 and name.casefold().startswith(label.casefold()),
        lambda label, name, index: label == str(index) and not any(map(str.isdigit, model_labels)),
        lambda label, name, index: numbered and label in declared and declared.index(label) == index,
    ]
    for rule in rules:
        matches = {label: [i for i, name in enumerate(model_labels) if rule(label, name, i)] for label in labels}
        if all(len(found) == 1 for found in matches.values()) and len({*map(tuple, matches.values())}) == len(labels):
            return {label: index for label, (index,) in matches.items()}
    strangers = [label for label in labels if label not in model_labels]
    raise UserError(f"the model has no label {', '.join(map(repr, strangers[:10]))}; it has: {', '.join(model_labels)}")
