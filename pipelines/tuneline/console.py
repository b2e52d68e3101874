"""Notes and progress, on stderr and from the first process only. Text is never read as markup or as escape codes."""

import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from html import escape
from threading import Lock
from typing import Any

from rich.console import Console
from rich.text import Text
lazy from IPython.display import display
lazy from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_SECONDS_FOR_THE_FIRST = 5
_SECONDS_BETWEEN_LINES = 20  # where there is no terminal to redraw, as in a log file
_SECONDS_BETWEEN_UPDATES = 0.5  # in a notebook
_BAR = Lock()


def is_first_process() -> bool:
    return int(os.environ.get("RANK", "0")) == 0


def printable(text: str) -> str:
    """`text` with the characters that would steer a terminal spelled out."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def in_notebook() -> bool:
    return type(sys.stderr).__module__.startswith("ipykernel")


# In a notebook, rich would make each line a block of HTML, and its bars would need widgets.
_AS_TEXT: dict[str, Any] = {"force_jupyter": False, "force_terminal": False if in_notebook() else None}
stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, quiet=not is_first_process(), **_AS_TEXT)


def say(message: str, style: str = "") -> None:
    stderr.print(Text(printable(message), style), soft_wrap=True)


def warn(message: str) -> None:
    say(f"warning: {message}", "yellow")


def say_error(error: Exception) -> None:
    """From any process. If the first has the same error, it leaves, and the launcher ends the others unheard."""
    if not is_first_process():
        time.sleep(_SECONDS_FOR_THE_FIRST)
        stderr.quiet = False
    say(f"error: {error}", "red")


@contextmanager
def progress(label: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yield `advance(amount, detail="")`, which moves a bar that shows the time left. A nested one stays hidden."""
    if not _BAR.acquire(blocking=False):
        yield lambda *_: None
        return
    try:
        with (_notebook_bar if in_notebook() else _bar)(label, total, done) as advance:
            yield advance
    finally:
        _BAR.release()


@contextmanager
def _notebook_bar(label: str, total: int, done: int) -> Iterator[Callable[..., None]]:
    """One output that is updated, from when the work has taken a moment until it ends."""
    shown, first = None, done
    started = updated = time.monotonic()

    def advance(amount: int, detail: str = "") -> None:
        nonlocal done, shown, updated
        done += amount
        if (now := time.monotonic()) - updated > _SECONDS_BETWEEN_UPDATES and done > first:
            text, updated = _in_words(label, first, done, total, now - started, detail), now
            bar = {
                "text/plain": text,
                "text/html": f'<progress value="{done}" max="{total}"></progress> {escape(text)}',
            }
            if shown is None:
                shown = display(bar, raw=True, display_id=True)
            else:
                shown.update(bar, raw=True)

    try:
        yield advance
    finally:
        if shown:
            shown.update({"text/plain": "", "text/html": ""}, raw=True)


def _in_words(label: str, first: int, done: int, total: int, seconds: float, detail: str) -> str:
    left = timedelta(seconds=round(seconds * (total - done) / (done - first)))
    return "  ".join(filter(None, [f"  {label} {done:,}/{total:,}", detail, f"{left} left"]))


@contextmanager
def _bar(label: str, total: int, done: int) -> Iterator[Callable[..., None]]:
    columns = [TextColumn("{task.description}", markup=False), BarColumn(24), MofNCompleteColumn()]
    columns += [TextColumn("{task.fields[detail]}", markup=False), TimeRemainingColumn()]
    shown = stderr.is_terminal and total > 1  # over a single prompt, it would erase the text as that is streamed
    bar = Progress(*columns, console=stderr, transient=True, disable=not shown, redirect_stdout=False)
    task = bar.add_task(f"  {label}", total=total, completed=done, detail="")
    first, started = done, time.monotonic()
    printed = started

    def advance(amount: int, detail: str = "") -> None:
        nonlocal done, printed
        done += amount
        now = time.monotonic()
        if stderr.is_terminal:
            bar.update(task, completed=done, detail=detail)
        elif now - printed > _SECONDS_BETWEEN_LINES and first < done < total:
            printed = now
            say(_in_words(label, first, done, total, now - started, detail))

    with bar:
        yield advance
