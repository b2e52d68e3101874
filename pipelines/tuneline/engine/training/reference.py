"""The reference: the model as it is before the first step. No second model is loaded for it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from tuneline.console import progress
from tuneline.data.example import Example
from tuneline.devices import processes
from tuneline.devices.device import current_device
from tuneline.devices.sharding import gathered_head, local_shard
from tuneline.engine.training.engine import Engine
from tuneline.engine.training.steps import MicroBatch, Step, StepSource
from tuneline.objectives.base import REFERENCE


def score_reference(engine: Engine, wrapped: Any, source: StepSource, precision: str) -> list[tuple[int, list[float]]]:
    """Each example's completions, scored in the very micro-batch where the run first meets it.

    The policy's first scores then equal these to the last bit, in any precision.
    """
    parts: list[Tensor] = []  # left on the device, so that a GPU is not waited for
    owners: list[tuple[int | None, int]] = []  # each example's index, if this score is to be kept, and its completions
    met: set[int] = set()
    first_epoch = min(source.total, source.steps_per_epoch)

    def score(part: MicroBatch, _: bool) -> None:
        if engine.is_independent and met.issuperset(part.indices):
            return
        parts.append(engine.completion_log_probs(wrapped, part.examples))
        for index, example in zip(part.indices, part.examples, strict=True):
            owners.append((index if part.scale and index not in met else None, len(example.branches())))

    wrapped.train()  # 8-bit layers can compute otherwise in eval mode
    with (
        torch.no_grad(),
        gathered_head(engine.model),
        current_device().autocast(precision),
        engine.scoring(),
        progress("scoring the reference", first_epoch) as advance,
    ):
        for number in range(source.total):
            step = source.step(number)
            if step.keys() - met:
                engine.run_step(step, score)
            met.update(step)
            advance(number < first_epoch)
    values = iter(torch.cat(parts).tolist() if parts else ())
    scores = {index: list(islice(values, completions)) for index, completions in owners}
    return [(index, own) for part in processes.gather(scores) for index, own in part.items() if index is not None]


@dataclass(frozen=True)
class WithReference:
    """A step source whose examples carry those scores."""

    source: StepSource
    scores: dict[int, list[float]]

    @property
    def total(self) -> int:
        return self.source.total

    @property
    def steps_per_epoch(self) -> int:
        return self.source.steps_per_epoch

    def step(self, number: int) -> Step:
        step = self.source.step(number)
        return {index: example.with_extras(**{REFERENCE: self.scores[index]}) for index, example in step.items()}

    def heaviest_step(self) -> list[Example]:
        return self.source.heaviest_step()


class StartingWeights:
    """For examples that are not known before training: a copy of just the weights that are trained.

    With LoRA that is small, and it is right whatever else trains, such as new tokens or an adapter on an adapter.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self.copies = [local_shard(weight).clone() for weight in self._trained()]

    def _trained(self) -> list[Tensor]:
        return [weight for weight in self.model.parameters() if weight.requires_grad]

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Meanwhile the model is the reference."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for at, weight in enumerate(self._trained()):
            if hasattr(weight, "to_local"):  # FSDP keeps a view of the shard, so the values must move
                other, self.copies[at] = self.copies[at], local_shard(weight).clone()
                local_shard(weight).copy_(other)
            else:
                weight.data, self.copies[at] = self.copies[at], weight.data
