"""The command line: parse, call the function of the same name, print."""

import os
import sys

from tuneline.cli import models, pipeline  # noqa: F401  (they add their commands)
from tuneline.cli.app import app
from tuneline.errors import UserError


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="tuneline")
    except BrokenPipeError:  # as when piped into `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UserError, OSError) as error:
        from tuneline.console import say

        say(f"error: {error}", "red")
        sys.exit(2)
