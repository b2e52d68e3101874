"""What the loop asks of an engine: a step's micro-batches, and each one's loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tuneline.console import say
from tuneline.data.example import Example
from tuneline.devices import launch
from tuneline.devices.device import current_device, is_out_of_memory
from tuneline.engine.router import RouterLoss
from tuneline.engine.training import memory
from tuneline.engine.training.steps import MicroBatch, Step, micro_batches
from tuneline.errors import UserError
from tuneline.objectives.base import Objective, Targets
from tuneline.patching import Patch, patch_attrs


class Engine(ABC):
    """`trainer` is never run. It makes the Accelerator, the optimizer and the schedule, just as a stock run would."""

    name: str
    budget: memory.Budget
    budgets: memory.Budgets
    has_stepped = False  # whether the optimizer holds its state yet

    def __init__(self, model: Any, objective: Objective, trainer: Any, router_loss: RouterLoss | None) -> None:
        self.model, self.objective, self.trainer, self.router_loss = model, objective, trainer, router_loss
        self.names = ("loss", *objective.logged, *(["aux_loss"] if router_loss else []))
        self.patches = no_dropout(model) if objective.needs.no_dropout else []
        self.is_independent = not launch.is_sharded()  # whether this process runs its micro-batches without the others

    def active(self) -> AbstractContextManager[Any]:
        """Around forward and backward passes. Outside it the model is a plain one."""
        return patch_attrs(self.patches)

    def scoring(self) -> AbstractContextManager[Any]:
        """Around a long run of calls to `completion_log_probs`."""
        return nullcontext()

    def size(self, example: Example) -> int:
        """What it takes of the budget."""
        return 1

    def keep_to(self, budgets: memory.Budgets, budget: memory.Budget) -> None:
        self.budgets, self.budget = budgets, budgets.within(budget)
        memory.set_activation_checkpointing(self.model, self.budget.activation_checkpointing)

    def start(self) -> None:  # noqa: B027
        """Called once, just before the first step."""

    def run_step[T](self, step: Step, work: Callable[[MicroBatch, bool], T]) -> list[T]:
        """`work(micro_batch, is_last)` for this process's share. Out of memory, it starts again in smaller parts."""
        sizes = {index: self.size(example) for index, example in step.items()}
        while True:
            parts = micro_batches(step, self.objective, sizes, self.budget.tokens, not self.is_independent)
            results: list[T] = []
            try:
                with self.active():
                    for part in parts:
                        results.append(work(part, len(results) == len(parts) - 1))
                return results
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            self._recover(parts[len(results)].examples)  # out here, where no traceback holds the activations

    def _recover(self, failed: Sequence[Example]) -> None:
        self.model.zero_grad()
        if not self.make_room(failed):
            raise self.budgets.nothing_fits(failed[0].num_tokens)
        current_device().release_memory()
        if not self.is_independent:
            raise UserError(
                "a GPU ran out of memory while the others were waiting for it. The micro-batches are now smaller, "
                "and the same command goes on from the last checkpoint."
            )
        say("  out of memory; doing the step again with less at a time")

    def make_room(self, failed: Sequence[Example]) -> bool:
        """Lower the budget below what has failed. False if nothing is left to lower."""
        if (lower := self.budgets.lower(self.budget, list(map(self.size, failed)), self.model)) is None:
            return False
        self.budget = lower
        memory.set_activation_checkpointing(self.model, lower.activation_checkpointing)
        return True

    @abstractmethod
    def sums(self, wrapped: Any, examples: Sequence[Example]) -> Tensor:
        """The objective's sums, in the order of `names`. `wrapped` is the model as Accelerate has prepared it."""

    @abstractmethod
    def completion_log_probs(self, wrapped: Any, examples: Sequence[Example]) -> Tensor:
        """[C], rounded just as in `sums`."""

    def objective_sums(
        self, outputs: Tensor, targets: Targets, aux_loss: Tensor | None, examples: Sequence[Example]
    ) -> Tensor:
        """The router's loss is a mean over the micro-batch, and counts by the micro-batch's weight."""
        if teacher := self.objective.needs.teacher:
            targets = replace(targets, teacher_logits=teacher(examples))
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


def no_dropout(model: Any) -> list[Patch]:
    rates = [(module, name) for module in model.modules() for name in ("attention_dropout", "dropout")]
    rates += [(module, "p") for module in model.modules() if isinstance(module, torch.nn.Dropout)]
    return [(module, name, 0.0) for module, name in rates if isinstance(getattr(module, name, None), float)]
