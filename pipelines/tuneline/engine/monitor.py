"""The one callback, for all engines: progress, saves by time and on a signal, and a stop on a non-finite loss."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from transformers import TrainerCallback

from tuneline import processes
from tuneline.allocator import Ceiling
from tuneline.console import progress, say
from tuneline.engine.trainer import StepwiseTrainer
from tuneline.errors import Interrupted, UserError

SECONDS_BETWEEN_SAVES = 300.0
_MOST_TIME_SAVING = 0.02  # a model that is slow to save is saved less often


class Monitor(TrainerCallback):
    def __init__(self, trainer: StepwiseTrainer) -> None:
        self.trainer = trainer
        self.signal, self.ceiling = 0, Ceiling()
        self.loss = math.nan
        self.advance: Callable[..., None] = lambda *_: None
        self.started = self.saving_since = time.monotonic()
        self.next_save = self.started + SECONDS_BETWEEN_SAVES

    @contextmanager
    def watching(self, done: int) -> Iterator[None]:
        with ExitStack() as stack:
            self.advance = stack.enter_context(progress("training", self.trainer.steps.total, done))
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    stack.callback(signal.signal, number, signal.signal(number, self._on_signal))
            yield

    def _on_signal(self, number: int, frame: Any) -> None:
        # Under `accelerate launch` one Ctrl-C can arrive twice, so a second signal does not cut the save short.
        self.signal = number

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.started = time.monotonic()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        now = time.monotonic()
        speed = self.trainer.tokens / (now - self.started)
        self.advance(1, "" if math.isnan(self.loss) else f"loss {self.loss:.4f}  {speed:,.0f} tokens/s")
        self.signal, due = processes.largest([self.signal, now > self.next_save])
        if args.device.type == "cpu":  # only there is freed memory kept, and a GPU's steps can be very short
            self.ceiling.keep()
        last = state.global_step >= state.max_steps
        # After the last step the model itself is saved, and a checkpoint would only delay that.
        control.should_save = bool(self.signal) or ((control.should_save or bool(due)) and not last)
        control.should_log = control.should_log or last
        if self.signal:
            say("  saving before stopping")
        if control.should_save or last:
            self.saving_since = now
            self._require_finite_weights(state.global_step)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "loss" in logs:
            self.loss = logs["loss"]
            if not math.isfinite(self.loss):
                raise self._diverged(f"the loss is {self.loss}", state.global_step)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        now = time.monotonic()
        self.next_save = now + max(SECONDS_BETWEEN_SAVES, (now - self.saving_since) / _MOST_TIME_SAVING)
        if self.signal:
            raise Interrupted(self.signal, f"Stopped. {self.trainer.checkpoints.status()}")

    def _require_finite_weights(self, step: int) -> None:
        weights = [weight.detach() for weight in self.trainer.model.parameters() if weight.requires_grad]
        shards = [weight.to_local() if hasattr(weight, "to_local") else weight for weight in weights]
        finite = bool(torch.stack([shard.sum() for shard in shards]).isfinite().all())
        if processes.largest([not finite])[0]:
            raise self._diverged("the weights are no longer finite", step)

    def _diverged(self, symptom: str, step: int) -> UserError:
        saved = self.trainer.checkpoints.complete()
        kept = f" The last good checkpoint is {saved[-1]}." if saved else ""
        return UserError(
            f"training diverged: {symptom} at step {step}. Lower `train.learning_rate`, or try `precision: fp32`.{kept}"
        )
