"""Decoding on packed rows: no prompt is padded or computed twice, and a sequence that has finished leaves the row."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from tuneline.devices.cpu_linear import frozen_linear
from tuneline.devices.device import current_device
from tuneline.engine.generation.cache import KVCache
from tuneline.engine.generation.sampling import Sampler
from tuneline.engine.packing.batch import PackedRow
from tuneline.engine.packing.head import product_dtype
from tuneline.engine.packing.model import PackedModel


class PackedDecoder:
    """For as long as the weights stay as they are."""

    def __init__(self, packed: PackedModel) -> None:
        self.packed, self.device = packed, current_device()
        self.output_layer: Callable[[Tensor], Tensor] | None = None
        if head := packed.fused_head:  # rounded once, and not for every token
            product, vocab = frozen_linear(*head.for_product(product_dtype(head.layer.weight))), head.layer.out_features
            self.output_layer = lambda hidden: product(hidden)[..., :vocab]  # spare outputs would draw random numbers

    def decode(self, sampler: Sampler) -> None:
        sequences, n = sampler.sequences, sampler.params.n
        prompts, limits = np.array([(len(sequence.context), sequence.limit) for sequence in sequences[::n]]).T
        cache = KVCache(prompts, limits, self.device, n)
        rows, step = (
            list(range(len(sequences))),
            partial(next_logits, self.packed, cache, output_layer=self.output_layer),
        )
        with self.packed.active():
            logits = step(rows[::n], [sequence.context for sequence in sequences[::n]])
            sampler.advance(rows, logits.repeat_interleave(n, dim=0))
            while rows := sampler.unfinished():
                newest = [sequences[row].completion.token_ids[-1:] for row in rows]
                sampler.advance(rows, step(rows, newest))


def next_logits(
    packed: PackedModel,
    cache: KVCache,
    rows: list[int],
    tokens: Any,
    output_layer: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """Feed each of these sequences its new tokens, and return the logits after the last: [rows, V]."""
    counts, device = np.array(list(map(len, tokens))), cache.device
    packing, positions = cache.extend(rows, counts)
    inputs = {"input_ids": np.concatenate(tokens), "position_ids": positions + packed.layout.position_offset}
    tensors = {name: device.tensor(ids.astype(np.int64)[None]) for name, ids in inputs.items()}
    return packed.logits(PackedRow(tensors, packing, device.tensor(counts.cumsum() - 1), np.array(rows)), output_layer)
