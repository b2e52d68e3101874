"""The packed engine, fitted to its device before the first step: a token budget, compiled blocks and CUDA graphs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor
from transformers import Trainer

from tuneline import storage
from tuneline.console import say
from tuneline.data.example import Example
from tuneline.devices import launch, processes
from tuneline.devices.cuda_recorder import CudaRecorder
from tuneline.devices.device import current_device
from tuneline.engine.packing.batch import Batch, pack
from tuneline.engine.packing.model import PackedModel
from tuneline.engine.training import graphs, memory
from tuneline.engine.training.checkpoints import Checkpoints
from tuneline.engine.training.engine import Engine
from tuneline.engine.training.steps import MicroBatch, Step, StepSource, micro_batches
from tuneline.objectives.base import REFERENCE, Objective
from tuneline.recipe.schema import Trained


class PackedEngine(Engine):
    name = "packed"
    budget: memory.Budget
    replay: graphs.Replay | None = None

    def __init__(self, packed: PackedModel, objective: Objective, arguments: Callable[..., Any]) -> None:
        trainer = Trainer(packed.model, arguments(torch_compile=False))  # we compile the blocks ourselves
        super().__init__(packed.model, objective, trainer, packed.router_loss)
        self.packed, self.device = packed, current_device()

    @contextmanager
    def active(self) -> Iterator[None]:
        with self.packed.active(), super().active():
            yield

    def micro_batches(self, step: Step) -> list[MicroBatch]:
        sizes = {index: example.num_tokens for index, example in step.items()}
        return micro_batches(step, self.objective, sizes, self.budget.tokens)

    def sums(self, wrapped: Any, examples: Sequence[Example]) -> Tensor:
        return self._sums(self.packed.called_through(wrapped), self._pack(examples), examples)

    def completion_log_probs(self, examples: Sequence[Example]) -> Tensor:
        batch = self._pack(examples)
        return batch.targets.sum_by_completion(self.packed.log_probs(batch))

    def accumulate(self, wrapped: Any, micro_batch: MicroBatch, backward: Callable[[Tensor], None]) -> Tensor:
        if self.replay is None:
            return super().accumulate(wrapped, micro_batch, backward)
        return self.replay.backward(self._pack(micro_batch.examples), micro_batch.scale)

    def _pack(self, examples: Sequence[Example]) -> Batch:
        return pack(examples, self.packed.layout, self.device, rounded=self.replay is not None)

    def _sums(self, packed: PackedModel, batch: Batch, examples: Sequence[Example] = ()) -> Tensor:
        outputs, aux_loss = packed.training_outputs(batch, self.objective.needs)
        return self.objective_sums(outputs, batch.targets, aux_loss, examples)

    def fit_to_device(self, source: StepSource, spec: Trained, precision: str, checkpoints: Checkpoints) -> None:
        heaviest = source.heaviest_step()
        heaviest = heaviest[: -(-len(heaviest) // processes.count())]
        attempt = partial(self._attempt, heaviest, precision)

        def choose() -> dict[str, Any]:
            sizes = [example.num_tokens for example in heaviest]
            return vars(memory.choose_budget(self.model, sizes, attempt, spec, precision))

        # Remembered, because dropout falls differently on another split. Other hardware gets a budget of its own.
        name = f"budget-{storage.digest(self.device.describe())[:8]}"
        tokens, checkpointing = checkpoints.remember(name, choose).values()
        self.budget = memory.Budget(min(tokens, spec.micro_batch_tokens or tokens), checkpointing)
        memory.set_activation_checkpointing(self.model, self.budget.activation_checkpointing)
        if self.budget.activation_checkpointing and spec.train.activation_checkpointing is None:
            say("  using activation checkpointing, so that the longest example fits")

        whole_on_a_gpu, compiling = self.device.has_cuda_graphs and not launch.is_sharded(), spec.train.torch_compile
        if compiling or (compiling is None and whole_on_a_gpu and graphs.repays_compiling(self.model, source.total)):
            self.patches += graphs.compile_blocks(self.model, partial(attempt, heaviest[0].num_tokens))
        if whole_on_a_gpu and self._can_be_recorded(precision) and source.total >= graphs.STEPS_TO_REPAY_GRAPHS:
            self.start_replaying(CudaRecorder())

    def start_replaying(self, recorder: Any) -> None:
        self.replay = graphs.Replay(self.model, partial(self._sums, self.packed), len(self.names), recorder)

    def _can_be_recorded(self, precision: str) -> bool:
        """A graph cannot hold communication, fp16's loss scaling, or the state of checkpointing and 8-bit layers."""
        stateful = self.budget.activation_checkpointing or getattr(self.model, "is_loaded_in_8bit", False)
        return processes.count() == 1 and precision == "bf16" and not stateful and self.packed.reads_only_tensors

    def _attempt(self, heaviest: list[Example], precision: str, tokens: int) -> None:
        """A forward and backward pass on as many of these as fit in `tokens`, whose result is thrown away."""
        fitting = np.searchsorted(np.cumsum([example.num_tokens for example in heaviest]), tokens, side="right")
        examples = heaviest[: max(1, int(fitting))]
        if self.objective.needs.reference:  # which is scored only once the budget is known
            examples = [each.with_extras(**{REFERENCE: np.zeros(len(each.branches()))}) for each in examples]
        with self.active():
            with self.device.autocast(precision):
                loss = self.sums(self.model.train(), examples)[0]
            loss.backward()
