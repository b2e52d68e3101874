"""A language model that continues prompts: how it chooses tokens, where it stops, and its text as it comes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from tuneline import hardware
from tuneline.data.chat import ChatFormat
from tuneline.data.examples import IGNORE, Example
from tuneline.errors import UserError
from tuneline.inference.decoding import continue_all, room_after, stop_ids_of
from tuneline.inference.scorers import Scorers
from tuneline.models.describe import head_of, load_config, load_tokenizer
from tuneline.models.load import load_for_inference
from tuneline.models.locate import locate_model

_CONTEXT = 4  # tokens of the prompt that are decoded with the new ones, or SentencePiece would lose the first space


@dataclass(frozen=True)
class Decoding:
    """Greedy, unless `temperature`, `top_k` or `top_p` is given."""

    max_new_tokens: int
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    beams: int = 1
    seed: int | None = None
    stop: Sequence[str] = ()

    def __post_init__(self) -> None:
        valid = {
            "max_new_tokens must be at least 1": self.max_new_tokens >= 1,
            "temperature must not be negative": self.temperature is None or self.temperature >= 0,
            "top_k must be at least 1": self.top_k is None or self.top_k >= 1,
            "top_p must be above 0 and at most 1": self.top_p is None or 0 < self.top_p <= 1,
            "beams must be at least 1": self.beams >= 1,
            "a stop string must not be empty": all(self.stop),
        }
        if problems := [problem for problem, fine in valid.items() if not fine]:
            raise UserError(problems[0])

    @property
    def options(self) -> dict[str, Any]:
        if self.temperature == 0 or (self.temperature, self.top_k, self.top_p) == (None, None, None):
            return {"num_beams": self.beams}
        sampling = {"temperature": float(self.temperature or 1), "top_k": self.top_k or 0, "top_p": self.top_p or 1.0}
        return {"num_beams": self.beams, "do_sample": True} | sampling


class Writer:
    def __init__(
        self, model: str | Path, decoding: Decoding, quantization: str | None, precision: str, trust_remote_code: bool
    ) -> None:
        location = locate_model(model, trust_remote_code=trust_remote_code)
        if head_of(location) not in ("causal", "bare"):
            raise UserError(f"{model} does not continue text; try `tuneline predict`")
        self.decoding, self.tokenizer = decoding, load_tokenizer(location)
        self.precision = hardware.inference_precision(precision, load_config(location).dtype)
        self.model = load_for_inference(location, "causal", self.precision, quantization, spread=True)
        self.scorers = Scorers(self.model, "causal", self.precision)
        torch.seed() if decoding.seed is None else torch.manual_seed(decoding.seed)

    @cached_property
    def chat(self) -> ChatFormat:
        return ChatFormat(self.tokenizer)

    def room(self, prompt: Sequence[int]) -> int:
        return room_after(self.model.config, len(prompt), self.decoding.max_new_tokens)

    def write(
        self, prompts: list[list[int]], replying: bool = False, on_text: Callable[[str], None] | None = None
    ) -> list[str]:
        """`replying` also stops at the end of the assistant's turn. `on_text` gets one prompt's text as it comes."""
        for prompt in prompts:
            if self.room(prompt) <= 0:
                raise UserError(f"a prompt of {len(prompt):,} tokens leaves the model no room to write")
        stop = [*self.decoding.stop, *(self.chat.turn_marks if replying else ())]
        stop_ids = stop_ids_of(self.model, *(self.chat.stop_ids() if replying else [self.tokenizer.eos_token_id]))

        def text_of(prompt: list[int], new: list[int]) -> str:
            context, new = prompt[-_CONTEXT:], [token for token in new if token not in stop_ids]
            whole, known = (self.tokenizer.decode(ids, skip_special_tokens=True) for ids in (context + new, context))
            text = whole[len(known) :]
            text = text[: min((text.index(mark) for mark in stop if mark in text), default=None)]
            return text.strip() if replying else text

        options = self.decoding.options
        if options == {"num_beams": 1} and not on_text:
            options["packed"] = self.scorers.suited_to(list(map(_for_checking, prompts))).packed
        if stop:
            reach = max(len(mark.encode()) for mark in stop) + 1  # a token holds at least a byte
            options["is_done"] = lambda new: any(
                mark in self.tokenizer.decode(new[-reach:], skip_special_tokens=True) for mark in stop
            )
        stream = _Stream(lambda new: text_of(prompts[0], new), stop, on_text) if on_text else None
        if stream and self.decoding.beams == 1:
            options["streamer"] = stream
        limits = [self.decoding.max_new_tokens] * len(prompts)
        outputs = continue_all(self.model, prompts, limits, stop_ids, self.precision, **options)
        texts = list(map(text_of, prompts, outputs))
        if stream:
            stream.send(texts[0])
        return texts


def _for_checking(prompt: list[int]) -> Example:
    """The prompt and one more token, with the later half scored."""
    ids = [*prompt, prompt[-1]]
    return Example(ids, [IGNORE] * (len(ids) // 2) + ids[len(ids) // 2 :])


class _Stream:
    """Holds back what may yet become a stop string or a whole character."""

    def __init__(
        self, text_of: Callable[[list[int]], str], stop: Sequence[str], on_text: Callable[[str], None]
    ) -> None:
        self.text_of, self.stop, self.on_text = text_of, stop, on_text
        self.tokens: list[int] = []
        self.sent = 0

    def put(self, tokens: torch.Tensor) -> None:
        if tokens.ndim == 1:  # the prompt comes as a batch
            self.tokens += tokens.tolist()
            text = self.text_of(self.tokens).rstrip("\ufffd")
            doubtful = [size for mark in self.stop for size in range(1, len(mark)) if text.endswith(mark[:size])]
            self.send(text[: len(text) - max(doubtful, default=0)].rstrip())

    def send(self, text: str) -> None:
        if len(text) > self.sent:
            self.on_text(text[self.sent :])
            self.sent = len(text)

    def end(self) -> None:
        """The rest is sent once the text is final."""
