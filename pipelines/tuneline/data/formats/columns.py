"""Which of a table's columns fill a format's roles, and which are left over."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from tuneline.data.formats import cells, messages
from tuneline.data.formats.cells import Dropped, column_key
from tuneline.data.formats.labels import labels_across
from tuneline.data.formats.rows import Row, RowFormat
from tuneline.errors import UserError, unknown
from tuneline.recipe.sections import Columns, as_list

Found = dict[str, list[str]]  # role: the columns, or dotted paths into them, that fill it
_OTHER_NAMES = {
    "text": ("sentence", "sentence1", "premise"),
    "text_pair": ("sentence2", "hypothesis"),
    "label": ("labels",),
    "score": ("similarity_score", "target"),
    "document": ("text", "article", "dialogue"),
    "summary": ("highlights",),
    "tags": ("ner_tags",),
    "output": ("response",),
    "input": ("context",),
    "completion": ("response",),
    "messages": ("conversations", "conversation", "input.messages"),
    "chosen": ("preferred_output",),
    "rejected": ("non_preferred_output",),
    "system": ("system_prompt",),
    "tools": ("functions", "input.tools"),
    "reasoning": ("reasoning_content", "thinking"),
    "weight": ("sample_weight", "loss_weight"),
    "mask": ("loss_mask", "completion_mask", "assistant_masks", "weights"),
    "image": messages.MEDIA,
}
_VERDICT_NAMES = ("label", "kto_tag", "desirable", "thumbs_up", "rating", "feedback")
_MESSAGE_ROLES = ("messages", "history", "prompt", "completion", "output", "chosen", "rejected")
_ABSENT = sentinel("_ABSENT")


class NoFormat(UserError):
    """The table lacks the columns that the stage needs."""


def roles(formats: Sequence[RowFormat]) -> list[str]:
    return list(dict.fromkeys(role for form in formats for role in form.needs + form.may_have))


def column_names(formats: Sequence[RowFormat], mapping: Columns) -> list[str]:
    """The names by which a file's header is known."""
    wanted = roles(formats)
    for role in mapping:
        if role not in wanted:
            raise UserError(f"columns: {unknown('role', role, wanted)}")
    telling = [role for role in wanted if any(role in form.needs for form in formats) or role in ("input", "system")]
    telling += ["text_pair"] * ("text_pair" in wanted)
    own = [name for role in mapping for name in _mapped(mapping, role)]
    return [*telling, *(name for role in telling for name in _OTHER_NAMES.get(role, ())), *own, *map(_root, own)]


def _mapped(mapping: Columns, role: str) -> list[str]:
    return [column_key(name) for name in as_list(mapping.get(role) or [])]


def _root(name: str) -> str:
    return name.partition(".")[0]


def has_column(row: Row, name: str) -> bool:
    with suppress(UserError):
        return _reach(row, column_key(name)) is not _ABSENT
    return False


def _reach(row: Row, name: str) -> Any:
    """A column whose own name has dots comes first."""
    if name in row or "." not in name:
        return row.get(name, _ABSENT)
    value: Any = row
    for step in name.split("."):
        value = cells.unpacked(value)
        keys = range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ()
        value = next((value[key] for key in keys if column_key(str(key)) == step), _ABSENT)
    return value


def cell(row: Row, names: Sequence[str]) -> Any:
    """The texts of several columns are joined, with a blank line between."""
    if len(names) == 1 and names[0] in row:
        return row[names[0]]
    values = [None if (value := _reach(row, name)) is _ABSENT else value for name in names]
    return values[0] if len(values) == 1 else "\n\n".join(filter(str.strip, map(cells.text, values)))


def find_columns(wanted: Sequence[str], first: Row, mapping: Columns) -> Found:
    """For the roles that a table with this first row can fill. `mapping` is the user's own; None turns a role off."""
    found = {role: _mapped(mapping, role) for role in mapping}
    found = {role: names for role, names in found.items() if names and all(has_column(first, n) for n in names)}
    for role in (role for role in wanted if role not in found and mapping.get(role, "") is not None):
        names = [role, *_OTHER_NAMES.get(role, ())]
        if role == "messages" and not {"chosen", "completion", "response", "output"} & first.keys():
            names += [column for column, value in first.items() if value and messages.holds_messages(value)]
        # `response` may fill roles of two formats. A column that the user has given a role fills no other.
        taken = [name for other in mapping for name in found.get(other, ())]
        if free := [name for name in names if has_column(first, name) and name not in taken]:
            found[role] = free[:1]
    return found


