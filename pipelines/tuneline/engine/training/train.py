"""One stage's training: the engine is built and sized, the reference is scored, and the loop runs."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from tuneline import storage
from tuneline.console import say
from tuneline.devices.device import current_device
from tuneline.devices.sharding import gathered_head
from tuneline.engine.scorer import Scorer
from tuneline.engine.training import memory
from tuneline.engine.training.arguments import training_arguments
from tuneline.engine.training.checkpoints import Checkpoints
from tuneline.engine.training.engine import Engine
from tuneline.engine.training.events import EventLog
from tuneline.engine.training.loop import Loop
from tuneline.engine.training.optimization import Optimization
from tuneline.engine.training.packed import PackedEngine
from tuneline.engine.training.padded import PaddedEngine
from tuneline.engine.training.reference import WithReference, score_reference
from tuneline.engine.training.steps import Prepare, StepSource
from tuneline.engine.training.validation import Point, Validation
from tuneline.errors import UserError
from tuneline.objectives.base import Objective
from tuneline.recipe.trained import Trained
lazy from tuneline.engine.training.stock import StockEngine, stock_problem


@dataclass(frozen=True)
class Result:
    model: Any  # as it must be called: wrapped if it is sharded
    weights: dict[str, Tensor]  # whole, in the first process
    report: dict[str, Any]  # for metrics.json
    points: list[Point]


@dataclass(frozen=True)
class Training:
    scorer: Scorer  # whose model is trained, packed if it is
    tokenizer: Any
    objective: Objective
    source: StepSource
    spec: Trained
    seed: int
    checkpoints: Checkpoints
    events: Path
    validation: Validation | None = None
    listener: Callable[[dict[str, Any]], None] = lambda _: None  # hears each event
    shared: Checkpoints | None = None  # with the other trials of a sweep
    prepare: Prepare | None = None

    def run(self) -> Result:
        """Train the model in place, from its latest checkpoint if it has one."""
        started, device, config = time.monotonic(), current_device(), self.scorer.model.config.get_text_config()
        # The Trainer turns the cache off, and TRL names EOS as padding, whose embedding a later stage could not train.
        untouched = {name: getattr(config, name) for name in ("use_cache", "pad_token_id") if hasattr(config, name)}
        with device.reusing_memory():
            engine, source = self.engine(), self.source
            say(f"  training: {source.total:,} steps, {engine.name} engine, {self.scorer.precision} on {device.type}")
            optimization = Optimization(engine.trainer, source.total)  # which may shard or round the weights
            if self.objective.needs.reference:
                score = partial(score_reference, engine, optimization.wrapped, source, self.scorer.precision)
                source = WithReference(source, dict(self._remember_reference(score)))
            events = partial(EventLog, self.events, self.listener)
            loop = Loop(
                engine, optimization, source, self.seed, self.checkpoints, events, self.validation, self.prepare
            )
            resumed_from = loop.done
            loop.run(self.spec.train)
        config.update(untouched)

        seconds = time.monotonic() - started
        speed = {
            "train_seconds": seconds,
            "validation_seconds": loop.monitor.validation_seconds,
            "tokens_per_second": loop.monitor.tokens / seconds,
            "peak_memory_bytes": device.peak_memory(),
        }
        report = {
            "engine": engine.name,
            "resumed_from_step": resumed_from,
            "steps": loop.done,
            "history": loop.events.of_kind("log"),
            "validation": loop.events.of_kind("validation"),
            "best_step": loop.done,
        }
        if samples := loop.events.of_kind("samples"):
            report["samples"] = samples
        points = loop.selection.points if loop.selection else []
        report |= loop.selection.report() if loop.selection and points else {}
        return Result(*loop.optimization.finish(), report | {"speed": speed}, points)

    def _remember_reference(self, score: Callable[[], Any]) -> Any:
        """Trials share it if their first epochs have the same steps."""
        if self.shared is None or self.shared == self.checkpoints:
            return self.checkpoints.remember("reference", score)
        source, train = self.source, self.spec.train
        steps = [
            list(source.step(0)),
            min(source.total, source.steps_per_epoch),
            train.dataloader_drop_last * source.total,
        ]
        return self.shared.remember(f"reference-{storage.digest(steps)[:8]}", score)

    def engine(self) -> Engine:
        """Fitted to the device."""
        scorer, train = self.scorer, self.spec.train
        arguments = partial(training_arguments, train, self.seed, scorer.precision, str(self.checkpoints.folder))
        if scorer.packed:
            engine = PackedEngine(scorer.packed, self.objective, arguments, scorer.precision)
            engine.fit_to_device(self.source, memory.Budgets(self.spec, self.checkpoints))
            return engine
        padded = self._padded_engine(arguments)
        budget = memory.Budget(train.per_device_train_batch_size, bool(train.activation_checkpointing))
        padded.keep_to(memory.Budgets(self.spec, self.checkpoints), budget)
        return padded

    def _padded_engine(self, arguments: Callable[..., Any]) -> Engine:
        model, layout = self.scorer.model, self.scorer.layout
        with gathered_head(model):
            problem = stock_problem(model, layout, self.objective, self.scorer.precision)
        if not problem:
            return StockEngine(
                model, layout, self.objective, arguments, self.tokenizer, self.source.heaviest_step()[-1]
            )
        if self.spec.engine != "auto" or self.spec.train.neftune_noise_alpha:
            raise UserError(
                f"the stock engine cannot train this stage: {problem}. Use `engine: auto`, without NEFTune."
            )
        say(f"  using the model's own forward pass, since {problem}")
        return PaddedEngine(model, layout, self.objective, arguments)
