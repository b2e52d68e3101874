"""Prompts and replies as text and tokens. A reply follows exactly the tokens that it would follow at inference."""

import re
from collections.abc import Callable, Iterable, Sequence
from datetime import date
from functools import cached_property
from itertools import chain
from typing import Any
from unicodedata import normalize

from tuneline.data.encoding.builtin_templates import HUMAN_ASSISTANT
from tuneline.data.encoding.template import (
    ANSWER,
    QUESTION,
    THINKING_SWITCHES,
    THOUGHT_TAGS,
    ChatTemplate,
    Options,
    split_thought,
)
from tuneline.data.encoding.text import frame, tokenize
from tuneline.data.encoding.turns import Turns, closes_thought
from tuneline.data.formats.cells import Dropped, unpacked
from tuneline.data.formats.messages import Message, turn
from tuneline.errors import UserError

Prompt = str | list[Message]
Exchange = tuple[list[int], list[int]]  # a prompt's ids and its reply's
# Among a tokenizer's settings, so that they are saved with the model.
OPTIONS, UNTRAINED = "chat_template_kwargs", "chat_template_is_untrained"


def with_bos(template: str, tokenizer: Any) -> str:
    """One of our own templates, for a model that may expect BOS."""
    return "{{ bos_token }}" * bool(frame(tokenizer)[0]) + template


