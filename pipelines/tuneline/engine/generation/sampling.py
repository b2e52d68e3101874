"""Choosing each sequence's next token. Whatever runs the model, its logits come here."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
import transformers
from torch import Tensor

from tuneline.devices import processes
from tuneline.devices.sharding import is_sharded
from tuneline.errors import UserError
from tuneline.models.describe import decoder_start_id

# What a checkpoint's generation_config.json says its model must or must not write. Nothing else in it counts.
CONSTRAINTS = ("sequence_bias", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "forced_bos_token_id")


@dataclass(frozen=True)
class SamplingParams:
    """Greedy, unless `temperature`, `top_k` or `top_p` is given."""

    max_new_tokens: int
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    beams: int = 1
    n: int = 1  # completions for each prompt
    logprobs: bool = False
    stop_token_ids: Sequence[int] = ()

    def __post_init__(self) -> None:
        valid = {
            "max_new_tokens must be at least 1": self.max_new_tokens >= 1,
            "temperature must not be negative": self.temperature is None or self.temperature >= 0,
            "top_k must be at least 1": self.top_k is None or self.top_k >= 1,
            "top_p must be above 0 and at most 1": self.top_p is None or 0 < self.top_p <= 1,
            "beams must be at least 1": self.beams >= 1,
            "n must be at least 1": self.n >= 1,
            "beam search gives one completion and no logprobs": self.beams == 1 or (self.n == 1 and not self.logprobs),
        }
        if problems := [problem for problem, fine in valid.items() if not fine]:
            raise UserError(problems[0])

    @property
    def greedy(self) -> bool:
        return self.temperature == 0 or (self.temperature, self.top_k, self.top_p) == (None, None, None)


@dataclass(frozen=True)
class Request:
    prompt_ids: Sequence[int]
    seed: int | None = None  # of this request's own random numbers; None for new ones each time
    max_new_tokens: int | None = None  # in place of that of the SamplingParams


@dataclass
class Completion:
    """`logprobs` are the model's own at the sampling temperature, before `top_k`, `top_p` and any constraint."""

    token_ids: list[int] = field(default_factory=list)  # with the stop token, if it came
    logprobs: list[float] = field(default_factory=list)
    finish_reason: Literal["stop", "length"] = "length"


Watcher = Callable[[list[int]], bool]  # sees a completion's tokens after each new one, and says whether it is done


@dataclass
class _Sequence:
    context: Sequence[int]  # what the decoder has before its first new token
    limit: int
    rng: torch.Generator | None
    completion: Completion = field(default_factory=Completion)

    @property
    def finished(self) -> bool:
        return self.completion.finish_reason == "stop" or len(self.completion.token_ids) >= self.limit


class Sampler:
    """The sequences of one batch, `n` for each request. None of them ever depends on another."""

    def __init__(
        self, model: Any, requests: Sequence[Request], limits: Sequence[int], params: SamplingParams, watch: Watcher
    ) -> None:
        self.params, self.watch, self.constraints = params, watch, _Constraints(model.generation_config)
        self.in_step = is_sharded(model)
        self.sequences = [
            _Sequence(
                [decoder_start_id(model)] if model.config.is_encoder_decoder else request.prompt_ids,
                limit,
                None if params.greedy else _rng(seed, model.device),
            )
            for request, limit in zip(requests, limits, strict=True)
            for seed in ([None] * params.n if params.greedy else np.random.SeedSequence(request.seed).spawn(params.n))
        ]

    def unfinished(self) -> list[int]:
        return [row for row, sequence in enumerate(self.sequences) if not sequence.finished]

    def advance(self, rows: Sequence[int], logits: Tensor) -> list[int]:
        """Give each of these sequences its next token, from their logits [rows, V]."""
        params, sequences = self.params, [self.sequences[row] for row in rows]
        temperature = params.temperature or 1.0
        allowed = self.constraints.apply(sequences, logits)
        if params.greedy:
            chosen = allowed.max(-1).indices  # `argmax` takes six times as long in bf16 on a CPU
        else:
            chosen = _sample(allowed.float() / temperature, params, [sequence.rng for sequence in sequences])
        if params.logprobs:
            logprobs = (logits.float() / temperature).log_softmax(-1).gather(1, chosen[:, None]).flatten()
            for sequence, logprob in zip(sequences, logprobs.tolist(), strict=True):
                sequence.completion.logprobs.append(logprob)
        tokens = chosen.tolist()
        if self.in_step:  # were rounding to end a sequence sooner in one process, the others would wait for ever
            tokens = processes.largest(tokens)
        for sequence, token in zip(sequences, tokens, strict=True):
            sequence.completion.token_ids.append(token)
            if self.watch(sequence.completion.token_ids) or token in params.stop_token_ids:
                sequence.completion.finish_reason = "stop"
        return tokens

    def completions(self) -> list[list[Completion]]:
        """By request."""
        everything, n = [sequence.completion for sequence in self.sequences], self.params.n
        return [everything[first : first + n] for first in range(0, len(everything), n)]


def _rng(seed: Any, device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(int(seed.generate_state(1, np.uint64)[0]))


def _sample(logits: Tensor, params: SamplingParams, rngs: Sequence[Any]) -> Tensor:
    """The largest logit after Gumbel noise. Unlike a cumulative sum, that is hardly ever changed by rounding."""
    if params.top_k:
        logits = transformers.TopKLogitsWarper(params.top_k)(None, logits)
    if params.top_p and params.top_p < 1:
        logits = transformers.TopPLogitsWarper(params.top_p)(None, logits)
    uniform = torch.stack([torch.rand(logits.shape[1], generator=rng, device=rng.device) for rng in rngs])
    gumbel = uniform.clamp_(min=1e-20).log_().neg_().log_().neg_()
    return gumbel.to(logits.device).add_(logits).argmax(-1)


class _Constraints:
    """A checkpoint's CONSTRAINTS, through transformers' own processors."""

    def __init__(self, config: Any) -> None:
        makers = {
            "sequence_bias": transformers.SequenceBiasLogitsProcessor,
            "bad_words_ids": lambda ids: transformers.NoBadWordsLogitsProcessor(ids, config.eos_token_id),
            "forced_bos_token_id": transformers.ForcedBOSTokenLogitsProcessor,
            "suppress_tokens": transformers.SuppressTokensLogitsProcessor,
        }
        settings = {name: getattr(config, name, None) for name in makers}
        self.processors = [makers[name](value) for name, value in settings.items() if value not in (None, [], {})]
        self.not_first, self.forces_bos = config.begin_suppress_tokens or [], config.forced_bos_token_id is not None

    def apply(self, sequences: Sequence[_Sequence], logits: Tensor) -> Tensor:
        if not self.processors and not self.not_first:
            return logits
        logits, by_length = logits.to(torch.float32, copy=True), defaultdict(list)
        for row, sequence in enumerate(sequences):
            by_length[len(sequence.context), len(sequence.completion.token_ids)].append(row)
        for (context, new), rows in by_length.items():
            ids = [[*sequences[row].context, *sequences[row].completion.token_ids] for row in rows]
            scores = logits[rows]
            for processor in self.processors:
                scores = processor(torch.tensor(ids, device=logits.device), scores)
            if new == (self.forces_bos and context == 1):  # the first token that is not forced
                scores[:, [token for token in self.not_first if token < scores.shape[1]]] = -torch.inf
            logits[rows] = scores
        return logits
