"""Text in and text out around the generator: stop strings, seeds, and the text as it comes."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from tuneline import storage
from tuneline.data.encoding.chat import ChatFormat
from tuneline.data.encoding.template import Options
from tuneline.data.formats import messages
from tuneline.data.formats.messages import Message
from tuneline.devices.device import current_device
from tuneline.engine.generation.generator import Generator, room_after, stop_ids_of
from tuneline.engine.generation.sampling import Request, SamplingParams
from tuneline.errors import UserError, blame
from tuneline.inference.loaded import kept
from tuneline.inference.scorers import Scorers
from tuneline.models.describe import head_of, load_config, load_tokenizer
from tuneline.models.load import load_for_inference
from tuneline.models.locate import locate_model

_CONTEXT = 4  # tokens of the prompt that are decoded with the new ones, or SentencePiece would lose the first space
Tools = str | Path | Sequence[Any] | dict[str, Any] | None


def template_options(tools: Tools, variables: Options | None) -> Options:
    """`tools` are JSON schemas, functions with docstrings, or a JSON file of schemas."""
    with blame("tools", OSError, ValueError, DocstringParsingException, TypeHintParsingException):
        if isinstance(tools, str | Path):
            tools = json.loads(Path(tools).expanduser().read_text("utf-8-sig"))
        listed = [tools] if isinstance(tools, dict) else tools or ()
        schemas = messages.tools([get_json_schema(tool) if callable(tool) else tool for tool in listed])
    if not isinstance(variables, Mapping | None):
        raise UserError("chat_template_kwargs must map names to values")
    return {**(variables or {}), **({"tools": schemas} if schemas else {})}


class TextGenerator:
    def __init__(
        self,
        model: str | Path,
        params: SamplingParams,
        seed: int | None,
        stop: Sequence[str],
        quantization: str | None,
        precision: str,
        trust_remote_code: bool,
        options: Options,
    ) -> None:
        if not all(stop):
            raise UserError("a stop string must not be empty")
        model_ref = locate_model(model, trust_remote_code=trust_remote_code)
        if head_of(model_ref) not in ("causal", "bare"):
            raise UserError(f"{model} does not continue text; try `tuneline predict`")
        self.params, self.seed, self.stop = params, seed, stop
        self.precision = current_device().generation_precision(precision, load_config(model_ref))

        def load() -> tuple[tuple[Any, Scorers], Any]:
            tokenizer = load_tokenizer(model_ref)
            loaded = load_for_inference(model_ref, "causal", self.precision, quantization, spread=True)
            return (tokenizer, Scorers(loaded, "causal", self.precision)), loaded

        self.tokenizer, self.scorers = kept(model_ref, ("generate", self.precision, quantization), load)
        self.model, self.options = self.scorers.model, options
        self._times_asked: Counter[str] = Counter()

    @cached_property
    def chat(self) -> ChatFormat:
        return ChatFormat(self.tokenizer)

    def prompt_for(self, turns: list[Message]) -> str:
        self.chat.template.check(self.options)
        self.chat.require_expressible(turns, self.options)
        return self.chat.prompt(turns, self.options)

    def room(self, prompt: Sequence[int]) -> int:
        return room_after(self.model.config, len(prompt), self.params.max_new_tokens)

    def complete(
        self, prompts: list[list[int]], replying: bool = False, on_text: Callable[[str], None] | None = None
    ) -> list[str]:
        """`replying` also stops at the end of the assistant's turn. `on_text` gets one prompt's text as it comes."""
        for prompt in prompts:
            if self.room(prompt) <= 0:
                raise UserError(f"a prompt of {len(prompt):,} tokens leaves the model no room to write")
        stop = [*self.stop, *(self.chat.turn_marks if replying else ())]
        stop_ids = stop_ids_of(self.model, *(self.chat.stop_ids() if replying else [self.tokenizer.eos_token_id]))
        reach = max((len(mark.encode()) for mark in stop), default=0) + 1  # a token holds at least a byte
        hidden = "tools" not in self.options  # special tokens may be all that tells a call from an answer

        def text_of(prompt: list[int], new: list[int]) -> str:
            context, new = prompt[-_CONTEXT:], [token for token in new if token not in stop_ids]
            whole, known = (self.tokenizer.decode(ids, skip_special_tokens=hidden) for ids in (context + new, context))
            text = whole[len(known) :]
            text = text[: min((text.index(mark) for mark in stop if mark in text), default=None)]
            return text.strip() if replying else text

        stream = _Stream(stop, on_text) if on_text else None

        def has_stop_string(new: list[int]) -> bool:
            if stream and self.params.beams == 1:  # a beam's tokens can still change
                stream.send_settled(text_of(prompts[0], new))
            ending = self.tokenizer.decode(new[-reach:], skip_special_tokens=True) if stop else ""
            return any(mark in ending for mark in stop)

        packed = self.scorers.suited_to(len(prompts)).packed if self.params.beams == 1 else None
        results = Generator(self.model, self.precision, packed).generate_batch(
            list(map(self._request, prompts)), replace(self.params, stop_token_ids=stop_ids), has_stop_string
        )
        texts = [text_of(prompt, only.token_ids) for prompt, (only,) in zip(prompts, results, strict=True)]
        if stream:
            stream.send(texts[0])
        return texts

    def _request(self, prompt: list[int]) -> Request:
        """Its seed follows from the prompt, and not from its place in a list. Asked again, it gets another sample."""
        if self.seed is None or self.params.greedy:
            return Request(prompt)
        key = storage.digest(prompt)
        self._times_asked[key] += 1
        return Request(prompt, int(storage.digest([int(self.seed), key, self._times_asked[key]]), 16))


class _Stream:
    def __init__(self, stop: Sequence[str], on_text: Callable[[str], None]) -> None:
        self.stop, self.on_text, self.sent = stop, on_text, 0

    def send_settled(self, text: str) -> None:
        """Hold back what may yet become a stop string or a whole character."""
        text = text.rstrip("\ufffd")
        doubtful = [size for mark in self.stop for size in range(1, len(mark)) if text.endswith(mark[:size])]
        self.send(text[: len(text) - max(doubtful, default=0)].rstrip())

    def send(self, text: str) -> None:
        if len(text) > self.sent:
            self.on_text(text[self.sent :])
            self.sent = len(text)
