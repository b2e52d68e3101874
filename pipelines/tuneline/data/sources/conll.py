"""CoNLL files: a word and its tags on each line, and a blank line after each sentence."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from tuneline.errors import UserError

_CONLL_U = ("id", "tokens", "lemma", "tags", "xpos", "feats", "head", "deprel", "deps", "misc")


def read_conll(lines: Iterable[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    """The word comes first and its tag last. Of CoNLL-U's ten columns, the tag is the part of speech."""
    width = 0
    for filled, group in groupby(enumerate(lines, 1), lambda line: bool(line[1].strip())):
        block = [(number, line) for number, line in group if filled and not line.startswith("-DOCSTART-")]
        width = width or next((max(len(_fields(line)), 2) for _, line in block if not line.startswith("# ")), 0)
        words = [(number, _fields(line)) for number, line in block if not _is_comment(line, width)]
        for number, fields in words:
            if len(fields) != width:
                raise UserError(
                    f"line {number}: expected {width} columns, as in a CoNLL file, with a word first and its tag last"
                )
        names = _CONLL_U if width == len(_CONLL_U) else ["tokens", *(f"column_{at}" for at in range(2, width)), "tags"]
        if kept := [fields for _, fields in words if names != _CONLL_U or fields[0].isdigit()]:  # not `1-2` or `1.1`
            yield words[0][0], dict(zip(names, map(list, zip(*kept, strict=True)), strict=True))


def _fields(line: str) -> list[str]:
    return [field.strip() for field in line.strip().split("\t" if "\t" in line.strip() else " ") if field]


def _is_comment(line: str, width: int) -> bool:
    """`#` can be a word too."""
    return line.startswith("# ") and (" = " in line or len(_fields(line)) != width)
