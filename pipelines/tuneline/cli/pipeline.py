"""The commands that run recipes."""

from pathlib import Path
from typing import Annotated

import typer

import tuneline
from tuneline.cli.options import Json, Model, Trust
lazy from tuneline.cli import show

commands = typer.Typer()

Recipe = Annotated[str, typer.Argument(help="A recipe file, or the name of a bundled recipe.")]
Out = Annotated[Path | None, typer.Option(help="The run folder. Default: runs/NAME.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="STAGE.KEY=VALUE", help="Change a setting. Repeatable.")
]


@commands.command()
def run(
    recipe: Recipe,
    out: Out = None,
    overrides: Overrides = None,
    smoke: Annotated[bool, typer.Option("--smoke", help="Try a few steps of every stage and keep nothing.")] = False,
    report_to: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="tensorboard, wandb, mlflow or trackio. Repeatable.")
    ] = None,
    trust_remote_code: Trust = False,
) -> None:
    """Run, reuse or resume each stage of a recipe."""
    with show.stopping_politely():
        show.run(tuneline.run(recipe, out, overrides or (), smoke, trust_remote_code, report_to or ()), smoke)


@commands.command()
def plan(
    recipe: Recipe, out: Out = None, overrides: Overrides = None, json: Json = False, trust_remote_code: Trust = False
) -> None:
    """Show what a run would do, without loading weights."""
    (show.as_json if json else show.plan)(tuneline.plan(recipe, out, overrides or (), trust_remote_code))


@commands.command()
def reproduce(
    lock: Annotated[Path, typer.Argument(help="A run's recipe.lock.yaml.")],
    out: Annotated[Path, typer.Option(help="The folder for the new run.")],
    overrides: Overrides = None,
    trust_remote_code: Trust = False,
) -> None:
    """Repeat a run; exit with 1 if its metrics do not agree."""
    with show.stopping_politely():
        result = tuneline.reproduce(lock, out, overrides or (), trust_remote_code)
    show.reproduction(result)
    raise typer.Exit(0 if result.agrees else 1)


@commands.command()
def compare(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders, or stages' folders.")],
    json: Json = False,
) -> None:
    """Set runs side by side, each against the first."""
    (show.as_json if json else show.comparison)(tuneline.compare(*runs))


@commands.command()
def recipes(name: Annotated[str | None, typer.Argument(help="The one to print.")] = None) -> None:
    """List the bundled recipes and launch configs, or print one."""
    texts = tuneline.recipes(name)
    print(texts[name], end="") if name else show.recipes(texts)


@commands.command()
def evaluate(
    model: Model,
    kind: Annotated[str, typer.Option(help="The kind of stage whose metrics to compute.")],
    data: Annotated[str, typer.Option(help="A Hub id, folder or file. A file is scored whole.")],
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="A stage's setting.")
    ] = None,
    reference: Annotated[str | None, typer.Option(help="For dpo and kto: the model to compare with.")] = None,
    include_trained: Annotated[
        bool, typer.Option("--include-trained", help="Also score rows that the model was trained on.")
    ] = False,
    json: Json = False,
    trust_remote_code: Trust = False,
) -> None:
    """Score any model on any data."""
    scores = tuneline.evaluate(model, kind, data, overrides or (), reference, trust_remote_code, include_trained)
    show.as_json(scores | vars(scores)) if json else show.evaluation(scores)


@commands.command()
def doctor(json: Json = False) -> None:
    """Check and time each fast path on this device; exit with 1 if one is wrong."""
    report = tuneline.doctor()
    (show.as_json if json else show.doctor)(report)
    raise typer.Exit(0 if report["sound"] else 1)
