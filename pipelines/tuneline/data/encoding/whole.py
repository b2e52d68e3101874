"""Conversations as a reward model reads them: whole, token for token as `apply_chat_template` gives them."""

from collections.abc import Sequence
from typing import Any
from unicodedata import normalize

import numpy as np

from tuneline.data.encoding.chat import ChatFormat, Exchange, Prompt
from tuneline.data.encoding.template import Options
from tuneline.data.encoding.text import tokenize
from tuneline.data.example import NO_PARENT, Example, Node
from tuneline.data.formats.messages import Message


class WholeChatFormat(ChatFormat):
    """Nothing is generated, so a prompt is just the tokens that a row's alternatives begin with."""

    def prompt(self, prompt: Prompt, options: Options | None = None) -> str:
        return super().prompt(prompt) if isinstance(prompt, str) else ""

    def reply(self, context: list[Message], reply: Message, options: Options, prompt: str) -> str:
        return normalize("NFC", self.template.render([*context, reply], options, add_generation_prompt=False))

    def encode(self, rows: Sequence[Sequence[tuple[str, str]]]) -> list[list[Exchange]]:
        wholes = iter(tokenize(self.tokenizer, [prompt + reply for row in rows for prompt, reply in row]))
        encoded = []
        for row in rows:
            sequences = [next(wholes) for _ in row]
            shared = max(1, _shared_length(sequences))
            encoded.append([(ids[:shared], ids[shared:]) for ids in sequences])
        return encoded


def _shared_length(sequences: Sequence[list[int]]) -> int:
    """Each keeps a token of its own."""
    length = min(map(len, sequences)) - 1
    starts = np.array([ids[:length] for ids in sequences])
    return int(np.append((starts != starts[0]).any(0), True).argmax())


def scored_as_wholes(sequences: Sequence[list[int]], is_causal: bool, **extras: Any) -> Example:
    """An example with one output for each sequence. A causal model computes their common start once."""
    shared = _shared_length(sequences) if is_causal else 0
    trunk, parent = ([Node(sequences[0][:shared])], 0) if shared else ([], NO_PARENT)
    ends = [Node(ids[shared:], np.arange(shared, len(ids)) == len(ids) - 1, parent) for ids in sequences]
    return Example.tree(trunk + ends, **extras)
