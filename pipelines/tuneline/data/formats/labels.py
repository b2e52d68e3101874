"""One numbering of the labels for all splits, matched by name."""

import re
from collections.abc import Iterable, Sequence

from tuneline.data.formats.cells import spelling
from tuneline.errors import UserError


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
