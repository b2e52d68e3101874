"""A model's outputs for examples, in their order, packed if the model passes the start-up check."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from tuneline.console import say
from tuneline.data.example import Example
from tuneline.devices import launch
from tuneline.devices.cpu_linear import frozen_layers
from tuneline.devices.device import DTYPES, current_device
from tuneline.devices.sharding import gathered_head, is_sharded, shard
from tuneline.engine.batching import fair_share, group_packed, group_padded, in_batches
from tuneline.engine.generation.stock import ignores_left_padding
from tuneline.engine.layout import Layout
from tuneline.engine.packing.attention import Unpackable
from tuneline.engine.packing.batch import pack
from tuneline.engine.packing.head import selective_log_softmax
from tuneline.engine.packing.model import PackedModel
from tuneline.engine.padded import padded_logits, target_ids
from tuneline.engine.startup_check import checked_packing, require_causal
from tuneline.errors import UserError
from tuneline.models.describe import Head
from tuneline.patching import Patch, patch_attrs

_BATCH_TOKENS = 2048
_FROZEN: WeakKeyDictionary[Any, dict[Any, list[Patch]]] = WeakKeyDictionary()


@contextmanager
def inferring(model: Any, precision: str) -> Iterator[None]:
    """All that goes with running a model without training it. It is left in eval mode."""
    device, frozen = current_device(), [] if is_sharded(model) else _frozen_layers(model, precision)
    head = gathered_head(model.eval())
    with torch.no_grad(), head, device.reusing_memory(), device.autocast(precision), patch_attrs(frozen):
        yield


def _frozen_layers(model: Any, precision: str) -> list[Patch]:
    """A model that is never trained keeps its rearranged weights from one call to the next."""
    if any(weight.requires_grad for weight in model.parameters()):
        return frozen_layers(model, DTYPES[precision])
    known = _FROZEN.setdefault(model, {})
    if (key := (precision, id(current_device()))) not in known:
        known[key] = frozen_layers(model, DTYPES[precision])
    return known[key]


def cannot_be_packed(reason: Unpackable) -> UserError:
    return UserError(f"the packed engine cannot run this model: {reason}. Use `engine: auto`.")


@dataclass(frozen=True)
class Scorer:
    model: Any
    layout: Layout
    precision: str
    packed: PackedModel | None

    @classmethod
    def checked(cls, model: Any, head: Head, precision: str, engine: str = "auto") -> Scorer:
        """Packed if the model passes the start-up check. If not, `auto` says why and `packed` stops.

        Under FSDP2 the checks stream the model through the GPU, and then it is sharded.
        """
        layout, packed = Layout.of(model, head), None
        if engine in ("auto", "packed"):
            try:
                packed = checked_packing(model, head, precision)
            except Unpackable as reason:
                if engine == "packed":
                    raise cannot_be_packed(reason) from None
                say(f"  using padded batches, since this model cannot be packed: {reason}")
        if head == "causal" and packed is None:
            require_causal(model)
        if launch.uses_fsdp2():
            if head == "causal" and not (packed and packed.decodes):
                ignores_left_padding(model)  # remembered, since it cannot be tried on shards
            shard(model, precision)
        return cls(model, layout, precision, packed)

    def log_probs(self, examples: Any, temperature: float = 1.0) -> list[np.ndarray]:
        """For each example, the log-probability of each of its targets."""
        if (packed := self.packed) is None:
            return self.outputs(examples, partial(selective_log_softmax, temperature=temperature))
        device = current_device()
        return self.each(examples, lambda batch: packed.log_probs(pack(batch, self.layout, device), temperature))

    def outputs(self, examples: Any, reduce: Callable[[Tensor, Tensor], Tensor]) -> list[np.ndarray]:
        """For each example, its rows of `reduce(logits [S, V], targets [S])`."""
        device = current_device().torch_device
        return self.each(examples, lambda batch: reduce(self.logits(batch).float(), target_ids(batch, device)))

    def logits(self, batch: Sequence[Example]) -> Tensor:
        """[S, V], within `each`."""
        if self.packed:
            return self.packed.logits(pack(batch, self.layout, current_device()).row)
        return padded_logits(self.model, batch, self.layout, current_device().torch_device)

    def logits_alone(self, batch: Sequence[Example]) -> Tensor:
        """The same at any time, and in this process alone. So a teacher follows its student's micro-batches."""
        active = self.packed.active() if self.packed else nullcontext()
        with torch.no_grad(), gathered_head(self.model), current_device().autocast(self.precision), active:
            return self.logits(batch)

    def each(self, examples: Any, compute: Callable[[list[Example]], Tensor]) -> list[np.ndarray]:
        """For each example, its rows of `compute(batch)`, which has one for each token in the loss."""

        def run(indices: list[int]) -> list[np.ndarray]:
            batch = [examples[index] for index in indices]
            counts = [np.count_nonzero(example.weights) for example in batch]
            values = compute(batch).float().cpu().numpy()
            if self.precision == "fp16" and not np.isfinite(values).all():
                raise UserError("this model's activations overflow in fp16; set its precision to fp32")
            return np.split(values, np.cumsum(counts)[:-1])

        sizes = np.array([example.num_tokens for example in examples])
        order = np.argsort(-sizes, kind="stable").tolist()
        batches = (group_packed if self.packed else group_padded)(order, sizes, min(_BATCH_TOKENS, fair_share(sizes)))
        with inferring(self.model, self.precision), self.packed.active() if self.packed else nullcontext():
            return in_batches(batches, run, "scoring", "in step" if is_sharded(self.model) else "freely")
