"""The formats of rows, recognised by their columns. Each converts a row into the one form that a stage works on.

CONVERSATIONS      {messages} or {prompt, completion} or {text}
PREFERENCES        {prompt, chosen, rejected}; the prompt is a string or messages, the replies are strings
LABELLED_TEXTS     {text, label}, with text_pair if there is one
TAGGED_WORDS       {tokens, tags}
TRANSLATIONS       {source_text, target_text}
ANY_TEXT           {text}
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tuneline.data.formats import cells
from tuneline.data.formats.cells import Dropped, Message, column_key, text
from tuneline.errors import UserError, unknown

Row = dict[str, Any]
_OTHER_NAMES = {
    "text": ("sentence", "sentence1", "premise"),
    "text_pair": ("sentence2", "hypothesis"),
    "label": ("labels",),
    "tags": ("ner_tags",),
    "output": ("response",),
    "input": ("context",),
    "completion": ("response",),
    "messages": ("conversations", "conversation"),
}


@dataclass(frozen=True)
class RowFormat:
    needs: tuple[str, ...]
    convert: Callable[[Row], Row]
    may_have: tuple[str, ...] = ()

    @classmethod
    def of_texts(cls, *roles: str) -> "RowFormat":
        """Columns that each hold a text. A row with a blank one is dropped."""
        return cls(roles, lambda row: {role: text(row[role], "text") for role in roles})


def _turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _with_system(row: Row, turns: list[Message]) -> list[Message]:
    system = text(row.get("system"))
    return [_turn("system", system), *turns] if system.strip() and turns[0]["role"] != "system" else turns


def _conversation(row: Row, turns: list[Message]) -> Row:
    roles = [turn["role"] for turn in turns]
    if "assistant" not in roles or "user" not in roles:
        raise Dropped("no reply" if "user" in roles else "empty prompt")
    turns = turns[: len(roles) - roles[::-1].index("assistant")]
    text(turns[-1]["content"], "reply")
    return {"messages": _with_system(row, turns)}


def _alpaca(row: Row) -> Row:
    question = "\n\n".join(filter(str.strip, [text(row["instruction"], "prompt"), text(row.get("input"))]))
    return _conversation(row, [_turn("user", question), _turn("assistant", text(row["output"]))])


def _exchange(row: Row, reply_role: str) -> str | list[Message]:
    """The whole conversation that a prompt and a reply make, or just the reply if both are plain strings."""
    reply = cells.text_or_messages(row[reply_role], "reply")
    if isinstance(reply, list) and any(turn["role"] == "user" for turn in reply):
        return reply  # it repeats the prompt
    if "prompt" not in row:
        return cells.transcript(reply) if isinstance(reply, str) else reply
    prompt = cells.text_or_messages(row["prompt"], "prompt")
    if isinstance(prompt, str) and isinstance(reply, str):
        return reply
    asked = [_turn("user", prompt)] if isinstance(prompt, str) else prompt
    return asked + ([_turn("assistant", reply)] if isinstance(reply, str) else reply)


def _completion(row: Row) -> Row:
    whole = _exchange(row, "completion" if "completion" in row else "chosen")
    if isinstance(whole, list):
        return _conversation(row, whole)
    return {"prompt": text(row["prompt"]), "completion": whole}


def _pair(row: Row) -> Row:
    """Split at the last assistant turn, never inside it, however alike the two replies begin."""
    chosen, rejected = _exchange(row, "chosen"), _exchange(row, "rejected")
    if chosen == rejected:
        raise Dropped("identical replies")
    if isinstance(chosen, str) and isinstance(rejected, str):
        return {"prompt": text(row["prompt"]), "chosen": chosen, "rejected": rejected}
    if isinstance(chosen, str) or isinstance(rejected, str):
        raise UserError("one reply is a list of messages and the other is plain text")
    (*prompt, better), (*other_prompt, worse) = (_conversation(row, turns)["messages"] for turns in (chosen, rejected))
    if prompt != other_prompt:
        raise Dropped("conversations differ before the last reply")
    return {"prompt": prompt, "chosen": better["content"], "rejected": worse["content"]}


def _labelled(row: Row) -> Row:
    pair = {"text_pair": text(row["text_pair"], "text")} if "text_pair" in row else {}
    return {"text": text(row["text"], "text")} | pair | {"label": cells.label(row["label"], row.get("class_names"))}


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
        elif role not in ("label", "tags"):
            found += [value] if isinstance(value, str) else [turn["content"] for turn in value]
    return found


def prompt_of(row: Row) -> str:
    """What rows must share to count as the same question: the input, or a conversation's first user turn."""
    first = next(iter(row.values()))
    if isinstance(first, list) and isinstance(first[0], dict):
        return next((turn["content"] for turn in first if turn["role"] == "user"), "").strip()
    return "\n".join(texts_in(row)[: 2 if "text_pair" in row else 1]).strip()


