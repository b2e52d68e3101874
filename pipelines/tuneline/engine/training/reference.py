"""The reference: the model as it is before the first step. It is scored once, so no second model stays in memory."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tuneline.console import progress
from tuneline.data.example import Example
from tuneline.devices import processes
from tuneline.devices.device import current_device
from tuneline.devices.sharding import gathered_head
from tuneline.engine.training.engine import Engine
from tuneline.engine.training.steps import MicroBatch, Step, StepSource
from tuneline.objectives.base import REFERENCE


def score_reference(engine: Engine, wrapped: Any, source: StepSource, precision: str) -> list[tuple[int, list[float]]]:
    """Each example's completions, scored in the very micro-batch where the run first meets it.

    The policy's first scores then equal these to the last bit, in any precision.
    """
    scores: dict[int, list[float]] = {}
    met: set[int] = set()
    first_epoch = min(source.total, source.steps_per_epoch)

    def score(part: MicroBatch, _: bool) -> None:
        if engine.is_independent and met.issuperset(part.indices):
            return
        ends = np.cumsum([len(example.branches()) for example in part.examples])
        by_example = engine.completion_log_probs(wrapped, part.examples).cpu().tensor_split(ends[:-1].tolist())
        if part.scale:
            scores.update({i: own.tolist() for i, own in zip(part.indices, by_example, strict=True) if i not in met})

    wrapped.train()  # 8-bit layers can compute otherwise in eval mode
    with (
        torch.no_grad(),
        gathered_head(engine.model),
        current_device().autocast(precision),
        progress("scoring the reference", first_epoch) as advance,
    ):
        for number in range(source.total):
            step = source.step(number)
            if step.keys() - met:
                engine.run_step(step, score)
            met.update(step)
            advance(number < first_epoch)
    return [item for part in processes.gather(scores) for item in part.items()]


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
