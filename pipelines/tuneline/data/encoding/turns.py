"""The text that a model writes for a reply, from just after its prompt to the token that ends it.

That is not always what a template writes for a finished turn: it may strip the thought, leave out the tag with which
the prompt has opened one, or add tokens after the end.
"""

import re
from bisect import bisect
from functools import cached_property
from itertools import takewhile

from tuneline.data.encoding.template import (
    ANSWER,
    CALL,
    QUESTION,
    THOUGHT_TAGS,
    TOOLS,
    ChatTemplate,
    Options,
    split_thought,
)
from tuneline.data.formats.cells import Dropped
from tuneline.data.formats.messages import Message

_PIECE = re.compile(r"<[^<>\s]*>|\w+|.", re.DOTALL)
_TAG = "|".join(map(re.escape, [*THOUGHT_TAGS, *THOUGHT_TAGS.values()]))
_ONLY_TAGS = re.compile(rf"(?:\s|{_TAG})*")


class Turns:
    def __init__(self, template: ChatTemplate) -> None:
        self.template, self.eos = template, template.tokenizer.eos_token
        added = (token.content for token in template.tokenizer.added_tokens_decoder.values())
        self.marks = tuple(sorted({self.eos, *(token for token in added if re.match(r"[<\[]", token))}, key=len)[::-1])

    def reply(self, context: list[Message], reply: Message, options: Options, prompt: str) -> str:
        """`prompt` is the rendered `context`. Raises Dropped if any part of the reply would be lost."""
        thought, answer = split_thought(reply)
        written = self._thinking(prompt, thought, self._written(context, reply, options, prompt))
        calls = [call["function"]["name"] for call in reply.get("tool_calls", ())]
        has_texts = all(text in written or _squeezed(text) in _squeezed(written) for text in (thought, answer))
        if not has_texts or any(written.count(name) < calls.count(name) for name in calls):
            raise Dropped("the chat template leaves out a part of a reply")
        if self._closing is None:
            return written + self.eos
        written = written.rstrip().removesuffix(self._closing[1]).rstrip()
        return written if written.endswith(self.end_tokens if calls else self.end) else written + self.end

    def _written(self, context: list[Message], reply: Message, options: Options, prompt: str) -> str:
        """The template's text for the finished turn, after its header."""
        whole = self.template.render([*context, reply], options)
        if whole.startswith(prompt):
            return whole[len(prompt) :]
        if (written := _after_header(prompt, whole)) is not None:
            return written
        # The history is written anew, as in Mistral's, which moves the system message.
        prompt, whole = (
            self.template.render([QUESTION], options, True),
            self.template.render([QUESTION, reply], options),
        )
        if (written := _after_header(prompt, whole)) is not None:
            return written
        first = next((text.strip() for text in split_thought(reply) if text.strip() and text.strip() in whole), None)
        return whole[whole.rindex(first) :] if first else ""

    def _thinking(self, prompt: str, thought: str, written: str) -> str:
        """With the thought, and with the tags that the prompt calls for."""
        opening, closing = self.template.thought_tags
        lacks_thought = bool(thought) and _squeezed(thought) not in _squeezed(written)
        if prompt.rstrip().endswith(tuple(THOUGHT_TAGS)):
            if lacks_thought or not (thought or re.match(rf"\s*({_TAG})", written)):
                return thought + closing + _without_tags(written)
        elif closes_thought(prompt):
            if thought:
                raise Dropped("has a thought, but the chat template's settings turn thinking off")
            return _without_tags(written) if re.match(rf"\s*({_TAG})", written) else written
        elif lacks_thought:
            return opening + thought + closing + _without_tags(written).lstrip(" ")
        return written

    @cached_property
    def _closing(self) -> tuple[str, str] | None:
        """The token that ends a turn, and what else follows the last turn. None if there is no such token."""
        try:
            last, middle = (
                self.template.render(trial, {}).rpartition(ANSWER["content"])[2]
                for trial in ([QUESTION, ANSWER], [QUESTION, ANSWER, QUESTION])
            )
            opening = self.template.render([QUESTION], {}, True).rpartition(QUESTION["content"])[2]
        except Dropped:
            return None
        closing = last.rstrip()
        if last.endswith(opening) and any(
            mark in opening for mark in self.marks
        ):  # it opens the next reply, asked or not
            closing = opening[: min(opening.index(mark) + len(mark) for mark in self.marks if mark in opening)]
        elif self._last_mark(shared := common_start(closing, middle).rstrip()):
            closing = shared
        return (end, last.rstrip()[len(closing) :]) if (end := self._last_mark(closing)) else None

    def _last_mark(self, text: str) -> str | None:
        return next((mark for mark in self.marks if text.rstrip().endswith(mark)), None)

    @property
    def end(self) -> str:
        return self._closing[0] if self._closing else self.eos

    @cached_property
    def end_tokens(self) -> tuple[str, ...]:
        """With the one that hands over to a tool, if the template has such. One that closes each call is none."""
        ends = [self.eos, self.end]
        if self._closing and self.template.writes_calls:
            after_call = self._after_call(CALL).removesuffix(self._closing[1])
            try:
                after_two = self._after_call(CALL | {"tool_calls": CALL["tool_calls"] * 2})
            except Dropped:
                after_two = ""
            if (mark := self._last_mark(after_call)) and after_two.count(mark) < 2:
                ends.append(mark)
        return tuple(dict.fromkeys(ends))

    def _after_call(self, reply: Message) -> str:
        return self.template.render([QUESTION, reply], {"tools": TOOLS}).partition("Vicuna")[2].rstrip()


def closes_thought(prompt: str) -> bool:
    """Whether the prompt leaves the model no room to think."""
    return prompt.rstrip().endswith(tuple(THOUGHT_TAGS.values()))


def _after_header(prompt: str, whole: str) -> str | None:
    """What follows their common start, if the prompt goes on with nothing but a thought's tags."""
    start = len(common_start(prompt, whole))
    return whole[start:] if _ONLY_TAGS.fullmatch(prompt[start:]) else None


def common_start(first: str, second: str) -> str:
    """It ends between words and tags, never inside one."""
    same = bisect(range(1, len(first) + 1), False, key=lambda length: not second.startswith(first[:length]))
    start = first.rfind("\n", 0, same) + 1
    pairs = zip(_PIECE.finditer(first, start), _PIECE.finditer(second, start), strict=False)
    return first[:start] + "".join(one[0] for one, _ in takewhile(lambda pair: pair[0][0] == pair[1][0], pairs))


def _without_tags(written: str) -> str:
    """Without the empty thought at its start."""
    return re.sub(rf"\A\s*(?:(?:{_TAG})\s*)+|\A\n+", "", written)


def _squeezed(text: str) -> str:
    return "".join(text.split())
