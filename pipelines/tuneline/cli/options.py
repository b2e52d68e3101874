"""The options that several commands share."""

from typing import Annotated

import typer

Model = Annotated[str, typer.Argument(help="A Hub id, a model folder or a stage's folder.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Trust = Annotated[bool, typer.Option("--trust-remote-code", help="Let a model run the code that comes with it.")]
Precision = Annotated[str, typer.Option(help="auto, fp32, bf16 or fp16.")]
