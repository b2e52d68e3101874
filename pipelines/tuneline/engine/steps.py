"""Which examples make each step, and how a step is split across processes and passes.

Every process works all of this out for itself, from the seed and the epoch alone. So nothing is communicated, a
resumed run sees the very same steps, and a step has the same examples on any number of devices.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from tuneline import processes
from tuneline.data.examples import Example
from tuneline.engine.batch import Layout
from tuneline.engine.losses import Objective
from tuneline.errors import UserError
from tuneline.recipe.sections import Train

View = Callable[[Example, int, int], Example]  # an example as it is seen, given the epoch and its index


def split(indices: Sequence[int], sizes: Any, budget: int) -> list[list[int]]:
    """Consecutive groups of at most `budget` in total size. What is larger than that goes alone."""
    groups: list[list[int]] = []
    room = -1
    for index in indices:
        if sizes[index] > room:
            groups.append([])
            room = budget
        groups[-1].append(index)
        room -= sizes[index]
    return groups


def split_padded(longest_first: Sequence[int], sizes: Any, budget: int) -> list[list[int]]:
    """The same for groups in which every member is padded to the size of the first."""
    groups, start = [], 0
    while start < len(longest_first):
        groups.append(list(longest_first[start : start + max(1, budget // sizes[longest_first[start]])]))
        start += len(groups[-1])
    return groups


def count_steps(examples: int, batch_size: int, train: Train) -> tuple[int, int]:
    """Steps in an epoch and in all."""
    per_epoch = examples // batch_size if train.dataloader_drop_last else math.ceil(examples / batch_size)
    if not per_epoch:
        raise UserError(
            f"`dataloader_drop_last` leaves nothing: {examples} examples do not fill a batch of {batch_size}"
        )
    return per_epoch, train.max_steps if train.max_steps > 0 else math.ceil(train.num_train_epochs * per_epoch)


@dataclass(frozen=True)
class Pass:
    """A forward and backward pass. Its summed loss times `scale`, averaged over processes, adds to the step's."""

    indices: list[int]
    examples: list[Example]
    scale: float


@dataclass
class Steps:
    """The Trainer's data loader: it yields `{"passes": [...], "tokens": n}` for each optimizer step."""

    dataset: Any
    view: View
    objective: Objective
    layout: Layout
    train: Train
    batch_size: int
    seed: int
    budget: int = 0  # tokens in a pass; 0 for the stock engines, which take `per_device_train_batch_size` examples
    epoch: int = 0
    skipped: int = 0

    def __len__(self) -> int:
        return count_steps(len(self.dataset), self.batch_size, self.train)[0]

    @property
    def total(self) -> int:
        return count_steps(len(self.dataset), self.batch_size, self.train)[1]

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[dict[str, Any]]:
        order = np.arange(len(self.dataset))
        if self.train.train_sampling_strategy == "random":  # the order that the stock Trainer has for this seed
            order = torch.randperm(len(order), generator=torch.Generator().manual_seed(self.seed + self.epoch)).numpy()
        for step in range(self.skipped, len(self)):
            yield self._step(order[step * self.batch_size : (step + 1) * self.batch_size].tolist())

    def whole_run(self) -> Iterator[dict[str, Any]]:
        for number in range(self.total):
            if number % len(self) == 0:
                epoch = iter(replace(self, epoch=number // len(self), skipped=0))
            yield next(epoch)

    def _step(self, indices: list[int]) -> dict[str, Any]:
        examples = {index: self.view(self.dataset[index], self.epoch, index) for index in indices}
        sizes = {index: example.size(self.layout.head) for index, example in examples.items()}
        world = processes.count()
        if self.budget:
            indices = sorted(indices, key=sizes.__getitem__, reverse=True)  # dealt out, this evens the processes' loads
            shares = [split(indices[rank::world], sizes, self.budget) for rank in range(world)]
        else:
            shares = [
                split(indices[rank::world], dict.fromkeys(indices, 1), self.train.per_device_train_batch_size)
                for rank in range(world)
            ]
        scale = world / sum(map(self.objective.weight, examples.values()))
        passes = [Pass(group, [examples[index] for index in group], scale) for group in shares[processes.rank()]]
        # Sharded models and TRL need every process in every pass. One that has run out repeats an example for nothing.
        filler = Pass(indices[-1:], [examples[indices[-1]]], 0.0)
        return {"passes": passes + [filler] * (max(map(len, shares)) - len(passes)), "tokens": sum(sizes.values())}
