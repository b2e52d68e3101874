"""Rendering messages with any chat template. The form in which it wants thoughts and calls is found by trial."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import date
from functools import cached_property, partial
from inspect import signature
from itertools import count, product
from typing import Any

from jinja2 import TemplateError

from tuneline.data.formats.cells import Dropped
from tuneline.data.formats.messages import Message, tools, turn
from tuneline.errors import UserError

Options = Mapping[str, Any]  # `tools`, and the template's own variables
THOUGHT_TAGS = {"<think>": "</think>", "<|channel>thought": "<channel|>"}
_INLINE_THOUGHT = re.compile(r"\s*(?:<think>|<\|channel>thought)?(.*?)(?:</think>|<channel\|>)\s*(.*)", re.DOTALL)
_NOW = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
THINKING_SWITCHES = ("enable_thinking", "thinking")

# A trial conversation, in words that no template has.
QUESTION, ANSWER = turn("user", "Quokka?"), turn("assistant", "Axolotl")
TOOLS = tools({"name": "tapir", "description": "Dugong", "parameters": {"type": "object", "properties": {}}})
TOOLS[0]["function"]["parameters"] |= {"properties": {"kiwi": {"type": "string", "description": "-"}}, "required": []}
CALL = turn("assistant", "") | {
    "tool_calls": [{"type": "function", "function": {"name": "tapir", "arguments": {"kiwi": "Vicuna"}}}]
}
_RESULT = turn("tool", "Rhea") | {"name": "tapir"}


@dataclass(frozen=True)
class _CallForm:
    arguments_as_text: bool
    numbered: bool  # with ids of nine letters and digits, as Mistral's demand


def split_thought(message: Message) -> tuple[str, str]:
    """A reply's thought, from its field or from the start of its content, and the rest."""
    content = message["content"]
    inline = _INLINE_THOUGHT.fullmatch(content) if "</think>" in content or "<channel|>" in content else None
    thought, answer = inline.groups() if inline else ("", content)
    return "\n\n".join(filter(None, [message.get("reasoning_content", "").strip(), thought.strip()])), answer


