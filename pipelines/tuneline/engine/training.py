"""One stage's training: the engine's Trainer is built, sized, given its reference scores and run."""

import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import PrinterCallback

from tuneline import hardware, launch, processes
from tuneline.console import progress, say
from tuneline.engine import budget, graphs
from tuneline.engine.arguments import training_arguments
from tuneline.engine.checkpoints import Checkpoints, step_of
from tuneline.engine.fitting import fit_to_device
from tuneline.engine.losses import Preference
from tuneline.engine.monitor import Monitor
from tuneline.engine.scorer import Scorer
from tuneline.engine.steps import Steps
from tuneline.engine.trainer import PackedTrainer, StepwiseTrainer
from tuneline.recipe.schema import Trained

_HISTORY = ("step", "loss", "grad_norm", "learning_rate", "epoch")


@dataclass(frozen=True)
class Result:
    model: Any  # as it must be called: wrapped if it is sharded
    weights: dict[str, torch.Tensor]  # whole, in the first process
    report: dict[str, Any]  # for metrics.json


def train(
    scorer: Scorer,
    tokenizer: Any,
    steps: Steps,
    spec: Trained,
    seed: int,
    checkpoints: Checkpoints,
    callbacks: tuple[Any, ...] = (),
) -> Result:
    """Train `scorer.model` in place, from its latest checkpoint if it has one."""
    started = time.monotonic()
    model, saved = scorer.model, processes.once(checkpoints.complete)
    # The Trainer turns the cache off, and TRL names EOS as padding, whose embedding a later stage could not train.
    untouched = {
        name: getattr(model.config, name) for name in ("use_cache", "pad_token_id") if hasattr(model.config, name)
    }
    if isinstance(steps.objective, Preference):
        _disable_dropout(model)
    trainer = _build(scorer, tokenizer, steps, seed, checkpoints)
    monitor = Monitor(trainer)
    for callback in (monitor, *callbacks):
        trainer.add_callback(callback)
    done = step_of(saved[-1]) if saved else 0

    with hardware.reusing_memory(), ExitStack() as stack:
        if isinstance(trainer, PackedTrainer):
            stack.enter_context(trainer.packed.active())
            stack.callback(graphs.uncompile, model)
            fit_to_device(trainer, spec, scorer.precision)
        else:
            budget.set_recompute(model, bool(spec.train.activation_checkpointing))
        if isinstance(steps.objective, Preference):
            reference = dict(checkpoints.remember("reference", partial(_reference_scores, trainer, scorer.precision)))
            steps.view = lambda example, epoch, index: replace(example, reference=reference.get(index, (0.0, 0.0)))
        if done:
            say(f"  resuming from step {done:,} of {steps.total:,}")
        with monitor.watching(done):
            trainer.train(str(saved[-1]) if saved else None)

    seconds = time.monotonic() - started
    model.config.update(untouched)
    history = [
        {name: entry[name] for name in _HISTORY if np.isfinite(entry.get(name, np.nan))}
        for entry in trainer.state.log_history
        if "loss" in entry
    ]
    speed = {
        "train_seconds": seconds,
        "tokens_per_second": trainer.tokens / seconds,
        "peak_memory_bytes": hardware.peak_memory(),
    }
    report = {"resumed_from_step": done, "steps": trainer.state.global_step, "history": history, "speed": speed}
    if launch.is_sharded():
        return Result(trainer.model_wrapped, trainer.accelerator.get_state_dict(trainer.model_wrapped), report)
    trainer.accelerator.unwrap_model(trainer.model_wrapped, keep_fp32_wrapper=False)  # takes autocast off again
    return Result(model, model.state_dict(), report)


def _build(scorer: Scorer, tokenizer: Any, steps: Steps, seed: int, checkpoints: Checkpoints) -> StepwiseTrainer:
    arguments = partial(training_arguments, steps.train, seed, scorer.precision, steps.total, str(checkpoints.folder))
    trainer: StepwiseTrainer
    if scorer.packed:
        trainer = PackedTrainer(scorer.model, arguments(torch_compile=False))  # it compiles the blocks itself
        trainer.packed = scorer.packed
    else:
        from tuneline.engine.stock import stock_trainer

        trainer = stock_trainer(scorer.model, tokenizer, steps, arguments)
    trainer.steps, trainer.checkpoints = steps, checkpoints
    trainer.remove_callback(PrinterCallback)
    return trainer


def _disable_dropout(model: Any) -> None:
    """DPO compares the model with its own earlier scores, and dropout would add noise to one side only."""
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        for name in ("attention_dropout", "dropout"):
            if isinstance(getattr(module, name, None), float):
                setattr(module, name, 0.0)


def _reference_scores(trainer: Any, precision: str) -> list[tuple[int, list[float]]]:
    """Score each pair that the run will see, in the very pass where it first meets it. The first loss is then ln 2."""
    steps: Steps = trainer.steps
    scores: dict[int, list[float]] = {}
    first_epoch = min(steps.total, len(steps))
    trainer.model.train()  # dropout is off, and 8-bit layers can compute otherwise in eval mode
    with torch.no_grad(), hardware.autocast(precision), progress("scoring the reference", first_epoch) as advance:
        for number, step in enumerate(steps.whole_run()):
            if number == first_epoch and not steps.train.dataloader_drop_last:
                break
            for part in step["passes"]:
                if part.scale and not scores.keys() >= set(part.indices):
                    for index, pair in zip(part.indices, trainer.reply_log_probs(part.examples).tolist(), strict=True):
                        scores.setdefault(index, pair)
            advance(number < first_epoch)
    return [item for part in processes.gather(scores) for item in part.items()]
