"""The one generator: for `generate`, `chat`, translation, the stop rate and sampling during training."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from tuneline.devices import processes
from tuneline.devices.device import current_device
from tuneline.devices.sharding import is_sharded
from tuneline.engine.batching import fair_share, group_packed, group_padded, in_batches
from tuneline.engine.footprint import cached_token_bytes
from tuneline.engine.generation.packed import PackedDecoder
from tuneline.engine.generation.sampling import Completion, Request, Sampler, SamplingParams, Watcher
from tuneline.engine.generation.stock import beam_search, decode_padded, ignores_left_padding
from tuneline.engine.packing.model import PackedModel
from tuneline.engine.packing.rope import long_rope_limit
from tuneline.engine.scorer import inferring
from tuneline.models.describe import context_length

_CPU_SLOTS, _GPU_SLOTS = 2**14, 2**18  # the most in a batch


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
        packed = self.packed if self.packed and self.packed.decodes and params.beams == 1 else None
        batches = self._batches(requests, limits, params, packed is not None)
        with inferring(self.model, self.precision):
            decoder = packed and PackedDecoder(packed)

            def run(batch: list[int]) -> list[list[Completion]]:
                chosen, limit = [requests[index] for index in batch], limits[batch[0]]
                if limit <= 0:
                    return [[Completion() for _ in range(params.n)] for _ in batch]
                if params.beams > 1:
                    return beam_search(self.model, chosen, limit, params, watch)
                sampler = Sampler(self.model, chosen, [limits[index] for index in batch], params, watch)
                if decoder and not self._changes_rope(len(chosen[0].prompt_ids) + limit):
                    decoder.decode(sampler)
                else:
                    decode_padded(self.model, [request.prompt_ids for request in chosen], sampler)
                return sampler.completions()

            # Each new token gathers all of a sharded model, which takes as long for many prompts as for few.
            return in_batches(batches, run, "generating", "not at all" if is_sharded(self.model) else "freely")

    def _changes_rope(self, length: int) -> bool:
        """At its limit LongRoPE changes every position's frequencies, and the model's own `generate` sees to that."""
        return length > (long_rope_limit(self.model) or length)

    def _batches(
        self, requests: Sequence[Request], limits: list[int], params: SamplingParams, packed: bool
    ) -> list[list[int]]:
        lengths = [len(request.prompt_ids) for request in requests]
        ends = [length + max(limit, 1) for length, limit in zip(lengths, limits, strict=True)]
        may_differ = packed or len(set(lengths)) <= 1 or ignores_left_padding(self.model)

        def must_share(index: int) -> tuple[int, ...]:
            if self._changes_rope(ends[index]) or (params.beams > 1 and not params.greedy):
                return 0, index
            # A padded row goes on until its whole batch ends, and could run out of positions.
            return 1, min(limits[index], 1) if packed else limits[index], 0 if may_differ else lengths[index]

        order = sorted(range(len(requests)), key=lambda index: (must_share(index), -ends[index]))
        sizes = [end * params.n * params.beams for end in ends]
        if packed:  # which keeps a prompt once
            sizes = [size - length * (params.n - 1) for size, length in zip(sizes, lengths, strict=True)]
        group = group_packed if packed else group_padded
        budget = self._cache_slots() if is_sharded(self.model) else min(self._cache_slots(), fair_share(sizes))
        return [batch for _, alike in groupby(order, must_share) for batch in group(list(alike), sizes, budget)]

    def _cache_slots(self) -> int:
        """As many as half of the free memory holds, with their prefill; a power of two, so that it seldom varies."""
        slot = cached_token_bytes(self.model.config, self.precision)
        most = _CPU_SLOTS if current_device().is_cpu else _GPU_SLOTS
        halvings = max(0, math.ceil(math.log2(2 * slot * most / max(1, current_device().free_memory()))))
        return most >> processes.largest([halvings])[0]


def room_after(config: Any, prompt_length: int, wanted: int) -> int:
    """How many of the `wanted` new tokens the model has positions for."""
    used = 1 if config.is_encoder_decoder else prompt_length
    return min(wanted, (context_length(config) or used + wanted) - used)


def stop_ids_of(model: Any, *others: int | None) -> list[int]:
    """These tokens, and those that the model's own settings end on."""
    own = model.generation_config.eos_token_id
    tokens = (*others, *(own if isinstance(own, list) else [own]))
    return list(dict.fromkeys(token for token in tokens if token is not None))