def _as_text(form: RowFormat) -> RowFormat:
    return RowFormat(form.needs, lambda row: {"text": "\n".join(texts_in(form.convert(row)))}, form.may_have)


_TEXT = RowFormat.of_texts("text")
_CHATS = (
    RowFormat(("messages",), lambda row: _conversation(row, cells.messages(row["messages"])), ("system",)),
    RowFormat(("instruction", "output"), _alpaca, ("input", "system")),
    RowFormat(("prompt", "completion"), _completion, ("system",)),
    RowFormat(("chosen",), _completion, ("prompt", "system")),
)
_WORDS = RowFormat(("tokens",), lambda row: {"text": text(" ".join(cells.words(row["tokens"])), "text")})

CONVERSATIONS = (*_CHATS, _TEXT)
PREFERENCES = (RowFormat(("chosen", "rejected"), _pair, ("prompt", "system")),)
LABELLED_TEXTS = (RowFormat(("text", "label"), _labelled, ("text_pair",)),)
TAGGED_WORDS = (RowFormat(("tokens", "tags"), _tagged),)
TRANSLATIONS = (RowFormat.of_texts("source_text", "target_text"),)
ANY_TEXT = (_TEXT, _WORDS, *map(_as_text, (*TRANSLATIONS, *_CHATS)))


def roles(formats: Sequence[RowFormat]) -> list[str]:
    return list(dict.fromkeys(role for form in formats for role in form.needs + form.may_have))


def column_names(wanted: list[str], mapping: Mapping[str, str]) -> list[str]:
    """Every column name that could fill one of the `wanted` roles."""
    for role in mapping:
        if role not in wanted:
            raise UserError(f"columns: {unknown('role', role, wanted)}")
    return [
        *wanted,
        *(name for role in wanted for name in _OTHER_NAMES.get(role, ())),
        *map(column_key, mapping.values()),
    ]


def find_columns(wanted: list[str], first: Row, mapping: Mapping[str, str]) -> dict[str, str]:
    """Role: column, for the roles that a table with this first row can fill. `mapping` is the user's own."""
    found = {role: column_key(column) for role, column in mapping.items() if column_key(column) in first}
    for role in wanted:
        names = [role, *_OTHER_NAMES.get(role, ())]
        if role == "messages" and not {"chosen", "completion", "response"} & first.keys():
            names += [column for column, value in first.items() if value and cells.holds_messages(value)]
        free = [name for name in names if name in first and name not in found.values()]
        if free and role not in found:
            found[role] = free[0]
    return found


def recognise(
    formats: Sequence[RowFormat], first: Row, class_names: Mapping[str, list[str]], mapping: Mapping[str, str]
) -> Callable[[Row], Row]:
    """The function that turns a table's rows into the form that `formats` give."""
    found = find_columns(roles(formats), first, mapping)
    fitting = [form for form in formats if found.keys() >= set(form.needs)]
    if not fitting:
        wanted = "; or ".join(" and ".join(form.needs) for form in formats)
        raise UserError(
            f"found the columns {', '.join(first) or '(none)'}, but the stage needs: {wanted}. "
            "Name yours with `columns: {ROLE: COLUMN}` under `data`; for `evaluate`, `--set data.columns.ROLE=COLUMN`."
        )
    form = max(fitting, key=lambda form: len(mapping.keys() & {*form.needs, *form.may_have}))
    used = {role: found[role] for role in form.needs + form.may_have if role in found}
    names = {"class_names": class_names.get(used.get("label") or used.get("tags", ""))}
    return lambda row: form.convert({role: row.get(column) for role, column in used.items()} | names)
