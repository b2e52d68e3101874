"""The packed engine, fitted to its device before the first step: a token budget, compiled blocks and CUDA graphs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor
from transformers import Trainer

from tuneline.console import say, warn
from tuneline.data.example import Example
from tuneline.devices import processes
from tuneline.devices.device import current_device, is_out_of_memory
from tuneline.engine.batching import group_packed
from tuneline.engine.packing.batch import Batch, Rounding, pack
from tuneline.engine.packing.model import PackedModel
from tuneline.engine.scorer import inferring
from tuneline.engine.training import compiling, graphs, memory
from tuneline.engine.training.engine import Engine
from tuneline.engine.training.steps import MicroBatch, StepSource
from tuneline.errors import first_line
from tuneline.objectives.base import REFERENCE, Objective


class PackedEngine(Engine):
    name = "packed"
    rounding: Rounding | None = None
    replay: graphs.Replay | None = None
    scoring_graphs: graphs.Graphs | None = None

    def __init__(
        self, packed: PackedModel, objective: Objective, arguments: Callable[..., Any], precision: str
    ) -> None:
        trainer = Trainer(packed.model, arguments(torch_compile=False))  # we compile the blocks ourselves
        super().__init__(packed.model, objective, trainer, packed.router_loss)
        self.packed, self.precision, self.device = packed, precision, current_device()
        self.heaviest: list[Example] = []  # of this process's share of a step
        self.first_step: list[Example] = []  # to check graphs on; empty if there are to be none

    @contextmanager
    def active(self) -> Iterator[None]:
        with self.packed.active(), super().active():
            yield

    def size(self, example: Example) -> int:
        return example.num_tokens

    def sums(self, wrapped: Any, examples: Sequence[Example]) -> Tensor:
        return self._sums(self.packed.called_through(wrapped), self._pack(examples), examples)

    def completion_log_probs(self, wrapped: Any, examples: Sequence[Example]) -> Tensor:
        score = self.scoring_graphs or partial(_completion_log_probs, self.packed.called_through(wrapped))
        return score(self._pack(examples))[: sum(len(example.branches()) for example in examples)]

    @contextmanager
    def scoring(self) -> Iterator[None]:
        if self.first_step:
            score = partial(_completion_log_probs, self.packed)
            with self.active(), suppress(RuntimeError):  # if graphs fail here, `start` will meet that too, and say so
                self.scoring_graphs = graphs.scoring_graphs(score, self._trial_batches())
        try:
            yield
        finally:
            self.scoring_graphs = None

    def accumulate(self, wrapped: Any, micro_batch: MicroBatch, backward: Callable[[Tensor], None]) -> Tensor:
        if self.replay is None:
            return super().accumulate(wrapped, micro_batch, backward)
        scale, scaler = micro_batch.scale, self.trainer.accelerator.scaler
        scaled = scaler.scale(self.replay.scale.new_full((), scale)) if scaler else scale
        return self.replay.backward(self._pack(micro_batch.examples), scaled) * scale

    def _pack(self, examples: Sequence[Example]) -> Batch:
        return pack(examples, self.packed.layout, self.device, self.rounding)

    def _sums(self, packed: PackedModel, batch: Batch, examples: Sequence[Example] = ()) -> Tensor:
        with self.device.autocast(self.precision):
            outputs, aux_loss = packed.training_outputs(batch, self.objective.needs)
        return self.objective_sums(outputs, batch.targets, aux_loss, examples)

    def fit_to_device(self, source: StepSource, budgets: memory.Budgets) -> None:
        spec, heaviest = budgets.spec, self._for_trials(source.heaviest_step())
        self.heaviest = heaviest[: -(-len(heaviest) // processes.count())]
        on_a_gpu = self.device.has_cuda_graphs and self.is_independent
        replaying = on_a_gpu and source.total >= graphs.STEPS_TO_REPAY_GRAPHS and not self.why_no_graphs(heaviest[-1])
        if replaying or (self.device.caches_by_shape and self.packed.reads_only_tensors):
            self.rounding = Rounding.of(self.heaviest)

        sizes = [example.num_tokens for example in self.heaviest]
        budget = budgets.chosen_once(
            partial(memory.choose_budget, self.model, sizes, self.attempt, spec, self.precision)
        )
        self.keep_to(budgets, replace(budget, tokens=min(budget.tokens, spec.micro_batch_tokens or budget.tokens)))
        if self.budget.activation_checkpointing and spec.train.activation_checkpointing is None:
            say("  using activation checkpointing, so that the longest example fits")
        if replaying and self.budget.activation_checkpointing:  # which keeps the random state on the host
            self.rounding = None
        elif replaying:
            self.first_step = self._for_trials(list(source.step(0).values()))

        wanted = spec.train.torch_compile
        if wanted is None:
            wanted = on_a_gpu and compiling.repays_compiling(self.model, source.total)
        if wanted and (problem := self.compile()):
            warn(f"compiling failed, so training goes on without it: {problem}")

    def why_no_graphs(self, example: Example) -> str | None:
        """What a graph could not hold, as far as can be told without recording one."""
        if getattr(self.model, "is_loaded_in_8bit", False) or not self.packed.reads_only_tensors:
            return "this model reads its batch on the host"
        if self.objective.needs.teacher:
            return "the teacher's batch is made on the host"
        batch = self._pack([example])
        with inferring(self.model, self.precision), self.active():
            self._sums(self.packed, batch)
        return "no attention kernel takes this model here" if batch.row.packing.cut_into_blocks else None

    def compile(self) -> str | None:
        """Returns why that failed."""
        try:
            self.patches += compiling.compiled_blocks(self.model, partial(self.attempt, 0))
        except Exception as error:  # a compiler can fail in any way, and none of them should cost the run
            return first_line(error)
        return None

    def start(self) -> None:
        if self.first_step and (problem := self.start_replaying()):
            warn(f"a CUDA graph could not be used, so training goes on without: {problem}")

    def start_replaying(self) -> str | None:
        """Returns why that failed. Graphs are worth smaller micro-batches, but not activation checkpointing."""
        problem = None
        while self.replay is None and problem is None:
            try:
                self.replay = self._checked_replay()
            except RuntimeError as error:
                heaviest = self._heaviest_within(self.budget.tokens)
                if not is_out_of_memory(error):
                    problem = first_line(error)
                elif len(heaviest) == 1 or not super().make_room(heaviest):
                    problem = "there is no memory for it"
            self.model.zero_grad()
            self.device.release_memory()
        return problem

    def _checked_replay(self) -> graphs.Replay:
        replay, batches = graphs.Replay(self.model.train(), partial(self._sums, self.packed)), self._trial_batches()
        with self.active(), memory.reserved(self.model, None if self.has_stepped else self.trainer.args.optim):
            replay.start(batches)
        return replay

    def _trial_batches(self) -> list[Batch]:
        """Two orders of the same examples show whether a graph has kept any of the batch that it was recorded on."""
        short = sorted(self.first_step, key=self.size)
        few = [short[at] for at in group_packed(range(len(short)), list(map(self.size, short)), self.budget.tokens)[0]]
        return list(map(self._pack, (self._heaviest_within(self.budget.tokens), few, few[::-1], short[-1:])))

    def make_room(self, failed: Sequence[Example]) -> bool:
        """Graphs go first, since their pool is of no use to anything else."""
        had_graphs, was_scoring = self.replay is not None, self.scoring_graphs is not None
        self.replay = self.scoring_graphs = None
        if was_scoring or (had_graphs and len(failed) == 1):
            return True
        lowered = super().make_room(failed)
        self.device.release_memory()
        if had_graphs:
            self.start()
        return lowered

    def attempt(self, tokens: int) -> Tensor:
        """A forward and backward pass on as many of the heaviest examples as fit in `tokens`, and at least one."""
        with self.active():
            sums = self.sums(self.model.train(), self._heaviest_within(tokens))
            (sums[0] / sum(map(self.size, self.heaviest))).backward()
        return sums.detach()

    def _heaviest_within(self, tokens: int) -> list[Example]:
        fitting = np.searchsorted(np.cumsum(list(map(self.size, self.heaviest))), tokens, side="right")
        return self.heaviest[: max(1, int(fitting))]

    def _for_trials(self, step: Sequence[Example]) -> list[Example]:
        """With any reference, since the real one is scored only once the budget is known."""
        if self.objective.needs.reference:
            step = [example.with_extras(**{REFERENCE: np.zeros(len(example.branches()))}) for example in step]
        return list(self.objective.for_step(step))


def _completion_log_probs(packed: PackedModel, batch: Batch) -> Tensor:
    return batch.targets.sum_by_completion(packed.log_probs(batch))
