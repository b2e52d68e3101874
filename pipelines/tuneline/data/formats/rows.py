"""The formats of rows. Each converts the cells of its roles into the one form that a stage works on.

CONVERSATIONS      {messages} or {prompt, completion} or {text}
PREFERENCES        {prompt, chosen, rejected}; the prompt is a string or messages, a reply a string or a message
RATED_REPLIES      the same, or {prompt, completion, label}, with a label of "true" or "false"
PROMPTS            {prompt}, with a completion if the row has one
LABELLED_TEXTS     {text, label}, with text_pair if there is one; or with `labels`, if it has not just one
SCORED_TEXTS       {text, score}, likewise
TAGGED_WORDS       {tokens, tags}
TRANSLATIONS       {source_text, target_text}
SUMMARIES          the same
ANY_TEXT           {text}

The first four may also have tools, chat_template_kwargs, weight, and beside a string prompt, system.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from tuneline.data.formats import cells, conversations
from tuneline.data.formats.cells import Dropped, text
from tuneline.data.formats.conversations import CONTEXT_ROLES
from tuneline.data.formats.labels import labels_in
from tuneline.data.formats.messages import texts_of
from tuneline.errors import UserError

Row = dict[str, Any]
_NO_SCORE = ("", "nan", "na", "n/a", "#n/a", "null", "none", "-")
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?", re.IGNORECASE)
_NOT_TEXTS: tuple[str, ...] = (
    "label",
    "tags",
    "tools",
    "chat_template_kwargs",
    "weight",
    "margin",
    "columns",
    "origin",
)
_NOT_TEXTS += ("labels", "score")


@dataclass(frozen=True)
class RowFormat:
    needs: tuple[str, ...]
    convert: Callable[[Row], Row]
    may_have: tuple[str, ...] = ()
    keeps: Literal["nothing", "answer", "all"] = "nothing"  # of the row's cells, as they are, under `columns`
    variant: str | None = ""  # whatever else `convert` depends on, for the cache

    @classmethod
    def of_texts(cls, *roles: str) -> RowFormat:
        """Columns that each hold a text. A row with a blank one is dropped."""
        return cls(roles, lambda row: {role: text(row[role], "text") for role in roles})


def for_rewards(formats: Sequence[RowFormat], every_column: bool) -> list[RowFormat]:
    """The same formats, whose rows also have the `columns` that rewards may read, and their `origin`."""
    keeps: Any = "all" if every_column else "answer"
    return [replace(form, may_have=(*form.may_have, "answer"), keeps=keeps) for form in formats]


def _texts(row: Row) -> Row:
    return {role: text(row[role], "text") for role in ("text", "text_pair") if role in row}


def _labelled(separator: str | None, row: Row) -> Row:
    texts, labels = _texts(row), labels_in(row["label"], row.get("class_names"), separator)
    return texts | ({"label": labels[0]} if len(labels) == 1 else {"labels": labels})


def labelled_texts(separator: str | None = "") -> tuple[RowFormat]:
    """The `separator` is that of `labels_in`."""
    return (RowFormat(("text", "label"), partial(_labelled, separator), ("text_pair",), variant=separator),)


def _scored(role: str, row: Row) -> Row:
    if cells.is_blank(row[role]) or str(row[role]).strip().lower() in _NO_SCORE:
        raise Dropped("empty label")
    if _TOTAL.fullmatch(text(row["text"]).strip()):  # its score would outweigh all the others
        raise Dropped("a sheet's total")
    try:
        return _texts(row) | {"score": cells.number(row[role], "score")}
    except UserError as error:
        raise UserError(f"{error}. If these are classes, use `kind: classification`.") from None


def _summarized(row: Row) -> Row:
    return {"source_text": text(row["document"], "text"), "target_text": text(row["summary"], "text")}


def _tagged(row: Row) -> Row:
    tokens, tags = cells.words(row["tokens"]), cells.items(row["tags"])
    if len(tokens) != len(tags):
        raise UserError(f"{len(tokens)} tokens but {len(tags)} tags")
    if not tokens:
        raise Dropped("empty text")
    return {"tokens": tokens, "tags": [cells.label(tag, row.get("class_names")) for tag in tags]}


def texts_in(row: Row) -> list[str]:
    """Every text in a row of any kind."""
    found = []
    for role, value in row.items():
        if role == "tokens":
            found.append(" ".join(value))
        elif isinstance(value, str):
            found += [] if role in _NOT_TEXTS else [value]
        elif role not in _NOT_TEXTS:
            found += [part for message in ([value] if isinstance(value, dict) else value) for part in texts_of(message)]
    return found


def prompt_of(row: Row, turns: int | None = 1) -> str:
    """What rows must share to count as the same question: the input, or so many of a conversation's user turns."""
    first = next(iter(row.values()))
    if isinstance(first, list) and isinstance(first[0], dict):
        return "\n".join([turn["content"] for turn in first if turn["role"] == "user"][:turns]).strip()
    return "\n".join(texts_in(row)[: 2 if "text_pair" in row else 1]).strip()


