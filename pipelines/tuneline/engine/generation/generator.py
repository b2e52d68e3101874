"""The one generator: for `generate`, `chat`, translation, the stop rate and sampling during training."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from tuneline.engine.batching import group_packed, group_padded, in_batches
from tuneline.engine.generation.packed import PackedDecoder
from tuneline.engine.generation.sampling import Completion, Request, Sampler, SamplingParams, Watcher
from tuneline.engine.generation.stock import beam_search, decode_padded
from tuneline.engine.packing.model import PackedModel
from tuneline.engine.scorer import inferring
from tuneline.models.describe import context_length

_BATCH_TOKENS = 16_384


@dataclass(frozen=True)
class Generator:
    """A request's result does not depend on the other requests, nor on `packed`, except by rounding."""

    model: Any
    precision: str
    packed: PackedModel | None = None  # for a causal model that has passed the start-up check

    def generate_batch(
        self, requests: Sequence[Request], params: SamplingParams, watch: Watcher = lambda _: False
    ) -> list[list[Completion]]:
        """For each request its `n` completions. One whose prompt fills the model's context gets no tokens."""
        limits = [
            room_after(self.model.config, len(request.prompt_ids), request.max_new_tokens or params.max_new_tokens)
            for request in requests
        ]
        with inferring(self.model, self.precision):
            decoder = PackedDecoder(self.packed) if self.packed and params.beams == 1 else None

            def run(batch: list[int]) -> list[list[Completion]]:
                chosen, limit = [requests[index] for index in batch], limits[batch[0]]
                if limit <= 0:
                    return [[Completion() for _ in range(params.n)] for _ in batch]
                if params.beams > 1:
                    return beam_search(self.model, chosen, limit, params, watch)
                sampler = Sampler(self.model, chosen, [limits[index] for index in batch], params, watch)
                if decoder:
                    decoder.decode(sampler)
                else:
                    decode_padded(self.model, [request.prompt_ids for request in chosen], sampler)
                return sampler.completions()

            return in_batches(_batches(requests, limits, params, packed=decoder is not None), run, "generating")


def _batches(requests: Sequence[Request], limits: list[int], params: SamplingParams, packed: bool) -> list[list[int]]:
    copies = params.n * params.beams
    sizes = [
        (len(request.prompt_ids) + max(limit, 1)) * copies for request, limit in zip(requests, limits, strict=True)
    ]
    order = sorted(range(len(requests)), key=lambda index: (-limits[index], -sizes[index]))
    if params.beams > 1 and not params.greedy:
        return [[index] for index in order]
    # A padded row goes on until the whole batch ends, and could run out of positions. So all have the same limit.
    alike = groupby(order, (lambda index: limits[index] > 0) if packed else limits.__getitem__)
    group = group_packed if packed else group_padded
    return [batch for _, indices in alike for batch in group(list(indices), sizes, _BATCH_TOKENS)]


def room_after(config: Any, prompt_length: int, wanted: int) -> int:
    """How many of the `wanted` new tokens the model has positions for."""
    used = 1 if config.is_encoder_decoder else prompt_length
    return min(wanted, (context_length(config) or used + wanted) - used)


def stop_ids_of(model: Any, *others: int | None) -> list[int]:
    """These tokens, and those that the model's own settings end on."""
    own = model.generation_config.eos_token_id
    tokens = (*others, *(own if isinstance(own, list) else [own]))
    return list(dict.fromkeys(token for token in tokens if token is not None))
