"""Rows of chat data as a conversation, a prompt with its completion, or a preference pair."""

from collections.abc import Callable
from typing import Any

from tuneline.data.formats import cells, messages
from tuneline.data.formats.cells import Dropped, is_blank, text
from tuneline.data.formats.messages import Message, turn
from tuneline.errors import UserError

Row = dict[str, Any]
CONTEXT_ROLES = ("system", "history", "tools", "chat_template_kwargs", "weight", "label", "mask", "image")


def conversation(row: Row) -> Row:
    return _conversation(row, messages.messages(row["messages"]))


def alpaca(row: Row) -> Row:
    reply = messages.text_or_messages(row["output"], "reply")
    return _conversation(row, _turns(_instruction(row), "user") + _turns(reply, "assistant"))


def completion(row: Row) -> Row:
    whole = _exchange(row, "completion" if "completion" in row else "chosen")
    if isinstance(whole, list):
        return _conversation(row, whole)
    return {"prompt": text(row["prompt"]), "completion": whole} | _plain_context(row)


def pair(row: Row) -> Row:
    """Split at the last assistant turn, never inside it, however alike the two replies begin."""
    chosen, rejected = _exchange(row, "chosen"), _exchange(row, "rejected")
    if chosen == rejected:
        raise Dropped("identical replies")
    if isinstance(chosen, str) and isinstance(rejected, str):
        result = {"prompt": text(row["prompt"]), "chosen": chosen, "rejected": rejected} | _plain_context(row)
    elif isinstance(chosen, str) or isinstance(rejected, str):
        raise UserError("one reply is a list of messages and the other is plain text")
    else:
        first, second = (_conversation(row, turns) for turns in (chosen, rejected))
        (*prompt, better), (*other_prompt, worse) = first.pop("messages"), second.pop("messages")
        if prompt != other_prompt:
            raise Dropped("conversations differ before the last reply")
        result = {"prompt": prompt, "chosen": _bare(better), "rejected": _bare(worse)} | first
    if "weight" in result:
        raise Dropped("a pair cannot have a weight")
    return result


def pair_with_margin(row: Row) -> Row:
    return pair(row) | {"margin": 0.0 if is_blank(row.get("margin")) else cells.number(row["margin"], "margin")}


def rated(convert: Callable[[Row], Row], row: Row) -> Row:
    """The last reply of the conversation that `convert` finds, with its thumb up or down."""
    if "label" not in row:
        raise UserError(
            "no column marks each reply as good or bad, with true and false, 1 and 0, or up and down. "
            "Name yours with `columns: {label: COLUMN}`, or give `chosen` and `rejected`."
        )
    if (verdict := cells.verdict(row["label"])) is None:
        raise Dropped("empty label")
    result = _split_last_reply(convert({role: value for role, value in row.items() if role != "label"}))
    if "weight" in result:
        raise Dropped("a rated reply cannot have a weight")
    return result | {"label": str(verdict).lower()}


def _split_last_reply(row: Row) -> Row:
    if "messages" not in row:
        return row
    *earlier, reply = row.pop("messages")
    return {"prompt": earlier, "completion": _bare(reply)} | row


def prompt(row: Row) -> Row:
    """What the model is to answer. The reply that the row has, if any, is kept as the expected one."""
    is_bad = "label" in row and cells.verdict(row["label"]) is False  # the reply, and not its prompt
    row = {role: value for role, value in row.items() if role != "label"}
    asked: Any
    if "instruction" in row:
        asked = _turns(_instruction(row), "user")
    elif "chosen" in row:
        asked = _exchange(row, "chosen")
    else:
        asked = (
            messages.messages(row["messages"])
            if "messages" in row
            else messages.text_or_messages(row["prompt"], "prompt")
        )
    reply = row.get("completion", row.get("output"))
    reply = None if is_blank(reply) else messages.messages(reply)[-1] if messages.holds_messages(reply) else text(reply)
    if isinstance(asked, str) and all(map(is_blank, map(row.get, _NEED_TURNS))):
        result = {"prompt": asked} | _plain_context(row)
    else:
        if (turns := _turns(asked, "user"))[-1]["role"] == "assistant":
            if "prompt" in row:
                raise Dropped("the prompt ends with a reply")
            *turns, reply = turns
        result = _split_last_reply(_conversation(row, [*turns, turn("assistant", ".")]))
    if "weight" in result:
        raise Dropped("a prompt cannot have a weight")
    return result | {"completion": reply if reply and not is_bad else ""}


