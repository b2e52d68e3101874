"""Fitting the packed engine to its device before the first step: the token budget, compilation and graph replay."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

from tuneline import hardware, launch, processes, storage
from tuneline.console import say
from tuneline.engine import budget, graphs
from tuneline.engine.trainer import PackedTrainer
from tuneline.recipe.schema import Trained


def fit_to_device(trainer: PackedTrainer, spec: Trained, precision: str) -> None:
    steps, model = trainer.steps, trainer.model
    sizes = steps.dataset.sizes(steps.layout.head)
    worst = np.argsort(-sizes, kind="stable")[: -(-steps.batch_size // processes.count())]
    longest = int(sizes[worst[0]])

    def attempt(tokens: int) -> None:
        """A forward and backward pass on the longest examples that fit in `tokens`."""
        chosen = worst[: max(1, int(np.searchsorted(sizes[worst].cumsum(), tokens, side="right")))].tolist()
        with hardware.autocast(precision):
            loss = trainer.summed_loss(model.train(), [steps.view(steps.dataset[index], 0, index) for index in chosen])
        loss.backward()

    def choose() -> dict[str, int]:
        most = int(min(sizes[worst].sum(), spec.micro_batch_tokens or np.inf))
        search = partial(budget.find_budget, _test_of_fit(model, attempt, longest, precision), longest, most)
        found = processes.everywhere(partial(search, spec.train.activation_checkpointing, budget.remedies(spec)))
        return asdict(budget.Budget(min(each.tokens for each in found), any(each.recompute for each in found)))

    # Remembered, because dropout falls differently on another split. Other hardware gets a budget of its own.
    chosen = budget.Budget(**trainer.checkpoints.remember(f"budget-{storage.digest(hardware.describe())[:8]}", choose))
    steps.budget = min(chosen.tokens, spec.micro_batch_tokens or chosen.tokens)
    budget.set_recompute(model, chosen.recompute)
    if chosen.recompute and spec.train.activation_checkpointing is None:
        say("  recomputing activations in the backward pass, so that the longest example fits")

    compiling = spec.train.torch_compile
    if compiling or (compiling is None and _whole_on_a_gpu() and graphs.repays_compiling(model, steps.total)):
        graphs.compile_blocks(model, partial(attempt, longest))
    trainer.replay = _replay_for(trainer, precision, chosen)


def _whole_on_a_gpu() -> bool:
    return hardware.device().type == "cuda" and not launch.is_sharded()


def _test_of_fit(
    model: Any, attempt: Callable[[int], None], longest: int, precision: str
) -> Callable[[budget.Budget], bool]:
    if _whole_on_a_gpu():
        return budget.probe_fits(model, attempt)
    return budget.estimate_fits(model, longest, precision)


def _replay_for(trainer: PackedTrainer, precision: str, chosen: budget.Budget) -> graphs.Replay | None:
    """A graph cannot hold communication, fp16's loss scaling, recomputation's random state or 8-bit layers' state."""
    alone = _whole_on_a_gpu() and processes.count() == 1
    plain = precision == "bf16" and not chosen.recompute and not getattr(trainer.model, "is_loaded_in_8bit", False)
    if alone and plain and trainer.steps.total >= graphs.STEPS_TO_REPAY_GRAPHS:
        return graphs.Replay(trainer.model, trainer.batch_loss, graphs.CudaRecorder())
    return None