class Converter:
    """Turns a table's rows into the form that `formats` give. `unused` names what it has passed over so far.

    `scan` gives the rows that decide what a number in the label's column means.
    """

    def __init__(
        self,
        formats: Sequence[RowFormat],
        first: Row,
        class_names: Mapping[str, list[str]],
        mapping: Columns,
        scan: Callable[[], Iterable[Row]] = tuple,
    ) -> None:
        found = find_columns(roles(formats), first, mapping)
        self.form, self._scan = _best_format(formats, found, first, mapping), scan
        self.columns = {role: found[role] for role in self.form.needs + self.form.may_have if role in found}
        if "label" in self.form.may_have and mapping.get("label", "") is not None:
            self.columns.pop("label", None)
            names = _mapped(mapping, "label") or [name for name in _VERDICT_NAMES if name in first]
            self.columns |= next(({"label": [name]} for name in names if self._holds_verdicts(first, name)), {})
        labelled = self.columns.get("label") or self.columns.get("tags") or [""]
        self.class_names = class_names.get(labelled[0], [])
        self.unused = dict.fromkeys(_left_over(first, [name for names in self.columns.values() for name in names]))
        if self.form.keeps == "all":
            self.unused = {}
        self._message_roles = [role for role in self.columns if role in _MESSAGE_ROLES]
        self._minus_one_is_missing = cache(self._has_other_labels)

    def __call__(self, stored: Row) -> Row:
        given = {role: cell(stored, names) for role, names in self.columns.items()}
        if len(names := self.columns.get("label", ())) > 1:
            given["label"] = labels_across({name: cell(stored, [name]) for name in names})
        row = self.form.convert(given | {"class_names": self.class_names})
        if row.get("label") == "-1" and self._minus_one_is_missing():
            raise Dropped("empty label")
        for role in self._message_roles:
            if given[role] and messages.holds_messages(given[role]):
                fields = messages.unused_fields(given[role])
                self.unused |= {f"{self.columns[role][0]}.{name}": None for name in fields}
        if self.form.keeps != "nothing":
            answer = (
                {"answer": None if cells.is_blank(given["answer"]) else given["answer"]} if "answer" in given else {}
            )
            row["columns"] = (stored if self.form.keeps == "all" else {}) | answer
        return row

    def _values(self, names: Sequence[str]) -> Iterable[Any]:
        return (value for row in self._scan() if not cells.is_blank(value := cell(row, names)))

    def _holds_verdicts(self, first: Row, name: str) -> bool:
        """Thumbs up and down, and not classes or scores."""
        is_verdict = cells.is_blank(value := cell(first, [name])) or cells.verdict(value) is not None
        return is_verdict and all(cells.verdict(value) is not None for value in self._values([name]))

    def _has_other_labels(self) -> bool:
        """-1 is a class on a scale around 0. Beside classes 0, 1, 2, or if train has none, it is no label."""
        labels = set(map(cells.spelling, self._values(self.columns["label"])))
        is_scale = labels <= {"-1", "0", "1"} or any(name[0] == "-" for name in labels - {"-1"})
        return bool(labels) and not (is_scale and "-1" in labels)


def _best_format(formats: Sequence[RowFormat], found: Found, first: Row, mapping: Columns) -> RowFormat:
    """The first that fits, of those that have the most of the roles that the user has named."""
    if not (fitting := [form for form in formats if found.keys() >= set(form.needs)]):
        least = [form for form in formats if not any({*other.needs} < {*form.needs} for other in formats)]
        wanted = "; or ".join(" and ".join(form.needs) for form in least)
        raise NoFormat(
            f"found the columns {', '.join(first) or '(none)'}, but the stage needs: {wanted}. "
            "Name yours with `columns: {ROLE: COLUMN}` under `data`; for `evaluate`, `--set data.columns.ROLE=COLUMN`."
        )
    named = {role for role in mapping if mapping[role]}
    return max(fitting, key=lambda form: len(named & {*form.needs, *form.may_have}))


def _left_over(row: Row, used: Sequence[str], prefix: str = "") -> Iterable[str]:
    for key, value in row.items():
        if (name := prefix + column_key(key)) in used:
            continue
        if not any(path.startswith(f"{name}.") for path in used):
            yield name
        elif isinstance(inner := cells.unpacked(value), dict):
            yield from _left_over(inner, used, f"{name}.")
