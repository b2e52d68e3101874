"""Entity F1 for BIO tags, counted as the CoNLL script counts it."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from tuneline.evaluation.intervals import Scores, bootstrap


def are_bio(labels: Iterable[str]) -> bool:
    return all(re.fullmatch(r"O|[BI](-.+)?", label) for label in labels)


def entities(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """(type, start, end). An `I-` tag that continues nothing of its type starts an entity."""
    found: list[tuple[str, int, int]] = []
    for at, tag in enumerate(tags):
        if tag[0] == "I" and found and found[-1][0] == tag[2:] and found[-1][2] == at:
            found[-1] = (tag[2:], found[-1][1], at + 1)
        elif tag != "O":
            found.append((tag[2:], at, at + 1))
    return set(found)


def entity_f1(predicted: Sequence[Sequence[str]], true: Sequence[Sequence[str]]) -> Scores:
    pairs = zip(map(entities, predicted), map(entities, true), strict=True)
    table = np.array([(len(claimed & real), len(claimed) + len(real)) for claimed, real in pairs])
    return bootstrap(table, lambda sums: {"entity_f1": 2 * sums[0] / max(sums[1], 1)})
