"""Conversations as tokens. Each reply follows exactly the prompt tokens that it would follow at inference."""

from collections.abc import Sequence
from typing import Any
from unicodedata import normalize

from jinja2 import TemplateError

from tuneline.data.encoding.text import frame, tokenize
from tuneline.data.formats.cells import Dropped, Message
from tuneline.errors import UserError

Prompt = str | list[Message]
_TEMPLATE = """\
{%- for message in messages -%}
  {%- if message['role'] == 'user' -%}{{ '\\n\\nHuman: ' + message['content'] }}
  {%- elif message['role'] == 'assistant' -%}{{ '\\n\\nAssistant: ' + message['content'] + eos_token }}
  {%- else -%}{{ message['content'] }}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{ '\\n\\nAssistant:' }}{%- endif -%}"""
_QUESTION = [{"role": "user", "content": "?"}]


class ChatFormat:
    """A tokenizer's way of writing prompts and replies. One without a chat template is given hh-rlhf's."""

    def __init__(self, tokenizer: Any) -> None:
        if tokenizer.eos_token is None:
            raise UserError("the tokenizer has no end-of-text token, so the model could never stop")
        self.tokenizer = tokenizer
        self.eos: str = tokenizer.eos_token
        # Special tokens are written into the text and never added by the tokenizer, so BOS comes exactly once.
        self.bos = "".join(tokenizer.convert_ids_to_tokens(frame(tokenizer)[0]))
        self._specials = (
            *(token.content for token in tokenizer.added_tokens_decoder.values() if token.special),
            self.eos,
        )
        # SentencePiece puts a space before a text's first word, but not if BOS is written there.
        (stock,) = tokenize(tokenizer, ["Hi"], special_tokens=True)
        unspaced, spaced = tokenize(tokenizer, [f"{self.bos}Hi", f"{self.bos} Hi"])
        self._gap = " " if stock[: len(spaced)] == spaced != unspaced else ""
        if not tokenizer.chat_template:
            tokenizer.chat_template = ("{{ bos_token }}" if self.bos else "") + _TEMPLATE

    @property
    def turn_marks(self) -> list[str]:
        """The words with which a model that misses its end token goes on to speak for someone else."""
        opening = self.prompt([{"role": "user", "content": "\0"}]).partition("\0")[0]
        return ["\nHuman:", "\nAssistant:"] if "Human:" in opening else []

    def prompt(self, prompt: Prompt) -> str:
        """The text that the model continues."""
        if isinstance(prompt, str):
            return self.bos + self._after_bos(normalize("NFC", prompt))
        return normalize("NFC", self._render(prompt, add_generation_prompt=True))

    def _after_bos(self, text: str) -> str:
        gap = self._gap if text and not text.startswith((" ", *self._specials)) else ""
        return gap + text.removeprefix(self.bos)

    def reply(self, prompt: Prompt, prompt_text: str, reply: str) -> str:
        """The text that follows `prompt_text`, up to and including the token that ends it."""
        if not isinstance(prompt, str):
            turn = {"role": "assistant", "content": reply}
            whole = self._render([*prompt, turn])
            if not whole.startswith(prompt_text):  # as in Mistral's, which moves the system message
                prompt_text, whole = self.prompt(_QUESTION), self._render([*_QUESTION, turn])
            written = (
                whole[len(prompt_text) :] if whole.startswith(prompt_text) else whole[whole.rfind(reply.strip()) :]
            )
            if written.rstrip().endswith(self._specials):
                return written.rstrip()
            reply = written
        elif not prompt:
            reply = self._after_bos(reply)
        return reply.removesuffix(self.eos) + self.eos

    def stop_ids(self) -> list[int]:
        """EOS, and the token with which the template ends a reply."""
        reply = self.reply(_QUESTION, self.prompt(_QUESTION), "!")
        return list(dict.fromkeys([self.tokenizer.eos_token_id, tokenize(self.tokenizer, [reply])[0][-1]]))

    def encode(self, exchanges: Sequence[tuple[str, str]]) -> list[tuple[list[int], list[int]]]:
        """Prompt and reply texts as ids. A token never spans the two, since at inference the prompt stands alone."""
        prompts = tokenize(self.tokenizer, [prompt for prompt, _ in exchanges])
        wholes = tokenize(self.tokenizer, [prompt + reply for prompt, reply in exchanges])
        return [
            (ids, whole[len(ids) :] if whole[: len(ids)] == ids else self._continuation(reply))
            for ids, whole, (_, reply) in zip(prompts, wholes, exchanges, strict=True)
        ]

    def _continuation(self, text: str) -> list[int]:
        """Tokens for text in mid-stream. After a special token, SentencePiece adds no space of its own."""
        (ids,) = tokenize(self.tokenizer, [self.eos + text])
        return ids[ids.index(self.tokenizer.eos_token_id) + 1 :]

    def _render(self, messages: list[Message], add_generation_prompt: bool = False) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=add_generation_prompt
            )
        except TemplateError as error:
            raise Dropped(f"refused by the chat template ({error})") from None


def without_oldest_turn(prompt: Prompt) -> list[Message] | None:
    """The conversation from its second user turn on, with its system message; None if it has only one."""
    asked = [] if isinstance(prompt, str) else [at for at, turn in enumerate(prompt) if turn["role"] == "user"]
    if isinstance(prompt, str) or len(asked) < 2:
        return None
    return [turn for turn in prompt[: asked[0]] if turn["role"] == "system"] + prompt[asked[1] :]
