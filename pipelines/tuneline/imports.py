"""Importing the large libraries, whose million lasting objects cost a third of a second in each search for garbage."""

import atexit
import gc
import sys
from importlib import import_module
from types import ModuleType

_own_process = False


def own_process() -> None:
    """Let those searches skip what the imports made. In someone else's program that could keep their garbage too."""
    global _own_process
    _own_process = True
    atexit.register(gc.freeze)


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
