"""The command line: parse, call the function of the same name, print."""

import sys

import typer

from tuneline.cli import models, pipeline
from tuneline.errors import UserError
from tuneline.imports import as_own_process
lazy from tuneline.console import say_error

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
    as_own_process(_command)


def _command() -> int:
    """Its exit status."""
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    try:
        try:
            app(prog_name="tuneline")
        finally:
            sys.stdout.flush()
    except SystemExit as ending:
        return int(ending.code or 0)
    except BrokenPipeError:  # as when piped into `head`
        pass
    except (UserError, OSError) as error:
        say_error(error)
        return 2
    return 0