class ChatFormat:
    """A tokenizer's way of writing prompts and replies. One without a chat template is given hh-rlhf's."""

    def __init__(self, tokenizer: Any, today: Callable[[], date] = date.today) -> None:
        if tokenizer.eos_token is None:
            raise UserError("the tokenizer has no end-of-text token, so the model could never stop")
        self.tokenizer = tokenizer
        self.eos: str = tokenizer.eos_token
        # Special tokens are written into the text and never added by the tokenizer, so BOS comes exactly once.
        self.bos = "".join(tokenizer.convert_ids_to_tokens(frame(tokenizer)[0]))
        # SentencePiece puts a space before a text's first word, but not if BOS is written there.
        (stock,) = tokenize(tokenizer, ["Hi"], special_tokens=True)
        unspaced, spaced = tokenize(tokenizer, [f"{self.bos}Hi", f"{self.bos} Hi"])
        self._gap = " " if stock[: len(spaced)] == spaced != unspaced else ""
        if not tokenizer.chat_template:
            tokenizer.chat_template = with_bos(HUMAN_ASSISTANT, tokenizer)
            tokenizer.init_kwargs[UNTRAINED] = True
        self.template = ChatTemplate(tokenizer, tokenizer.init_kwargs.get(OPTIONS, {}), today)
        self.turns = Turns(self.template)

    @property
    def is_untrained(self) -> bool:
        """Whether the template was given for want of another, and no stage has trained on it."""
        return bool(self.tokenizer.init_kwargs.get(UNTRAINED)) and self.template.source.endswith(HUMAN_ASSISTANT)

    @property
    def turn_marks(self) -> list[str]:
        """The words with which a model that misses its end token goes on to speak for someone else."""
        return ["\nHuman:", "\nAssistant:"] if "Human:" in self._trial else []

    @cached_property
    def _trial(self) -> str:
        """What the template writes around the messages."""
        try:
            return self.template.render([QUESTION, ANSWER, QUESTION], {}, True)
        except Dropped:
            return ""

    @cached_property
    def template_tokens(self) -> list[str]:
        """The tokens of their own with which the template marks turns."""
        return [mark for mark in self.turns.marks if mark in self._trial or mark in self.turns.end_tokens]

    def has_marks(self, text: str) -> bool:
        """Whether a text is already written in the template."""
        return bool(self._marks.search(text))

    @cached_property
    def _marks(self) -> re.Pattern[str]:
        tags = set(re.findall(r"<[^<>\s]+>|\[/?[A-Z_]+\]", self._trial))
        tags -= {self.bos, self.eos, self.tokenizer.bos_token, *THOUGHT_TAGS, *THOUGHT_TAGS.values()}
        headings = set(re.findall(r"([#\w ]*\w:)\s*(?:Quokka|Axolotl)", self._trial))
        patterns = [*map(re.escape, tags), *(rf"(?<![^\n>]){re.escape(heading.strip())}" for heading in headings)]
        return re.compile("|".join(patterns) or "(?!)")

    def without_ends(self, text: str) -> str:
        """A message's text, without a BOS or an end token that the template will add itself."""
        if end := next((end for end in self.turns.end_tokens if text.rstrip().endswith(end)), None):
            text = text.rstrip().removesuffix(end)
        return text.removeprefix(self.tokenizer.bos_token or "")

    def options_for(self, messages: Iterable[Message], options: Options) -> Options:
        """Some templates let the model think only when asked. A conversation with a thought in it asks."""
        self.template.check(options)
        switch = self._thinking_switch
        if switch is None or switch in options or switch in self.template.options:
            return options
        thinks = any(split_thought(message)[0] for message in messages if message["role"] == "assistant")
        return {**options, switch: True} if thinks else options

    @cached_property
    def _thinking_switch(self) -> str | None:
        usual = self.template.render([QUESTION], {}, True)
        asked = {name: self.template.render([QUESTION], {name: True}, True) for name in THINKING_SWITCHES}
        return next((name for name, prompt in asked.items() if prompt != usual and not closes_thought(prompt)), None)

    def prompt(self, prompt: Prompt, options: Options | None = None) -> str:
        """The text that the model continues."""
        if isinstance(prompt, str):
            return self.bos + self._after_bos(normalize("NFC", prompt))
        return normalize("NFC", self.template.render(prompt, options or {}, add_generation_prompt=True))

    def _after_bos(self, text: str) -> str:
        gap = self._gap if text and not text.startswith((" ", *self.turns.marks)) else ""
        return gap + text.removeprefix(self.bos)

    def completion(self, prompt: str, completion: str, is_turn: bool) -> str:
        """The text that follows a plain prompt, up to the token that ends it. A turn ends as the template's do."""
        completion = completion if prompt else self._after_bos(completion)
        if completion.rstrip().endswith(self.turns.end_tokens):
            return completion.rstrip()
        return completion + (self.turns.end if is_turn else self.eos)

    def reply(self, context: list[Message], reply: Message, options: Options, prompt: str) -> str:
        """The same after `prompt`, which is the rendered `context`."""
        return normalize("NFC", self.turns.reply(context, reply, options, prompt))

    def written_calls(self, calls: Sequence[tuple[str, Any]], tools: Any) -> str | None:
        """A reply of just these calls, by name and arguments, as it reads once the model has generated it."""
        functions = [{"name": name, "arguments": unpacked(arguments)} for name, arguments in calls]
        reply = turn("assistant", "") | {"tool_calls": [{"type": "function", "function": each} for each in functions]}
        options = {"tools": tools} if tools else {}
        try:
            text = self.reply([QUESTION], reply, options, self.prompt([QUESTION], options))
        except Dropped:
            return None
        return self.tokenizer.decode(self._continuation(text)[:-1], skip_special_tokens=True)

    def stop_ids(self) -> list[int]:
        """EOS, and the tokens with which the template ends a reply."""
        return self.tokenizer.convert_tokens_to_ids(list(self.turns.end_tokens))

    def encode(self, rows: Sequence[Sequence[tuple[str, str]]]) -> list[list[Exchange]]:
        """Each row's prompts and replies as ids. No token spans the two, since at inference the prompt stands alone."""
        pieces = [[[self._pieces(text, len(row)) for text in (a, a + b)] for a, b in row] for row in rows]
        distinct = list({piece: None for row in pieces for exchange in row for text in exchange for piece in text})
        known = dict(zip(distinct, tokenize(self.tokenizer, distinct), strict=True))

        def joined(text: list[str]) -> list[int]:
            return known[text[0]] if len(text) == 1 else list(chain.from_iterable(map(known.__getitem__, text)))

        def exchange(reply: str, texts: list[list[str]]) -> Exchange:
            prompt, whole = map(joined, texts)
            return prompt, whole[len(prompt) :] if whole[: len(prompt)] == prompt else self._continuation(reply)

        return [
            [exchange(reply, texts) for (_, reply), texts in zip(row, split, strict=True)]
            for row, split in zip(rows, pieces, strict=True)
        ]

    def _pieces(self, text: str, exchanges: int) -> list[str]:
        """Parts that are tokenized alone as they are together, so that the history of a long row is tokenized once."""
        return self._before_special.split(text) if exchanges > 1 else [text]

    @cached_property
    def _before_special(self) -> re.Pattern[str]:
        plain = not self.tokenizer.is_fast or self.tokenizer.backend_tokenizer.normalizer is None
        clean = [
            re.escape(token.content)
            for token in self.tokenizer.added_tokens_decoder.values()
            if token.content in self.template_tokens and not (token.lstrip or token.single_word)
            if self.tokenizer.is_fast and not self.tokenizer.split_special_tokens and (plain or not token.normalized)
        ]
        return re.compile(f"(?={'|'.join(clean)})" if clean else "(?!)")

    def _continuation(self, text: str) -> list[int]:
        """Tokens for text in mid-stream. After a special token, SentencePiece adds no space of its own."""
        (ids,) = tokenize(self.tokenizer, [self.eos + text])
        return ids[ids.index(self.tokenizer.eos_token_id) + 1 :]

    def require_expressible(self, messages: list[Message], options: Options, drop: bool = False) -> None:
        if lacking := self.template.lacks(messages, options):
            if drop:
                raise Dropped(f"the chat template cannot write {lacking}")
            raise UserError(f"the chat template cannot write {lacking}")


def question_starts(messages: Sequence[Message]) -> list[int]:
    return [at for at, message in enumerate(messages) if message["role"] == "user"]


def from_question(messages: list[Message], starts: Sequence[int], number: int) -> list[Message]:
    """The conversation from that user turn on, with its system message."""
    if not number:
        return messages
    return [message for message in messages[: starts[0]] if message["role"] == "system"] + messages[starts[number] :]
