"""What a model says, on stdout: for people in a terminal, and for programs in a pipe."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from rich.filesize import decimal

from tuneline.cli.show import line, table
from tuneline.console import printable, say
from tuneline.errors import UserError
lazy from tuneline.inference.chat import Conversation
lazy from tuneline.inference.outputs import json_line


def write(text: str) -> None:
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)


def json_lines(rows: Iterable[dict[str, Any]]) -> None:
    for row in rows:
        print(json_line(row), flush=True)


def predictions(rows: Iterable[dict[str, Any]], as_json: bool) -> None:
    if as_json or not sys.stdout.isatty():
        return json_lines(rows)
    for row in rows:
        answer = row["prediction"]
        if "tokens" in row and answer:
            line(" ".join(f"{word}/{tag}" for word, tag in zip(row["tokens"], answer, strict=True)))
        else:
            text = " ".join(row.get("text", "").split())
            score = f" ({row['score']:.0%})" if "score" in row else ""
            shown = "; ".join(map(str, answer)) or "(none)" if isinstance(answer, list) else answer
            line(f"{text[:77] + '...' if len(text) > 80 else text}  →  {shown}{score}")
            if each := row.get("probabilities"):
                line(
                    "  " + ", ".join(f"{label} {each[label]:.0%}" for label in sorted(each, key=each.get)[::-1]), "dim"
                )
    return None


def matrix(values: Any) -> None:
    for row in values:
        print(" ".join(f"{value:7.4f}" for value in row))


def converse(conversation: Conversation) -> None:
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  (gives `input` history and editing)
        say("/reset starts again, /exit or Ctrl-D leaves, Ctrl-C stops a reply.", "dim")
    with suppress(EOFError, KeyboardInterrupt):
        while (text := input("\nyou> " if interactive else "").strip()) != "/exit":
            if text == "/reset":
                conversation.reset()
            elif text:
                try:
                    if text.startswith("/tool "):
                        conversation.give_result(text.removeprefix("/tool "), write)
                    else:
                        conversation.say(text, write)
                except (KeyboardInterrupt, UserError) as error:
                    say(f"\n({str(error) or 'stopped'}; this turn is forgotten)", "dim")
                print()


def anatomy(found: dict[str, Any]) -> None:
    line(f"{found['class']}: {found['parameters']:,} parameters", "bold")

    def row(name: str, count: int, in_blocks: bool = False) -> list[str]:
        each = f"{count // found['blocks']:,}" if in_blocks else ""
        return [name, f"{count:,}", f"{count / found['parameters']:.1%}", each]

    rows = []
    for part, count in found["parts"].items():
        if part == "blocks":
            rows.append(row(f"{found['blocks']} blocks", count, True))
            rows += [row(f"  {name}", inner, True) for name, inner in found["in_blocks"].items()]
        else:
            rows.append(row(part, count))
    table(["part", "parameters", "share", "a block"], rows)
    scores = found["attention_scores"]
    size = decimal(scores["fp32_bytes_a_layer"])
    line(f"Attention scores at {scores['length']:,} tokens: {size} a layer in fp32 ({scores['heads']} heads)")
    if "tokens" in found:
        line(f"\n{' '.join(found['tokens'])}{' (cut here)' * found['truncated']}")
        layers = [
            [number, f"{layer['entropy']:.3f}", f"{layer['first_token_share']:.1%}"]
            for number, layer in enumerate(found["layers"], 1)
        ]
        table(["layer", "entropy (nats)", "on the first token"], layers)
    for path in found.get("pictures", []):
        line(path)
