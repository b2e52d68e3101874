"""The command line: parse, call the function of the same name, print."""

import os
import sys

import typer

from tuneline.cli import models, pipeline
from tuneline.errors import UserError
from tuneline.imports import own_process
lazy from tuneline.console import say

app = typer.Typer(
    help="Pretrain, fine-tune and align Hugging Face models from one recipe file.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they would print local variables, and a token could be one
    rich_markup_mode=None,
)
app.add_typer(pipeline.commands)
app.add_typer(models.commands)


def main() -> None:
    own_process()
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="tuneline")
    except BrokenPipeError:  # as when piped into `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UserError, OSError) as error:
        say(f"error: {error}", "red")
        sys.exit(2)
