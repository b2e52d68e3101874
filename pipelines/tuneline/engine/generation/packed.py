"""Decoding on packed rows: no prompt is padded or computed twice, and a sequence that has finished leaves the row."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from tuneline.devices.cpu_linear import frozen_linear
from tuneline.devices.device import current_device
from tuneline.engine.generation.cache import KVCache
from tuneline.engine.generation.sampling import Sampler
from tuneline.engine.packing.batch import PackedRow
from tuneline.engine.packing.head import for_product, product_dtype
from tuneline.engine.packing.model import PackedModel


class PackedDecoder:
    """For as long as the weights stay as they are."""

    def __init__(self, packed: PackedModel) -> None:
        self.packed, self.device = packed, current_device()
        self.output_layer: Callable[[Tensor], Tensor] | None = None
        if (layer := packed.output_layer) is not None:  # rounded once, and not for every token
            self.output_layer = frozen_linear(*for_product(layer.weight, layer.bias, product_dtype(layer.weight)))

    def decode(self, sampler: Sampler) -> None:
        sequences, n = sampler.sequences, sampler.params.n
        cache = KVCache(np.array([len(sequence.context) + sequence.limit for sequence in sequences]), self.device)
        rows = list(range(len(sequences)))
        with self.packed.active():
            # A prompt's first completion computes it, and the others start from a copy.
            logits = self._logits(cache, rows[::n], [sequence.context for sequence in sequences[::n]])
            if n > 1:
                cache.copy([row - row % n for row in rows], rows)
            sampler.advance(rows, logits.repeat_interleave(n, dim=0))
            while rows := sampler.unfinished():
                newest = [sequences[row].completion.token_ids[-1:] for row in rows]
                sampler.advance(rows, self._logits(cache, rows, newest))

    def _logits(self, cache: KVCache, rows: list[int], tokens: Sequence[Sequence[int]]) -> Tensor:
        """[rows, V], after the last of each one's new tokens."""
        counts = np.array(list(map(len, tokens)))
        packing, positions = cache.extend(rows, counts)
        inputs = {"input_ids": np.concatenate(tokens), "position_ids": positions + self.packed.layout.position_offset}
        tensors = {name: self.device.tensor(ids.astype(np.int64)[None]) for name, ids in inputs.items()}
        return self.packed.logits(
            PackedRow(tensors, packing, self.device.tensor(counts.cumsum() - 1)), self.output_layer
        )