def _as_text(form: RowFormat) -> RowFormat:
    texts = tuple(role for role in form.may_have if role not in (*_NOT_TEXTS, "mask", "image"))
    return RowFormat(form.needs, lambda row: {"text": "\n".join(texts_in(form.convert(row)))}, texts)


_TEXT = RowFormat.of_texts("text")
_CHATS = (
    RowFormat(("messages", "chosen"), conversations.completion, CONTEXT_ROLES),
    RowFormat(("messages",), conversations.conversation, CONTEXT_ROLES),
    RowFormat(("instruction", "output"), conversations.alpaca, ("input", "reasoning", *CONTEXT_ROLES)),
    RowFormat(("prompt", "completion"), conversations.completion, ("reasoning", *CONTEXT_ROLES)),
    RowFormat(("prompt", "chosen"), conversations.completion, CONTEXT_ROLES),
    RowFormat(("instruction", "chosen"), conversations.completion, ("input", *CONTEXT_ROLES)),
    RowFormat(("chosen",), conversations.completion, CONTEXT_ROLES),
)
_WORDS = RowFormat(("tokens",), lambda row: {"text": text(" ".join(cells.words(row["tokens"])), "text")})

CONVERSATIONS = (*_CHATS, _TEXT)
PREFERENCES = (
    RowFormat(("prompt", "chosen", "rejected"), conversations.pair, CONTEXT_ROLES),
    RowFormat(("messages", "chosen", "rejected"), conversations.pair, CONTEXT_ROLES),
    RowFormat(("instruction", "chosen", "rejected"), conversations.pair, ("input", *CONTEXT_ROLES)),
    RowFormat(("chosen", "rejected"), conversations.pair, CONTEXT_ROLES),
)
PAIRS_WITH_MARGINS = tuple(
    RowFormat(form.needs, conversations.pair_with_margin, (*form.may_have, "margin")) for form in PREFERENCES
)
RATED_REPLIES = (
    *PREFERENCES,
    *(RowFormat(form.needs, partial(conversations.rated, form.convert), form.may_have) for form in _CHATS[1:4]),
)
PROMPTS = (
    RowFormat(("prompt",), conversations.prompt, ("completion", *CONTEXT_ROLES)),
    RowFormat(("messages",), conversations.prompt, CONTEXT_ROLES),
    RowFormat(("instruction",), conversations.prompt, ("input", "output", *CONTEXT_ROLES)),
    RowFormat(("chosen",), conversations.prompt, CONTEXT_ROLES),
)
LABELLED_TEXTS = labelled_texts()
SCORED_TEXTS = tuple(RowFormat(("text", role), partial(_scored, role), ("text_pair",)) for role in ("label", "score"))
TAGGED_WORDS = (RowFormat(("tokens", "tags"), _tagged),)
TRANSLATIONS = (RowFormat.of_texts("source_text", "target_text"),)
SUMMARIES = (RowFormat(("document", "summary"), _summarized), *TRANSLATIONS)
ANY_TEXT = (_TEXT, _WORDS, *map(_as_text, (*TRANSLATIONS, *_CHATS)))