def _bare(reply: Message) -> str | Message:
    if "weight" in reply:
        raise Dropped("a pair cannot have a weight")
    return reply["content"] if len(reply) == 2 else reply


def _instruction(row: Row) -> str:
    return text("\n\n".join(filter(str.strip, [text(row["instruction"]), text(row.get("input"))])), "prompt")


def _turns(value: str | list[Message], role: str) -> list[Message]:
    return [turn(role, value)] if isinstance(value, str) else value


def _exchange(row: Row, reply_role: str) -> str | list[Message]:
    """The whole conversation that a prompt and a reply make, or just the reply if both are plain strings."""
    reply = messages.text_or_messages(row[reply_role], "reply")
    if isinstance(reply, list) and any(message["role"] == "user" for message in reply):
        return reply  # it repeats the prompt
    if "messages" in row:
        asked = messages.messages(row["messages"])
        asked = asked[:-1] if asked[-1]["role"] == "assistant" else asked  # the reply takes that one's place
    elif "instruction" in row:
        asked = _turns(_instruction(row), "user")
    elif "prompt" in row:
        prompt = messages.text_or_messages(row["prompt"], "prompt")
        if isinstance(prompt, str) and isinstance(reply, str) and all(map(is_blank, map(row.get, _NEED_TURNS))):
            return reply
        asked = _turns(prompt, "user")
    else:
        return messages.transcript(reply) if isinstance(reply, str) else reply
    return asked + _turns(reply, "assistant")


_NEED_TURNS = ("history", "tools", "reasoning")


def _conversation(row: Row, turns: list[Message]) -> Row:
    context, roles = _context(row), [message["role"] for message in turns]
    if "assistant" not in roles or "user" not in roles:
        raise Dropped("no reply" if "user" in roles else "empty prompt")
    *earlier, reply = turns[: len(roles) - roles[::-1].index("assistant")]
    if thought := text(row.get("reasoning")).strip():
        reply = {"reasoning_content": thought} | reply
    if "tool_calls" not in reply:
        text(reply["content"], "reply")
    opening = earlier[:1] if roles[0] == "system" else []
    if not opening and (system := text(row.get("system"))).strip():
        earlier, opening = [turn("system", system), *earlier], [turn("system", system)]
    turns = [*opening, *_history(row.get("history")), *earlier[len(opening) :], reply]
    return {"messages": messages.with_named_results(turns) if "tool" in roles else turns} | context


def _history(value: Any) -> list[Message]:
    """Earlier turns, as messages or as LLaMA-Factory's [question, answer] pairs."""
    if is_blank(value):
        return []
    if messages.holds_messages(value := cells.unpacked(value)):
        return messages.messages(value)
    if not isinstance(value, list) or not all(isinstance(each, list) and len(each) == 2 for each in value):
        raise UserError(
            "`history` must hold messages, or [question, answer] pairs; `columns: {history: null}` ignores it"
        )
    return [turn(role, text(said)) for each in value for role, said in zip(("user", "assistant"), each, strict=True)]


def _plain_context(row: Row) -> Row:
    """Whether a plain prompt becomes a user's turn depends on the model, so the system message is kept beside it."""
    return _context(row) | ({"system": text(row["system"])} if "system" in row else {})


def _context(row: Row) -> Row:
    """What the row's other columns add to its meaning."""
    if row.keys().isdisjoint(CONTEXT_ROLES):
        return {}
    if not is_blank(row.get("image")):
        raise Dropped(messages.NOT_TEXT)
    if not is_blank(mask := row.get("mask")) and str(mask).lower() not in ("user", "human"):  # who are never trained on
        raise Dropped("has a mask of its own")
    if "label" in row and cells.verdict(row["label"]) is False:
        raise Dropped("marked as bad")
    if not (weight := cells.weight(row.get("weight"))):
        raise Dropped("weight of 0")
    options = None if is_blank(row.get("chat_template_kwargs")) else cells.unpacked(row["chat_template_kwargs"])
    if not isinstance(options, dict | None):
        raise UserError("`chat_template_kwargs` must be a JSON object")
    found = {
        "tools": messages.tools(row.get("tools")),
        "chat_template_kwargs": options,
        "weight": weight != 1 and weight,
    }
    return {name: value for name, value in found.items() if value}
