"""What the loop asks of an engine: a step's micro-batches, and each one's loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from tuneline.data.example import Example
from tuneline.engine.router import RouterLoss
from tuneline.engine.training.steps import MicroBatch, Step, micro_batches
from tuneline.objectives.base import Objective, Targets
from tuneline.patching import Patch, patch_attrs


class Engine(ABC):
    """`trainer` is never run. It makes the Accelerator, the optimizer and the schedule, just as a stock run would."""

    name: str

    def __init__(self, model: Any, objective: Objective, trainer: Any, router_loss: RouterLoss | None) -> None:
        self.model, self.objective, self.trainer, self.router_loss = model, objective, trainer, router_loss
        self.names = ("loss", *objective.logged, *(["aux_loss"] if router_loss else []))
        self.patches = _no_dropout(model) if objective.needs.no_dropout else []

    def active(self) -> AbstractContextManager[Any]:
        """Around forward and backward passes. Outside it the model is a plain one."""
        return patch_attrs(self.patches)

    def micro_batches(self, step: Step) -> list[MicroBatch]:
        size = self.trainer.args.per_device_train_batch_size
        return micro_batches(step, self.objective, dict.fromkeys(step, 1), size)

    @abstractmethod
    def sums(self, wrapped: Any, examples: Sequence[Example]) -> Tensor:
        """The objective's sums, in the order of `names`. `wrapped` is the model as Accelerate has prepared it."""

    @abstractmethod
    def completion_log_probs(self, examples: Sequence[Example]) -> Tensor:
        """[C], rounded just as in `sums`."""

    def objective_sums(
        self, outputs: Tensor, targets: Targets, aux_loss: Tensor | None, examples: Sequence[Example]
    ) -> Tensor:
        """The router's loss is a mean over the micro-batch, and counts by the micro-batch's weight."""
        sums = self.objective.sums(outputs, targets)
        if self.router_loss and aux_loss is not None:
            sums["aux_loss"] = aux_loss * sum(map(self.objective.weight, examples))
            sums["loss"] = sums["loss"] + self.router_loss.coefficient * sums["aux_loss"]
        return torch.stack([sums["loss"], *(sums[name].detach() for name in self.names[1:])])

    def accumulate(self, wrapped: Any, micro_batch: MicroBatch, backward: Callable[[Tensor], None]) -> Tensor:
        """Add the micro-batch's gradient, and return its part of the step's sums."""
        sums = self.sums(wrapped, micro_batch.examples) * micro_batch.scale
        backward(sums[0])
        return sums.detach()


def _no_dropout(model: Any) -> list[Patch]:
    rates = [(module, name) for module in model.modules() for name in ("attention_dropout", "dropout")]
    rates += [(module, "p") for module in model.modules() if isinstance(module, torch.nn.Dropout)]
    return [(module, name, 0.0) for module, name in rates if isinstance(getattr(module, name, None), float)]
