"""Messages and tools in OpenAI's forms, ShareGPT's and LLaMA-Factory's, brought into the one that transformers uses.

A message has a `role` and a `content`. A reply may have `reasoning_content`, `tool_calls` and a `weight`, and a tool's
result has the tool's `name`.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from tuneline.data.formats import cells
from tuneline.data.formats.cells import Dropped, is_blank, text, unpacked
from tuneline.errors import UserError, unknown

Message = dict[str, Any]
NOT_TEXT = "has content other than text"
MEDIA = ("image", "images", "image_url", "audio", "audios", "video", "videos")
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"),
}
_CALLING_ROLES = ("function_call", "tool_call")  # their content is the call
_THOUGHTS = ("reasoning_content", "reasoning", "thinking", "thought")
_WEIGHTS = ("weight", "loss_weight", "train", "training", "trainable", "loss", "loss_mask")
_VERDICTS = ("label", "rating", "feedback")
_PARTIAL_MASKS = ("train_detail", "train_details")
_READ = {
    "assistant": (*_THOUGHTS, *_WEIGHTS, "masked", "tool_calls", "function_call", "refusal"),
    "tool": ("name", "tool_call_id"),
}
_AS_JSON = re.compile(r"""\[\s*\{\s*["'](role|content|from|value)["']|\{\s*"(role|from)"\s*:""")
_TURN = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")


def turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def holds_messages(value: Any) -> bool:
    """A list of them, a lone one, or either as JSON text."""
    if isinstance(value, str):
        return bool(_AS_JSON.match(value))
    turns = value if isinstance(value, list) else [value]
    return all(isinstance(each, dict) and {"role", "from"} & each.keys() for each in turns)


def text_or_messages(value: Any, required: str) -> str | list[Message]:
    return messages(value) if holds_messages(value) else text(value, required)


def messages(value: Any) -> list[Message]:
    return list(map(_message, _stored_turns(value)))


def unused_fields(value: Any) -> Iterator[str]:
    """The fields of a cell's messages that `messages` does not read."""
    for stored in _stored_turns(value):
        if len(stored) > 2:
            read = ("role", "from", "content", "value", *_READ.get(_ROLES[_role(stored)], ()))
            for name, part in stored.items():
                is_verdict = name in _VERDICTS and "weight" in read and cells.verdict(part) is not None
                says_nothing_new = name in _WEIGHTS and part in (0, False)  # only replies are ever trained on
                if not (name in read or is_blank(part) or is_verdict or says_nothing_new):
                    yield name


def _stored_turns(value: Any) -> list[dict[str, Any]]:
    if not (turns := unpacked(value)):
        raise Dropped("empty conversation")
    if isinstance(turns, str) or not holds_messages(turns):
        raise UserError("expected a list of messages, each with a `role` and a `content`")
    return turns if isinstance(turns, list) else [turns]


def _role(stored: dict[str, Any]) -> str:
    if (role := str(stored.get("role") or stored.get("from")).strip().lower()) not in _ROLES:
        raise UserError(unknown("role", role, ("system", "user", "assistant", "tool")))
    return role


def _message(stored: dict[str, Any]) -> Message:
    named, content = _role(stored), stored.get("content", stored.get("value"))
    role = _ROLES[named]
    if len(stored) == 2 and isinstance(content, str) and named not in _CALLING_ROLES:  # as most are
        return turn(role, text(content))
    given = {name: part for name, part in stored.items() if not is_blank(part)}
    if given.keys() & MEDIA:
        raise Dropped(NOT_TEXT)
    if len(given) > 1 and not stored.keys() & {"content", "value", *_READ.get(role, ())}:
        raise UserError(f"a message has no `content`, only: {', '.join(stored)}")
    if role == "tool":
        result = content if _is_parts(content) or not isinstance(content, list | dict) else _json(content)
        return turn(role, _content(result)[0]) | {name: text(given[name]) for name in _READ[role] if name in given}
    if role == "assistant":
        return _reply(given, *(_split_call(content) if named in _CALLING_ROLES else (content, None)))
    return turn(role, _content(content)[0])


def _reply(given: dict[str, Any], content: Any, call: Any) -> Message:
    if given.keys() & _PARTIAL_MASKS or any(isinstance(given.get(name), list) for name in _WEIGHTS):
        raise Dropped("has a mask within a message")
    answer, thought = _content(given.get("refusal") if is_blank(content) else content)
    thought = next((text(given[name]) for name in _THOUGHTS if name in given), thought)
    calls = unpacked(call or given.get("tool_calls") or given.get("function_call") or [])
    weight = float(not cells.verdict(given.get("masked")))
    for name in given.keys() & _WEIGHTS:
        weight *= cells.weight(given[name])
    if any(cells.verdict(given.get(name)) is False for name in _VERDICTS):
        weight = 0.0
    extras = {"reasoning_content": thought, "tool_calls": list(map(_call, _listed(calls)))}
    return (
        turn("assistant", answer) | {k: v for k, v in extras.items() if v} | ({} if weight == 1 else {"weight": weight})
    )


def _is_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)


def _content(content: Any) -> tuple[str, str]:
    """Its text, and the thought that is among its parts."""
    if not isinstance(content, list):
        return text(content), ""
    texts: list[str] = []
    thoughts: list[str] = []
    for part in ({"type": "text", "text": part} if isinstance(part, str) else part for part in content):
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in ("text", "input_text", "output_text", "refusal", *_THOUGHTS):
            raise Dropped(NOT_TEXT)
        if any(name in part and not cells.weight(part[name]) and not is_blank(part[name]) for name in _WEIGHTS):
            raise Dropped("has a mask within a message")
        written = next((part[name] for name in ("text", kind, "content", "value") if part.get(name)), "")
        (thoughts if kind in _THOUGHTS else texts).append(text(written))
    return "".join(texts), "".join(thoughts)


def _split_call(content: Any) -> tuple[str, Any]:
    """LLaMA-Factory writes a call as JSON in the message, after any thought."""
    if not isinstance(content, str):
        return "", content
    thought, closing, call = content.rpartition("</think>")
    return thought + closing, _parsed(call.strip().removeprefix("<tool_call>").removesuffix("</tool_call>"))


def _call(stored: Any) -> dict[str, Any]:
    function = (stored.get("function") or stored) if isinstance(stored, dict) else {}
    if not isinstance(function, dict) or not function.get("name"):
        raise Dropped("has a call with no tool's name")
    arguments = function.get("arguments") or function.get("parameters") or {}
    if not isinstance(arguments := _parsed(arguments), dict):
        raise Dropped("has a call whose arguments are not a JSON object")
    call = {"type": "function", "function": {"name": text(function["name"]), "arguments": arguments}}
    return call | ({"id": text(stored["id"])} if stored.get("id") else {})


def _parsed(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError, RecursionError:
        raise Dropped("has a call that is not valid JSON") from None


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def with_named_results(turns: list[Message]) -> list[Message]:
    """Each tool's result with the name of its call: the one with its id, else the next that has no result yet."""
    named, waiting = [], []
    for message in turns:
        if message["role"] == "assistant":
            waiting = list(message.get("tool_calls", ()))
        elif message["role"] == "tool" and waiting:
            ids = [call.get("id") for call in waiting]
            call = waiting.pop(ids.index(message["tool_call_id"]) if message.get("tool_call_id", 0) in ids else 0)
            message = {"name": call["function"]["name"]} | message
        named.append(message)
    return named


def tools(value: Any) -> list[dict[str, Any]]:
    """JSON schemas, each as `{"type": "function", "function": ...}`."""
    schemas = [] if is_blank(value) else [unpacked(each) for each in _listed(unpacked(value))]
    functions = [(each.get("function") or each) if isinstance(each, dict) else None for each in schemas]
    if not all(isinstance(function, dict) and function.get("name") for function in functions):
        raise UserError("`tools` must be a list of JSON schemas, each with a `name`")
    return [{"type": "function", "function": _function(function)} for function in functions]


def _function(schema: Any) -> dict[str, Any]:
    schema = cells.without_nulls(schema, kept=("default", "const"))
    return {name: unpacked(part) if name == "parameters" else part for name, part in schema.items() if name != "type"}


def texts_of(message: Message) -> list[str]:
    """Its thought, its content and its calls."""
    if len(message) == 2:
        return [message["content"]]
    calls = [_json(call["function"]) for call in message.get("tool_calls", ())]
    return [*filter(None, [message.get("reasoning_content")]), message["content"], *calls]


def transcript(string: str) -> list[Message]:
    """An hh-rlhf transcript as messages. Two turns in a row by one speaker become one, as templates demand."""
    preamble, *pieces = _TURN.split(string)
    if not pieces:
        raise UserError("expected a transcript with `Human:` and `Assistant:` turns, or else a `prompt` column")
    turns = [turn("system", preamble.strip())] if preamble.strip() else []
    for speaker, content in zip(pieces[::2], pieces[1::2], strict=True):
        role = _ROLES[speaker.lower()]
        if turns and turns[-1]["role"] == role:
            content = f"{turns.pop()['content']}\n\n{content}"
        turns.append(turn(role, content.strip()))
    return turns
