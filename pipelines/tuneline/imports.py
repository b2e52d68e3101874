"""Importing the large libraries, whose million lasting objects cost a third of a second in each search for garbage."""

import atexit
import gc
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from types import ModuleType

_own_process = False


def as_own_process(program: Callable[[], int]) -> None:
    """Let those searches skip what the imports made. In someone else's program that could keep their garbage too.

    The process ends once the libraries' exit handlers have run. Taking their objects apart would cost a second, and
    for those that the searches skip, Triton would print a page about leaks.
    """
    global _own_process
    _own_process, status = True, 1

    def leave() -> None:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError):
                stream.flush()
        os._exit(status)

    atexit.register(leave)  # the first to be registered is the last to run
    status = program()
    sys.exit(status)


def import_quickly(name: str) -> ModuleType:
    collecting, first = gc.isenabled(), name not in sys.modules
    gc.disable()
    try:
        return import_module(name)
    finally:
        if _own_process and first:
            gc.freeze()
        if collecting:
            gc.enable()