class ChatTemplate:
    """`options` are the template's variables for every call, and `today` is what it is told the date is."""

    def __init__(self, tokenizer: Any, options: Options, today: Callable[[], date]) -> None:
        self.tokenizer, self.options, self.today = tokenizer, options, today
        self.source = str(tokenizer.chat_template)
        self.has_date = "strftime_now" in self.source
        self._reserved = {*signature(tokenizer.apply_chat_template).parameters, "messages"} - {"tools", "documents"}
        self.check(options)

    def check(self, options: Options) -> None:
        if reserved := options.keys() & self._reserved:
            raise UserError(f"chat_template_kwargs: `{min(reserved)}` is not a variable of the template")

    def render(self, messages: list[Message], options: Options, add_generation_prompt: bool = False) -> str:
        """Raises Dropped if the template does."""
        plain = [self._with_thought(each) if each["role"] == "assistant" else each for each in messages]
        if any("tool_calls" in message or message["role"] == "tool" for message in messages):
            plain = _with_calls(plain, self._call_form or _CallForm(False, False))
        return self._render(plain, options, add_generation_prompt)

    def _render(self, messages: list[Message], options: Options, add_generation_prompt: bool = False) -> str:
        return self._apply(
            list(map(_in_parts, messages)) if self._wants_parts else messages, options, add_generation_prompt
        )

    def _apply(self, messages: list[Message], options: Options, add_generation_prompt: bool = False) -> str:
        variables = {**self.options, **options}
        if self.has_date:  # a variable cannot be a function, so the date is written into the template
            source = self.tokenizer.get_chat_template(tools=variables.get("tools"))
            variables["chat_template"] = _NOW.sub(lambda call: json.dumps(self.today().strftime(call[2])), source)
        try:
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=add_generation_prompt, **variables
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise Dropped(f"refused by the chat template ({str(error)[:200]})") from None

    @cached_property
    def _wants_parts(self) -> bool:
        """Some templates of multimodal models lose a content that is a plain string."""
        trials = ([QUESTION, ANSWER], [_in_parts(QUESTION), _in_parts(ANSWER)])
        as_string, as_parts = (_shows(partial(self._apply, trial, {}), "Quokka", "Axolotl") for trial in trials)
        return as_parts and not as_string

    @cached_property
    def thought_tags(self) -> tuple[str, str]:
        """What goes before and after a thought, where the template does not write it itself."""
        return (
            ("<|channel>thought\n", "\n<channel|>") if "<channel|>" in self.source else ("<think>\n", "\n</think>\n\n")
        )

    @cached_property
    def _reads_thought_field(self) -> bool:
        """Other templates know a thought only as a part of the content. Gemma 4's first reads it only beside a call."""
        trials = ([QUESTION, reply | {"reasoning_content": "Tuatara"}] for reply in (ANSWER, CALL))
        options = dict.fromkeys(THINKING_SWITCHES, True)
        return any(_shows(partial(self._render, trial, options), "Tuatara") for trial in trials)

    def _with_thought(self, reply: Message) -> Message:
        thought, answer = split_thought(reply)
        rest = {name: value for name, value in reply.items() if name not in ("reasoning_content", "weight")}
        if not thought and answer == reply["content"]:
            return rest
        if self._reads_thought_field:
            return rest | {"content": answer} | ({"reasoning_content": thought} if thought else {})
        if "reasoning_content" not in reply and "<channel|>" not in self.source:
            return rest
        return rest | {"content": self.thought_tags[0] + thought + self.thought_tags[1] + answer}

    @cached_property
    def _call_form(self) -> _CallForm | None:
        """The first that is written with nothing quoted twice. None if the template has no calls or no results."""
        for form in (_CallForm(*each) for each in product((False, True), repeat=2)):
            try:
                trials = ([QUESTION, CALL], [QUESTION, CALL, _RESULT, ANSWER])
                call, whole = (self._render(_with_calls(trial, form), {"tools": TOOLS}) for trial in trials)
            except Dropped:
                continue
            if "Vicuna" in call and "Rhea" in whole and "{'kiwi'" not in call and '\\"Vicuna' not in call:
                return form
        return None

    @property
    def writes_calls(self) -> bool:
        return self._call_form is not None

    @cached_property
    def lists_tools(self) -> bool:
        return _shows(lambda: self._render([QUESTION], {"tools": TOOLS}, True), "Dugong")

    @cached_property
    def loses_system(self) -> bool:
        """In silence. One that raises has its own words for it."""
        try:
            return "Saiga" not in self._render([turn("system", "Saiga"), QUESTION], {}, True)
        except Dropped:
            return False

    def lacks(self, messages: list[Message], options: Options) -> str | None:
        """What these have that the template has no way to write."""
        roles = {"tool" if "tool_calls" in message else message["role"] for message in messages}
        if "tool" in roles and not self.writes_calls:
            return "tool calls"
        if options.get("tools") and not self.lists_tools:
            return "tool schemas"
        return "a system message" if "system" in roles and self.loses_system else None


def _shows(render: Callable[[], str], *words: str) -> bool:
    """As text, and not as Python's print of a list."""
    try:
        text = render()
    except Dropped:
        return False
    return all(word in text and f"'{word}" not in text.replace("'Dugong", "") for word in words)


def _in_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _with_calls(messages: list[Message], form: _CallForm) -> list[Message]:
    written, numbers = [], count(1)
    waiting: list[tuple[str | None, str]] = []  # the calls that have no result yet: the data's id, and ours
    for message in messages:
        if calls := message.get("tool_calls"):
            if form.arguments_as_text:
                calls = [call | {"function": _with_text_arguments(call["function"])} for call in calls]
            if form.numbered:
                waiting = [(call.get("id"), f"call{next(numbers):05}") for call in calls]
                calls = [call | {"id": ours} for call, (_, ours) in zip(calls, waiting, strict=True)]
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool" and waiting:
            theirs = [given for given, _ in waiting]
            at = theirs.index(message["tool_call_id"]) if message.get("tool_call_id", 0) in theirs else 0
            message = message | {"tool_call_id": waiting.pop(at)[1]}
        written.append(message)
    return written


def _with_text_arguments(function: dict[str, Any]) -> dict[str, Any]:
    return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
