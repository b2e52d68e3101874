"""Where a tagger's words and entities stand in the text that it was given."""

from collections.abc import Sequence
from typing import Any
from unicodedata import combining, normalize

from tuneline.evaluation.entities import entities


def entities_in(text: str, words: Sequence[str], tags: Sequence[str]) -> list[dict[str, Any]]:
    """`text[start:end]` is an entity's own text."""
    spans, found = _spans(text, words), []
    for label, first, end in sorted(entities(tags), key=lambda entity: entity[1]):
        start, stop = spans[first][0], spans[end - 1][1]
        found.append({"label": label, "text": text[start:stop], "start": start, "end": stop})
    return found


def _spans(text: str, words: Sequence[str]) -> list[tuple[int, int]]:
    """The words may be normalised and joined by `_`, which keeps the number of their letters. So those are counted."""
    places = [at for at, character in enumerate(text) for _ in range(_letters(character))]
    spans, used, end = [], 0, 0
    for word in words:
        own, start = places[used : (used := used + _letters(word))], end
        if own:
            start, end = own[0], own[-1] + 1
        while end < len(text) and combining(text[end]):
            end += 1
        spans.append((start, end))
    return spans


def _letters(text: str) -> int:
    return sum(not (combining(part) or part.isspace() or part == "_") for part in normalize("NFD", text))
