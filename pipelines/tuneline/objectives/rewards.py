"""The built-in rewards. Each scores a completion's text against its row's `answer`, or gives None if it has none."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any
from unicodedata import normalize

from tuneline.recipe.sections import as_list

Call = tuple[str, Any]  # a tool's name and its arguments
_NUMBER = re.compile(r"(?:(?<![\w)])[-−]\$?)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?")
_FINAL = re.compile(r"####(?=\s*[-−$]*\d[\d,.]*\s*$)|\\boxed\{|<answer>", re.MULTILINE)  # and no heading
_FENCED = re.compile(r"```(?:json)?\s*(.*?)\s*```", re.DOTALL)
_TAGGED_CALL = re.compile(r"<function=([^>]+)>(.*?)</function>", re.DOTALL)
_TAGGED_ARGUMENT = re.compile(r"<parameter=([^>]+)>\s*(.*?)\s*</parameter>", re.DOTALL)
_KEYED_CALL = re.compile(r"([\w.-]+)\s*((?:<arg_key>.*?</arg_value>\s*)+)", re.DOTALL)
_KEYED_ARGUMENT = re.compile(r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>", re.DOTALL)
_NOT_JSON = sentinel("_NOT_JSON")


def after_thought(completion: str) -> str:
    """A completion that is still thinking when it ends has given no answer."""
    return normalize("NFC", completion.rpartition("</think>")[2].partition("<think>")[0]).strip()


def exact_match(completion: str, answer: Any) -> float | None:
    """A list of answers allows any of them."""
    allowed = [after_thought(str(each)) for each in as_list(answer) if _is_plain(each)]
    return float(after_thought(completion) in allowed) if allowed else None


def _is_plain(answer: Any) -> bool:
    """And so neither missing nor a tool call."""
    return isinstance(answer, str | int | float)


def final_number(completion: str, answer: Any) -> float | None:
    if not _is_plain(answer):
        return None
    expected = Decimal(str(answer)) if type(answer) in (int, float) else _final_number(str(answer))
    return None if expected is None else float(_final_number(completion) == expected)


def _final_number(text: str) -> Decimal | None:
    """The first number after the last mark of a final answer; without such a mark, the last number."""
    *earlier, last = _FINAL.split(re.sub(r"\{,\}|,\\!", ",", after_thought(text)))  # as LaTeX groups thousands
    if not (numbers := _NUMBER.findall(last)):
        return None
    return Decimal(re.sub(r"[,$]", "", numbers[0 if earlier else -1]).replace("−", "-"))


def valid_json(completion: str, answer: Any) -> float:
    """An object or an array, perhaps in a code fence. A bare number would be too easy a way to the reward."""
    text = after_thought(completion)
    fenced = _FENCED.fullmatch(text)
    return float(isinstance(_parsed(fenced[1] if fenced else text), dict | list))


def tool_call(
    completion: str, answer: Any, written: Callable[[list[Call]], str | None] = lambda _: None
) -> float | None:
    """The same tools with the same arguments, in any order.

    Some templates have a syntax of their own. There the completion must be the expected calls as they are `written`.
    """
    if not (expected := list(_calls(answer if isinstance(answer, str) else json.dumps(answer), ()))):
        return None
    made = list(_calls(after_thought(completion), [name for name, _ in expected]))
    ours, theirs = ([(name, _comparable(arguments)) for name, arguments in calls] for calls in (made, expected))
    if len(ours) == len(theirs) and all(ours.count(call) == theirs.count(call) for call in theirs):
        return 1.0
    text = written(expected)
    return float(bool(text) and after_thought(completion).split() == after_thought(str(text)).split())


def _calls(text: str, names: Any) -> Iterator[Call]:
    """In the forms that templates write: Qwen3.5's or GLM's tags, JSON with a name, or one of `names` and then JSON."""
    for form, argument in ((_TAGGED_CALL, _TAGGED_ARGUMENT), (_KEYED_CALL, _KEYED_ARGUMENT)):
        yield from ((name, dict(argument.findall(body))) for name, body in form.findall(text))
        text = form.sub("", text)
    for before, found in _json_objects(text):
        call = found["function"] if isinstance(found.get("function"), dict) else found
        if isinstance(call.get("name"), str) and (key := {"arguments", "parameters"} & call.keys()):
            yield call["name"], call[min(key)] or {}
        elif named := [name for name in names if name in before]:
            yield max(named, key=lambda name: (before.rindex(name) + len(name), len(name))), found


def _json_objects(text: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each outermost one, with the text since the one before."""
    end = 0
    for opening in re.finditer(r'\{\s*["}]', text):
        if opening.start() >= end:
            with suppress(ValueError, RecursionError):
                found, stop = json.JSONDecoder().raw_decode(text, opening.start())
                yield text[end : opening.start()], found
                end = stop


def _comparable(value: Any) -> Any:
    """Tags do not tell 5 from "5", and Arrow fills the keys that a row lacks with null."""
    if isinstance(value, str):
        parsed = _parsed(value.lower() if value in ("True", "False") else value)
        return value.strip() if parsed is _NOT_JSON else _comparable(parsed)
    if isinstance(value, dict):
        return {key: _comparable(part) for key, part in value.items() if part is not None}
    return list(map(_comparable, value)) if isinstance(value, list) else value


def _parsed(text: str) -> Any:
    try:
        return json.loads(text, parse_constant=int)  # which refuses NaN and Infinity, as JSON does
    except ValueError, RecursionError:
        return _NOT_JSON


REWARDS: dict[str, Callable[[str, Any], float | None]] = {
    reward.__name__: reward for reward in (exact_match, final_number, valid_json, tool_call)
}
