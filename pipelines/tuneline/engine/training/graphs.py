"""Taking Python out of a GPU's step: forward and backward are replayed as a CUDA graph.

The optimizer, clipping, the schedule and the exchange between processes stay outside, and behave as without it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tuneline.console import warn
from tuneline.devices.device import current_device, is_out_of_memory
from tuneline.engine.packing.batch import Batch
from tuneline.engine.training.comparison import measure, require_same
from tuneline.errors import first_line

STEPS_TO_REPAY_GRAPHS = 200
_MOST_GRAPHS = 128


@dataclass(frozen=True)
class _Graph:
    inputs: list[Tensor]
    replay: Callable[[], None]


class Replay:
    """One graph for each shape of batch. A graph reads its batch from fixed tensors and adds into fixed gradients."""

    def __init__(self, model: Any, sums_of: Callable[[Batch], Tensor], count: int) -> None:
        """`sums_of` gives `count` numbers, of which the first is the loss."""
        self.model, self.sums_of, self.device = model, sums_of, current_device()
        self.recorder = self.device.graph_recorder()
        self.scale, self.sums = (torch.zeros(shape, device=self.device.torch_device) for shape in ((), (count,)))
        self.gradients: dict[Tensor, Tensor] = {}
        self.graphs: dict[tuple[Any, ...], _Graph] = {}
        self.has_started, self.most_graphs = False, _MOST_GRAPHS

    def start(self, batches: Sequence[Batch]) -> None:
        """Record these, largest first, and raise a RuntimeError unless each replays as it runs plainly.

        Graphs keep their memory to themselves, and may leave none for a plain run. So all of those come first, and
        later graphs are made without one: they differ from these only in their sizes, and fit in the first one's pool.
        """
        scales = [1 / len(batch.targets.ids) for batch in batches]  # fp16 could not hold the gradient of a sum
        plain = [partial(self._run_plainly, *pair) for pair in zip(batches, scales, strict=True)]
        expected = [measure(self.model, work) for work in plain]
        if any(batch.row.packing.cut_into_blocks for batch in batches):
            raise RuntimeError("no attention kernel takes this model's dropout here")
        self.recorder.warm_up(plain[-1])
        # A weight that the loss does not reach must keep None for a gradient, or weight decay would move it.
        reached = [weight for weight in self.model.parameters() if weight.grad is not None]
        self.model.zero_grad()
        self.device.release_memory()
        self.gradients = {weight: torch.zeros_like(weight) for weight in reached}
        for batch, scale, plainly in zip(batches, scales, expected, strict=True):
            require_same(measure(self.model, partial(self.backward, batch, scale)), plainly)
        self.has_started = True

    def backward(self, batch: Batch, scale: float | Tensor) -> Tensor:
        """Add the gradient of `scale` times the batch's loss, and return its sums."""
        self._attach_gradients()
        shape = batch.shape()
        if shape not in self.graphs and len(self.graphs) < self.most_graphs:
            self._record(batch)
        if (graph := self.graphs.get(shape)) is None:
            return self._run_plainly(batch, scale)
        for fixed, tensor in zip(graph.inputs, batch.tensors(), strict=True):
            fixed.copy_(tensor)
        self.scale.fill_(scale)
        graph.replay()
        return self.sums.clone()

    def _record(self, batch: Batch) -> None:
        try:
            with torch.compiler.set_stance("eager_on_recompile"):  # compiling inside a capture would end it
                replay = self.recorder.record(partial(self._run, batch))
            self.graphs[batch.shape()] = _Graph(batch.tensors(), replay)
        except RuntimeError as error:
            if is_out_of_memory(error) or not self.has_started:
                raise
            warn(f"a further CUDA graph could not be used, so no more are made: {first_line(error)}")
            self.most_graphs = 0

    def _run_plainly(self, batch: Batch, scale: float | Tensor) -> Tensor:
        self.scale.fill_(scale)
        self._run(batch)
        return self.sums.clone()

    def _run(self, batch: Batch) -> None:
        sums = self.sums_of(batch)
        (sums[0] * self.scale).backward()
        self.sums.copy_(sums.detach())

    def _attach_gradients(self) -> None:
        """The loop ends each step by setting the gradients to None."""
        if next(iter(self.gradients)).grad is None:
            torch._foreach_zero_(list(self.gradients.values()))
            for weight, gradient in self.gradients.items():
                weight.grad = gradient
