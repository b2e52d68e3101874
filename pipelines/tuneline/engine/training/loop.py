"""The training loop, for every kind of stage and both engines."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tuneline import storage
from tuneline.console import say
from tuneline.devices import processes
from tuneline.devices.device import current_device, is_out_of_memory
from tuneline.engine.training.best import BestWeights
from tuneline.engine.training.checkpoints import STATE, Checkpoints
from tuneline.engine.training.engine import Engine
from tuneline.engine.training.events import EventLog
from tuneline.engine.training.monitor import Monitor
from tuneline.engine.training.optimization import Optimization, required_files
from tuneline.engine.training.steps import MicroBatch, Prepare, Step, StepSource, in_steps
from tuneline.engine.training.validation import Point, Selection, Validation
from tuneline.errors import Diverged, Interrupted, UserError
from tuneline.models.load import without_adapter
from tuneline.recipe.sections import Train

_LOGGED_POINTS, _TIMES_SAMPLES_ARE_KEPT = 200, 4
_MOST_OVERFLOWS = 30  # in one step; each halves the loss scale, which starts at 2**16


class Loop:
    """It starts from the latest whole checkpoint, if there is one."""

    def __init__(
        self,
        engine: Engine,
        optimization: Optimization,
        source: StepSource,
        seed: int,
        checkpoints: Checkpoints,
        events: Callable[[Sequence[dict[str, Any]]], EventLog],
        validation: Validation | None = None,
        prepare: Prepare | None = None,
    ) -> None:
        self.engine, self.source, self.seed, self.checkpoints = engine, source, seed, checkpoints
        self.device, self.optimization, self.best = current_device(), optimization, BestWeights(optimization)
        state: dict[str, Any] = {}
        if checkpoint := checkpoints.latest([STATE, *required_files()]):
            self.best.load(checkpoint)
            self.optimization.load(checkpoint)
            state = storage.read_json(checkpoint / STATE)
        self.done: int = state.get("global_step", 0)
        self.events = events(state.get("log_history", ()))
        self.unlogged = [torch.tensor(sums, device=self.device.torch_device) for sums in state.get("unlogged", ())]
        self.prepare, self.figures = prepare, state.get("unlogged_figures", [])
        points = [Point(*point) for point in state.get("validations", ())]
        self.selection = Selection(validation, points) if validation else None
        self.monitor = Monitor()

    def run(self, train: Train) -> None:
        total, monitor, selection = self.source.total, self.monitor, self.selection
        logging_steps = in_steps(train.logging_steps, total) or max(1, total // _LOGGED_POINTS)
        save_steps, stopped = in_steps(train.save_steps, total), selection and selection.stopped
        self.events.start(self.done, total)
        self.engine.has_stepped = self.done > 0
        self.optimization.wrapped.train()
        self.engine.start()
        with monitor.watching(total, self.done):
            while self.done < total and not stopped:
                step = self.next_step()
                update = self.train_step(step)
                self.done += 1
                last = self.done == total
                if self.done == 1 or self.done % logging_steps == 0 or last:
                    self._log(update)
                if selection and (self.done % selection.validation.steps == 0 or last):
                    self._validate(selection)
                    last |= bool(stopped := selection.stopped)
                stop_signal = monitor.step_done(sum(example.num_tokens for example in step.values()))
                if stop_signal:
                    say("  saving before stopping")
                    self._checkpoint()
                    raise Interrupted(stop_signal, f"Stopped. {self.checkpoints.status()}")
                # After the last step the model itself is saved, and a checkpoint would only delay that.
                if not last and (monitor.save_is_due or (save_steps and self.done % save_steps == 0)):
                    self._checkpoint()
        self._require_finite_weights()
        if stopped:
            say(f"  stopping at step {self.done:,} of {total:,}, as {stopped}")
        if selection and selection.points and selection.kept.step < self.done:
            say(f"  keeping step {selection.kept.step:,}, whose validation {selection.validation.metric} was better")
            self.best.swap()

    def next_step(self) -> Step:
        """If it cannot be made, as when a reward fails, the steps so far are saved."""
        step = self.source.step(self.done)
        if self.prepare is None:
            return step
        try:
            step, figures, samples = self.prepare(self.done, step)
        except UserError as error:
            if self.done and not self.checkpoints.has(self.done):
                self._checkpoint()
            raise type(error)(f"at step {self.done + 1}: {error}\n{self.checkpoints.status()}") from error
        self.figures.append(figures)
        total = self.source.total
        if samples and (self.done % math.ceil(total / _TIMES_SAMPLES_ARE_KEPT) == 0 or self.done == total - 1):
            self.events.add_as_it_is("samples", self.done + 1, {"samples": samples})
        return step

    def _validate(self, selection: Selection) -> None:
        validation = selection.validation
        with self.monitor.validating():
            scores = validation.score()
            if not all(map(math.isfinite, scores.values.values())):
                raise self._diverged("the validation scores are not finite")
            selection.add(self.done, self.source.total, scores)
            if validation.keeps_best and selection.best.step == self.done < self.source.total:
                self.best.take()
        self.monitor.validation = f"validation {validation.metric} {scores.values[validation.metric]:.4f}"
        self.events.add("validation", self.done, **scores.values)

    def train_step(self, step: Step) -> dict[str, Any]:
        """Where fp16's gradients overflow, the stock trainers skip the step. It is done again at a lower loss scale."""
        engine, optimization = self.engine, self.optimization
        if not without_adapter(engine.model).training:  # peft's wrapper can say otherwise than the model in it
            optimization.wrapped.train()
        for _ in range(_MOST_OVERFLOWS):
            # Dropout follows from the step's number, so that no resume, probe or validation can change a later step.
            self.device.seed(int(np.random.SeedSequence([self.seed, self.done, processes.rank()]).generate_state(1)[0]))
            sums = engine.run_step(step, self._accumulate)
            if update := self._update():
                self.unlogged.append(torch.stack(sums).sum(0))  # left on the device, so that a GPU is not waited for
                return update
        raise self._diverged("the gradients overflow at any loss scale")

    def _accumulate(self, micro_batch: MicroBatch, last: bool) -> Tensor:
        backward = partial(self.optimization.backward, last=last)
        return self.engine.accumulate(self.optimization.wrapped, micro_batch, backward)

    def _update(self) -> dict[str, Any] | None:
        try:
            update = self.optimization.step()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            advice = f"What would help: `train.optim: adamw_8bit`; `lora`. {self.checkpoints.status()}"
            raise UserError(f"the optimizer's step does not fit in memory. {advice}") from error
        self.engine.has_stepped |= update is not None
        return update

    def _log(self, update: dict[str, Any]) -> None:
        """Means over the steps since the last time."""
        means = dict(zip(self.engine.names, self._gather_unlogged().mean(0).tolist(), strict=True))
        for name in dict.fromkeys(name for figures in self.figures for name in figures):
            means[name] = fmean(figures[name] for figures in self.figures if name in figures)
        self.unlogged, self.figures = [], []
        if not math.isfinite(means["loss"]):
            raise self._diverged(f"the loss is {means['loss']}")
        headline = "reward" if "reward" in means else "loss"
        self.monitor.headline = f"{headline} {means[headline]:.4f}"
        update = {name: float(value) for name, value in update.items() if value is not None}
        self.events.add("log", self.done, **means, **update, epoch=self.done / self.source.steps_per_epoch)

    def _gather_unlogged(self) -> Tensor:
        """[steps, names], as the mean over the processes."""
        mine = torch.stack(self.unlogged).cpu() if self.unlogged else torch.empty(0)
        return torch.stack(processes.gather(mine)).mean(0)

    def _checkpoint(self) -> None:
        with self.monitor.saving():
            self._require_finite_weights()
            unlogged = self._gather_unlogged().tolist()
            state = {"global_step": self.done, "log_history": self.events.events, "unlogged": unlogged}
            state["unlogged_figures"] = self.figures
            state["validations"] = self.selection.points if self.selection else []
            self.checkpoints.save(self.done, state, self._write)
        self.events.add("checkpoint", self.done)

    def _write(self, folder: Path) -> None:
        self.optimization.save(folder)
        self.best.save(folder)

    def _require_finite_weights(self) -> None:
        if not self.optimization.weights_are_finite():
            raise self._diverged("the weights are no longer finite")

    def _diverged(self, symptom: str) -> Diverged:
        saved = self.checkpoints.saved()
        kept = f" The last good checkpoint is {saved[-1]}." if saved else ""
        advice = "Lower `train.learning_rate`, or try `precision: fp32`."
        return Diverged(f"training diverged: {symptom} at step {self.done}. {advice}{kept}")
