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
from tuneline.engine.probing import relative_gap
from tuneline.engine.training.comparison import measure, require_same
from tuneline.errors import first_line

STEPS_TO_REPAY_GRAPHS = 200
_MOST_GRAPHS = 128
_SCORE_TOLERANCE = 1e-4  # the same kernels run, and a forward pass adds in a fixed order


@dataclass(frozen=True)
class _Graph:
    inputs: list[Tensor]
    result: Tensor
    replay: Callable[[], None]


class Graphs:
    """`work`, as one graph for each shape of batch. A graph reads its batch from fixed tensors."""

    def __init__(self, work: Callable[[Batch], Tensor]) -> None:
        self.work, self.recorder = work, current_device().graph_recorder()
        self.by_shape: dict[tuple[Any, ...], _Graph] = {}
        self.is_checked, self.most = False, _MOST_GRAPHS

    def __call__(self, batch: Batch) -> Tensor:
        shape = batch.shape()
        if shape not in self.by_shape and len(self.by_shape) < self.most:
            self._record(batch)
        if (graph := self.by_shape.get(shape)) is None:
            return self.work(batch)
        for fixed, tensor in zip(graph.inputs, batch.tensors(), strict=True):
            fixed.copy_(tensor)
        graph.replay()
        return graph.result.clone()

    def _record(self, batch: Batch) -> None:
        results: list[Tensor] = []
        try:
            with torch.compiler.set_stance("eager_on_recompile"):  # compiling inside a capture would end it
                replay = self.recorder.record(lambda: results.append(self.work(batch)))
            self.by_shape[batch.shape()] = _Graph(batch.tensors(), results[0], replay)
        except RuntimeError as error:
            if is_out_of_memory(error) or not self.is_checked:
                raise
            warn(f"a further CUDA graph could not be used, so no more are made: {first_line(error)}")
            self.most = 0


def scoring_graphs(score: Callable[[Batch], Tensor], batches: Sequence[Batch]) -> Graphs:
    """For a forward pass alone. Raises a RuntimeError unless each of `batches` replays as it runs plainly."""
    graphs, expected = Graphs(score), list(map(score, batches))
    graphs.recorder.warm_up(partial(score, batches[-1]))
    for batch, plainly in zip(batches, expected, strict=True):
        if relative_gap(graphs(batch), plainly) > _SCORE_TOLERANCE:
            raise RuntimeError("its scores differ from those of a plain run")
    graphs.is_checked = True
    return graphs


class Replay:
    """Forward and backward passes, whose graphs add into fixed gradients."""

    def __init__(self, model: Any, sums_of: Callable[[Batch], Tensor]) -> None:
        """The first of the numbers that `sums_of` gives is the loss."""
        self.model, self.device = model, current_device()
        self.scale = torch.zeros((), device=self.device.torch_device)
        self.graphs = Graphs(partial(_backward, sums_of, self.scale))
        self.gradients: dict[Tensor, Tensor] = {}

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
        self.graphs.recorder.warm_up(plain[-1])
        # A weight that the loss does not reach must keep None for a gradient, or weight decay would move it.
        reached = [weight for weight in self.model.parameters() if weight.grad is not None]
        self.model.zero_grad()
        self.device.release_memory()
        self.gradients = {weight: torch.zeros_like(weight) for weight in reached}
        for batch, scale, plainly in zip(batches, scales, expected, strict=True):
            require_same(measure(self.model, partial(self.backward, batch, scale)), plainly)
        self.graphs.is_checked = True

    def backward(self, batch: Batch, scale: float | Tensor) -> Tensor:
        """Add the gradient of `scale` times the batch's loss, and return its sums."""
        self._attach_gradients()
        self.scale.fill_(scale)
        return self.graphs(batch)

    def _run_plainly(self, batch: Batch, scale: float) -> Tensor:
        self.scale.fill_(scale)
        return self.graphs.work(batch)

    def _attach_gradients(self) -> None:
        """The loop ends each step by setting the gradients to None."""
        if next(iter(self.gradients)).grad is None:
            torch._foreach_zero_(list(self.gradients.values()))
            for weight, gradient in self.gradients.items():
                weight.grad = gradient


def _backward(sums_of: Callable[[Batch], Tensor], scale: Tensor, batch: Batch) -> Tensor:
    sums = sums_of(batch)
    (sums[0] * scale).backward()
    return sums.detach()
