"""What watches the loop: the progress bar, the clock that asks for checkpoints, and Ctrl-C."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from tuneline.console import progress
from tuneline.devices import processes
from tuneline.devices.device import current_device

SECONDS_BETWEEN_SAVES = 300.0
_MOST_TIME_SAVING = 0.02  # a model that is slow to save is saved less often


class Monitor:
    def __init__(self) -> None:
        self.signal, self.tokens, self.save_is_due = 0, 0, False
        self.headline, self.validation, self.validation_seconds = "", "", 0.0
        self._keep_ceiling = current_device().memory_ceiling()
        self._advance: Callable[..., None] = lambda *_: None
        self._started = time.monotonic()
        self._next_save = self._started + SECONDS_BETWEEN_SAVES

    @contextmanager
    def watching(self, total: int, done: int) -> Iterator[None]:
        with ExitStack() as stack:
            self._advance = stack.enter_context(progress("training", total, done))
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    stack.callback(signal.signal, number, signal.signal(number, self._on_signal))
            yield

    def _on_signal(self, number: int, frame: Any) -> None:
        # Under `accelerate launch` one Ctrl-C can arrive twice, so a second signal does not cut the save short.
        self.signal = number

    def step_done(self, tokens: int) -> int:
        """Returns the signal that any process has had, or 0. They all agree on that, and on `save_is_due`."""
        now = time.monotonic()
        self.tokens += tokens
        speed = self.tokens / (now - self._started)
        self._advance(1, self.headline and f"{self.headline}  {speed:,.0f} tokens/s  {self.validation}".rstrip())
        self._keep_ceiling()
        stop_signal, due = processes.largest([self.signal, now > self._next_save])
        self.save_is_due = bool(due)
        return stop_signal

    @contextmanager
    def validating(self) -> Iterator[None]:
        current_device().synchronize()
        started = time.monotonic()
        yield
        self.validation_seconds += time.monotonic() - started

    @contextmanager
    def saving(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        now = time.monotonic()
        self._next_save = now + max(SECONDS_BETWEEN_SAVES, (now - started) / _MOST_TIME_SAVING)
