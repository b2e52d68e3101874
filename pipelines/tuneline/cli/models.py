"""The commands that use a model."""

from pathlib import Path
from typing import Annotated, Any

import typer

import tuneline
from tuneline.cli.options import Json, Model, Precision, Trust
from tuneline.errors import UserError, blame
lazy from tuneline.cli import answers, show
lazy from tuneline.recipe import documents

commands = typer.Typer()

Texts = Annotated[list[str] | None, typer.Argument(metavar="[TEXT]...", show_default=False)]
Input = Annotated[Path | None, typer.Option(help="A CSV, TSV, JSON, JSON Lines, Parquet, Excel or text file.")]
Column = Annotated[str | None, typer.Option(help="The file's column that holds the texts.")]
NewTokens = Annotated[int, typer.Option(help="The most tokens to write.")]
Temperature = Annotated[float | None, typer.Option(help="Sample at this temperature.")]
TopK = Annotated[int | None, typer.Option(help="Sample from this many likeliest tokens.")]
TopP = Annotated[float | None, typer.Option(help="Sample from the likeliest tokens that hold this probability.")]
Beams = Annotated[int, typer.Option(help="Search with this many beams.")]
Seed = Annotated[int | None, typer.Option(help="Makes sampling repeatable.")]
Quantization = Annotated[str | None, typer.Option(help="Load in 4bit or 8bit.")]
Tools = Annotated[Path | None, typer.Option(help="A JSON file of the schemas of tools that the model may call.")]
Variables = Annotated[
    str | None, typer.Option(help="Variables of the chat template, such as '{enable_thinking: false}'.")
]


def _variables(text: str | None) -> Any:
    with blame("--chat-template-kwargs"):
        return text and documents.parse(text)


def _require_text(texts: object, input: Path | None) -> None:
    if texts is None and input is None:
        raise UserError("give a text, or a file with --input")


@commands.command()
def predict(
    model: Model,
    texts: Texts = None,
    input: Input = None,
    column: Column = None,
    output: Annotated[Path | None, typer.Option(help="Write a .csv, .xlsx, .jsonl or .parquet file.")] = None,
    probabilities: Annotated[bool, typer.Option("--probabilities", help="Give each label's, calibrated.")] = False,
    beams: Beams = 1,
    precision: Precision = "auto",
    json: Json = False,
    trust_remote_code: Trust = False,
) -> None:
    """Label, score, tag, translate or summarize texts; JSON Lines when piped."""
    _require_text(texts or None, input)
    result = tuneline.predict(
        model,
        texts or (),
        input,
        column,
        beams,
        precision,
        trust_remote_code,
        probabilities=probabilities,
        output=output,
    )
    show.line(str(result)) if output else answers.predictions(result, json)


@commands.command()
def embed(
    model: Model,
    texts: Texts = None,
    input: Input = None,
    column: Column = None,
    similarity: Annotated[bool, typer.Option("--similarity", help="Print the matrix of cosines.")] = False,
    pooling: Annotated[str | None, typer.Option(help="cls, mean, max or last. Default: the model's own.")] = None,
    precision: Precision = "fp32",
    trust_remote_code: Trust = False,
) -> None:
    """Print each text's vector as JSON Lines, or their similarities."""
    _require_text(texts or None, input)
    result = tuneline.embed(model, texts or (), input, column, similarity, pooling, precision, trust_remote_code)
    (answers.matrix if similarity else answers.json_lines)(result)


@commands.command()
def generate(
    model: Model,
    prompt: Annotated[str | None, typer.Argument(show_default=False)] = None,
    input: Input = None,
    column: Column = None,
    max_new_tokens: NewTokens = 50,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    beams: Beams = 1,
    seed: Seed = None,
    stop: Annotated[
        list[str] | None, typer.Option(help=r"End before this text; \n is a line break. Repeatable.")
    ] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Put the prompt into the chat template.")] = False,
    tools: Tools = None,
    chat_template_kwargs: Variables = None,
    quantization: Quantization = None,
    precision: Precision = "auto",
    trust_remote_code: Trust = False,
) -> None:
    """Continue a prompt, or a file of them as JSON Lines."""
    _require_text(prompt, input)
    result = tuneline.generate(
        model,
        () if prompt is None else prompt,
        input,
        column,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        beams=beams,
        seed=seed,
        stop=[mark.replace(r"\n", "\n") for mark in stop or ()],
        as_chat=chat,
        tools=tools,
        chat_template_kwargs=_variables(chat_template_kwargs),
        quantization=quantization,
        precision=precision,
        on_text=None if input else answers.write,
        trust_remote_code=trust_remote_code,
    )
    answers.json_lines(result) if input else print()


@commands.command()
def chat(
    model: Model,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    persona: Annotated[str | None, typer.Option(help='Who the assistant is, such as "a patient tutor".')] = None,
    max_new_tokens: NewTokens = 256,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    seed: Seed = None,
    tools: Tools = None,
    chat_template_kwargs: Variables = None,
    quantization: Quantization = None,
    precision: Precision = "auto",
    trust_remote_code: Trust = False,
) -> None:
    """Talk to a model. /tool TEXT gives a tool's result; /reset starts again; /exit or Ctrl-D leaves."""
    conversation = tuneline.chat(
        model,
        system,
        persona,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        tools=tools,
        chat_template_kwargs=_variables(chat_template_kwargs),
        quantization=quantization,
        precision=precision,
        trust_remote_code=trust_remote_code,
    )
    answers.converse(conversation)


@commands.command()
def inspect(
    model: Model,
    text: Annotated[str | None, typer.Argument(help="A text on which to look at the attention.")] = None,
    length: Annotated[int | None, typer.Option(help="The length at which to size the attention scores.")] = None,
    pictures: Annotated[Path | None, typer.Option(help="A folder for pictures of attention and positions.")] = None,
    bare: Annotated[bool, typer.Option("--bare", help="Leave the head off.")] = False,
    json: Json = False,
    trust_remote_code: Trust = False,
) -> None:
    """Count a model's parameters by part, and look at its attention."""
    (show.as_json if json else answers.anatomy)(
        tuneline.inspect(model, text, length, pictures, bare, trust_remote_code)
    )


@commands.command()
def push(
    stage_dir: Annotated[Path, typer.Argument(help="A finished stage's folder.")],
    repo_id: Annotated[str, typer.Argument(help="NAMESPACE/NAME on the Hub.")],
    public: Annotated[bool, typer.Option("--public", help="Let anyone see it.")] = False,
    trust_remote_code: Trust = False,
) -> None:
    """Publish a model to the Hub, privately unless --public."""
    print(tuneline.push(stage_dir, repo_id, public, trust_remote_code))
