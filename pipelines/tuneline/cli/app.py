"""The program, and the options that several commands share."""

from typing import Annotated

import typer

app = typer.Typer(
    help="Pretrain, fine-tune and align Hugging Face models from one recipe file.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they would print local variables, and a token could be one
    rich_markup_mode=None,
)

Model = Annotated[str, typer.Argument(help="A Hub id, a model folder or a stage's folder.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Trust = Annotated[bool, typer.Option("--trust-remote-code", help="Let a model run the code that comes with it.")]
Precision = Annotated[str, typer.Option(help="auto, fp32, bf16 or fp16.")]
