"""Taking Python out of a GPU's step: each block compiled, and forward and backward replayed as a CUDA graph.

The optimizer, clipping and the schedule stay outside the graph, so they behave exactly as without it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from tuneline.console import warn
from tuneline.devices.device import current_device
from tuneline.engine.packing.batch import Batch
from tuneline.patching import Patch, patch_attrs

STEPS_TO_REPAY_GRAPHS = 200
_MOST_GRAPHS = 64


def repays_compiling(model: Any, steps: int) -> bool:
    """By the number of steps and not by the clock, so that a resumed run decides as the first one did."""
    return steps >= (2000 if model.num_parameters() > 1e9 else 5000)


def compile_blocks(model: Any, attempt: Callable[[], Any]) -> list[Patch]:
    """Patches that compile every block for any length; none unless `attempt`, a micro-batch, succeeds with them."""
    blocks = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    patches = [(block, "forward", torch.compile(block.forward, dynamic=True)) for block in blocks]
    try:
        with patch_attrs(patches):
            attempt()
    except Exception as error:  # a compiler can fail in any way, and none of them should cost the run
        warn(f"compiling failed, so training goes on without it: {_first_line(error)}")
        return []
    finally:
        model.zero_grad()
    return patches


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


@dataclass(frozen=True)
class _Graph:
    inputs: list[Tensor]
    replay: Callable[[], None]


class Replay:
    """One graph for each size of batch. A graph reads its batch from fixed tensors and adds into fixed gradients."""

    def __init__(self, model: Any, sums_of: Callable[[Batch], Tensor], count: int, recorder: Any) -> None:
        """`sums_of` gives `count` numbers, of which the first is the loss."""
        self.sums_of, self.recorder = sums_of, recorder
        self.weights = [weight for weight in model.parameters() if weight.requires_grad]
        self.device = current_device()
        self.scale, self.sums = (torch.zeros(shape, device=self.device.torch_device) for shape in ((), (count,)))
        self.gradients: dict[Tensor, Tensor] = {}
        self.graphs: dict[tuple[Any, ...], _Graph] = {}
        self.failed = False

    def backward(self, batch: Batch, scale: float) -> Tensor:
        """Add the gradient of `scale` times the batch's loss, and return its sums times `scale`."""
        self.scale.fill_(scale)
        size = tuple(tensor.shape for tensor in batch.tensors())
        if size not in self.graphs and not self.failed and len(self.graphs) < _MOST_GRAPHS:
            self._capture(size, batch)
        self._attach_gradients()
        if graph := self.graphs.get(size):
            for fixed, tensor in zip(graph.inputs, batch.tensors(), strict=True):
                fixed.copy_(tensor)
            graph.replay()
        else:
            self._run(batch)
        return self.sums.clone()

    def _run(self, batch: Batch) -> None:
        sums = self.sums_of(batch) * self.scale
        sums[0].backward()
        self.sums.copy_(sums.detach())

    def _attach_gradients(self) -> None:
        """The loop ends each step by setting the gradients to None."""
        if self.gradients and next(iter(self.gradients)).grad is None:
            torch._foreach_zero_(list(self.gradients.values()))
            for weight, gradient in self.gradients.items():
                weight.grad = gradient

    def _capture(self, size: tuple[Any, ...], batch: Batch) -> None:
        """Record a graph and check it against a plain run, leaving gradients and random state as they were."""
        pending = {weight: weight.grad.to("cpu", copy=True) for weight in self.weights if weight.grad is not None}
        try:
            expected = self._measure(lambda: self.recorder.warm_up(lambda: self._run(batch)))
            # A weight that the loss does not reach must keep None for a gradient, or weight decay would move it.
            self.gradients = {weight: weight.grad for weight in self.weights if weight.grad is not None}
            with self.device.fork_rng():
                replay = self.recorder.record(lambda: self._run(batch))
            if not torch.allclose(self._measure(replay), expected, rtol=0.02):
                raise RuntimeError("its loss or gradient differs from that of a plain run")
            self.graphs[size] = _Graph(batch.tensors(), replay)
        except RuntimeError as error:
            warn(f"a CUDA graph could not be used, so training goes on without: {_first_line(error)}")
            self.failed, self.graphs = True, {}
        for weight in self.weights:
            weight.grad = None
        for weight, gradient in pending.items():
            weight.grad = self.gradients.get(weight, torch.empty_like(weight)).copy_(gradient)

    def _measure(self, work: Callable[[], None]) -> Tensor:
        """The loss and the gradient's norm from one micro-batch."""
        for weight in self.weights:
            weight.grad = None
        self._attach_gradients()
        with self.device.fork_rng():
            work()
        norm = torch.nn.utils.get_total_norm([weight.grad for weight in self.weights if weight.grad is not None])
        return torch.stack([self.sums[0], norm])
