"""A model's outputs for examples, in their order, packed if the model passes the start-up check."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from tuneline import hardware, processes
from tuneline.allocator import Ceiling
from tuneline.console import progress, say
from tuneline.data.examples import Example
from tuneline.engine.attention import Unpackable
from tuneline.engine.batch import Layout, all_targets, pack, targets_of
from tuneline.engine.forward import PackedModel
from tuneline.engine.frozen import inferring
from tuneline.engine.head import pick
from tuneline.engine.padded import padded_logits
from tuneline.engine.steps import split, split_padded
from tuneline.engine.verify import verified
from tuneline.errors import UserError
from tuneline.models.describe import Head

T = TypeVar("T")
_BATCH_TOKENS = 2048


def in_batches(batches: list[list[int]], compute: Callable[[list[int]], Sequence[T]], label: str) -> list[T]:
    """Share batches of indices out among the processes, and give each of them every result, by index."""
    mine = batches[processes.rank() :: processes.count()]
    results: dict[int, T] = {}
    ceiling = Ceiling()
    with progress(label, sum(map(len, mine))) as advance:
        for batch in mine:
            results.update(zip(batch, compute(batch), strict=True))
            advance(len(batch))
            ceiling.keep()
    everyone = {index: result for part in processes.gather(results) for index, result in part.items()}
    return [everyone[index] for index in sorted(everyone)]


@dataclass(frozen=True)
class Scorer:
    model: Any
    layout: Layout
    precision: str
    packed: PackedModel | None

    @classmethod
    def checked(
        cls, model: Any, head: Head, precision: str, sample: Sequence[Example], engine: str = "auto"
    ) -> "Scorer":
        """Packed if that gives the plain model's scores on `sample`. If not, `auto` says why and `packed` stops."""
        layout = Layout.of(model, head)
        if engine in ("auto", "packed"):
            try:
                return cls(model, layout, precision, verified(PackedModel(model, head), precision, sample))
            except Unpackable as reason:
                if engine == "packed":
                    raise UserError(f"the packed engine cannot run this model: {reason}. Use `engine: auto`.") from None
                say(f"  using padded batches, since this model cannot be packed: {reason}")
        return cls(model, layout, precision, None)

    def log_probs(self, examples: Any) -> list[np.ndarray]:
        """For each example, the log-probability of each of its targets."""

        def compute(batch: list[Example]) -> Tensor:
            if self.packed:
                return self.packed.log_probs(pack(batch, self.layout, hardware.device()))
            return pick(self._logits(batch), all_targets(batch, hardware.device()))

        return self._over(examples, compute)

    def outputs(self, examples: Any, reduce: Callable[[Tensor, Tensor], Tensor]) -> list[np.ndarray]:
        """For each example, its rows of `reduce(logits [S, V], targets [S])`."""
        return self._over(
            examples, lambda batch: reduce(self._logits(batch).float(), all_targets(batch, hardware.device()))
        )

    def _logits(self, batch: list[Example]) -> Tensor:
        if self.packed:
            return self.packed.logits(pack(batch, self.layout, hardware.device()))
        return padded_logits(self.model, batch, self.layout, hardware.device())

    def _over(self, examples: Any, compute: Callable[[list[Example]], Tensor]) -> list[np.ndarray]:
        def run(indices: list[int]) -> list[np.ndarray]:
            batch = [examples[index] for index in indices]
            counts = [len(targets_of(example)) for example in batch]
            return np.split(compute(batch).float().cpu().numpy(), np.cumsum(counts)[:-1])

        sizes = np.array([example.size(self.layout.head) for example in examples])
        order = np.argsort(-sizes, kind="stable").tolist()
        batches = (split if self.packed else split_padded)(order, sizes, _BATCH_TOKENS)
        with inferring(self.model, self.precision), self.packed.active() if self.packed else nullcontext():
            return in_batches(batches, run, "scoring")
