"""Which examples make each step, and how a step is split across processes and micro-batches.

Every process works all of this out for itself, from the seed and the step's number alone. So nothing is communicated,
a resumed run sees the very same steps, and a step has the same examples on any number of devices.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from tuneline.data.encoding.store import Examples
from tuneline.data.example import Example
from tuneline.devices import processes
from tuneline.engine.batching import group_packed
from tuneline.errors import UserError
from tuneline.objectives.base import Objective
from tuneline.recipe.sections import Train

Step = dict[int, Example]  # an optimizer step's examples, each under a number that stands for it in the whole run
Transform = Callable[[Example, int, int], Example]  # an example as it is seen, given the epoch and its index


class Prepared(NamedTuple):
    """A step as it is trained on, for a kind that needs the present model to make it: by sampling, say."""

    step: Step
    figures: dict[str, float]  # to log beside the loss
    samples: Sequence[dict[str, Any]] = ()  # a few, for the report


Prepare = Callable[[int, Step], Prepared]  # from a step's number and what its source gives; alike in every process


class StepSource(Protocol):
    """Where the loop gets its steps. Between two of them the model is a plain one, so a source may sample from it."""

    @property
    def total(self) -> int:
        """Steps in the whole run."""

    @property
    def steps_per_epoch(self) -> int: ...

    def step(self, number: int) -> Step:
        """Counted from 0. The same in every process."""

    def heaviest_step(self) -> list[Example]:
        """The most that a step could hold, longest first, to size memory by."""


@dataclass(frozen=True)
class StepLoader:
    """Steps from a data set, in the order that the stock Trainer has for this seed."""

    dataset: Examples
    transform: Transform
    train: Train
    batch_size: int
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        examples = len(self.dataset)
        if not self.train.dataloader_drop_last:
            return math.ceil(examples / self.batch_size)
        if examples < self.batch_size:
            raise UserError(
                f"`dataloader_drop_last` leaves nothing: {examples} examples do not fill a batch of {self.batch_size}"
            )
        return examples // self.batch_size

    @property
    def total(self) -> int:
        by_epochs = math.ceil(self.train.num_train_epochs * self.steps_per_epoch)
        return self.train.max_steps if self.train.max_steps > 0 else by_epochs

    def step(self, number: int) -> Step:
        epoch, within = divmod(number, self.steps_per_epoch)
        shuffled = self.train.train_sampling_strategy == "random"
        order = _order(len(self.dataset), self.seed + epoch if shuffled else None)
        indices = order[within * self.batch_size : (within + 1) * self.batch_size].tolist()
        return {index: self.transform(self.dataset[index], epoch, index) for index in indices}

    def heaviest_step(self) -> list[Example]:
        indices = np.argsort(-self.dataset.num_tokens, kind="stable")[: self.batch_size].tolist()
        return [self.transform(self.dataset[index], 0, index) for index in indices]


def in_steps(setting: float | None, total: int) -> int:
    """As in `TrainingArguments`, a value below 1 is a share of the run."""
    return 0 if setting is None else math.ceil(setting * total if setting < 1 else setting)


@lru_cache(maxsize=1)
def _order(count: int, seed: int | None) -> np.ndarray:
    if seed is None:
        return np.arange(count)
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed)).numpy()


@dataclass(frozen=True)
class MicroBatch:
    """One forward and backward pass. Its summed loss times `scale`, averaged over processes, adds to the step's."""

    indices: list[int]
    examples: list[Example]
    scale: float


def micro_batches(
    step: Step, objective: Objective, sizes: dict[int, int], budget: int, in_step: bool
) -> list[MicroBatch]:
    """This process's share of a step, in micro-batches whose `sizes` add up to at most `budget`.

    With `in_step` every process gets as many, as sharded models need.
    """
    world, step = processes.count(), dict(zip(step, objective.for_step(list(step.values())), strict=True))
    indices = sorted(step, key=sizes.__getitem__, reverse=True)  # dealt out, this evens the processes' loads
    shares = [group_packed(indices[rank::world], sizes, budget) for rank in range(world)]
    scale = world / sum(map(objective.weight, step.values()))
    mine = [MicroBatch(group, [step[index] for index in group], scale) for group in shares[processes.rank()]]
    filler = MicroBatch(indices[-1:], [step[indices[-1]]], 0.0)  # for a process that has run out
    return mine + [filler] * ((max(map(len, shares)) if in_step else 1) - len(mine))
