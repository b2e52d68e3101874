"""For scripts called with `RECIPE OUT [STEP]`. With STEP, every stage is stopped once after so many steps."""

import signal
import sys

import tuneline
from tuneline.engine.training.loop import Loop
from tuneline.errors import Interrupted


def run_and_resume():
    train_step = Loop.train_step

    def stopping(loop, step):
        if sys.argv[3:] == [str(loop.done + 1)]:
            loop.monitor.signal = signal.SIGTERM
        return train_step(loop, step)

    Loop.train_step = stopping
    while True:
        try:
            return tuneline.run(*sys.argv[1:3])
        except Interrupted:
            continue
