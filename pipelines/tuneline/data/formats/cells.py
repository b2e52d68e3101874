"""From a cell as it was stored to a text, a label or a conversation."""

import json
import re
from collections.abc import Sequence
from typing import Any
from unicodedata import normalize

from tuneline.errors import UserError, unknown

Message = dict[str, str]
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
}
_TOOL_ROLES = ("tool", "function", "function_call", "observation")
_TURN = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")


class Dropped(Exception):
    """A well-formed row that has nothing to teach. It is counted under this reason."""


def column_key(name: str) -> str:
    """The canonical form of a column name: `Source Text` and `source-text` are both `source_text`."""
    return re.sub(r"[\s-]+", "_", normalize("NFC", name.strip().casefold()))


def text(value: Any, required: str | None = None) -> str:
    """The cell in NFC. A blank one drops its row if `required` says what it was meant to be."""
    if isinstance(value, list | dict | bytes):
        raise UserError(f"expected text, found a {type(value).__name__}")
    string = "" if value is None or value != value else normalize("NFC", str(value))
    if required and (not string or string.isspace()):
        raise Dropped(f"empty {required}")
    return string


def label(value: Any, names: Sequence[str] | None) -> str:
    if isinstance(value, list):
        raise UserError("the label is a list; a row takes one label")
    if isinstance(value, float) and value.is_integer():  # how pandas writes whole numbers beside a missing one
        value = int(value)
    if names and isinstance(value, int):
        if value < 0:
            raise Dropped("empty label")
        value = names[value]
    return text(str(value).lower() if isinstance(value, bool) else value, "label").strip()


def items(value: Any) -> list[Any]:
    """A list, which a spreadsheet cell can hold only as JSON or as words with spaces between."""
    value = _unpacked(value, r"""\[["'\d].*\]$""")
    if isinstance(value, dict):
        raise UserError("expected a list, found a dict")
    return value if isinstance(value, list) else text(value).split()


def words(value: Any) -> list[str]:
    return list(map(text, items(value)))


def text_or_messages(value: Any, required: str) -> str | list[Message]:
    return messages(value) if holds_messages(value) else text(value, required)


def holds_messages(value: Any) -> bool:
    if isinstance(value, str):
        return bool(re.match(r"""\[\s*\{\s*["'](role|content|from|value)["']""", value))
    return isinstance(value, list) and all(isinstance(turn, dict) and {"role", "from"} & turn.keys() for turn in value)


def messages(value: Any) -> list[Message]:
    """A conversation in the `role`/`content` form or in ShareGPT's `from`/`value`."""
    turns = _unpacked(value, r"\[")
    if not turns:
        raise Dropped("empty conversation")
    if not isinstance(turns, list) or not holds_messages(turns):
        raise UserError("expected a list of messages, each with a `role` and a `content`")
    return [_message(turn) for turn in turns]


def _message(turn: dict[str, Any]) -> Message:
    role = str(turn.get("role") or turn.get("from")).strip().lower()
    if role in _TOOL_ROLES or turn.get("tool_calls"):
        raise Dropped("has tool calls")
    if role not in _ROLES:
        raise UserError(unknown("role", role, ("system", "user", "assistant")))
    if not {"content", "value"} & turn.keys():
        raise UserError(f"a message has no `content`, only: {', '.join(turn)}")
    content = turn.get("content", turn.get("value"))
    if isinstance(content, list):
        if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
            raise Dropped("has content other than text")
        content = "".join(text(part.get("text")) for part in content)
    return {"role": _ROLES[role], "content": text(content)}


def transcript(string: str) -> list[Message]:
    """An hh-rlhf transcript as messages. Two turns in a row by one speaker become one, as templates demand."""
    preamble, *pieces = _TURN.split(string)
    if not pieces:
        raise UserError("expected a transcript with `Human:` and `Assistant:` turns, or else a `prompt` column")
    turns = [{"role": "system", "content": preamble.strip()}] if preamble.strip() else []
    for speaker, content in zip(pieces[::2], pieces[1::2], strict=True):
        role = _ROLES[speaker.lower()]
        if turns and turns[-1]["role"] == role:
            content = f"{turns.pop()['content']}\n\n{content}"
        turns.append({"role": role, "content": content.strip()})
    return turns


def _unpacked(value: Any, opening: str) -> Any:
    if not isinstance(value, str) or not re.match(opening, value):
        return value
    try:
        return json.loads(value)
    except (json.JSONDecodeError, RecursionError) as error:
        raise UserError(f"the cell looks like a list but is not valid JSON: {error}") from None
