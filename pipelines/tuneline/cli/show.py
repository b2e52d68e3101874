"""Results on stdout, for people."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import typer
from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table
from rich.text import Text

from tuneline.console import is_first_process, printable, say
from tuneline.errors import Interrupted
from tuneline.evaluation.verdicts import describe_rows, number, results_table
from tuneline.recipe.sweep import in_words
lazy from tuneline.runner.evaluate import Evaluation
lazy from tuneline.runner.reproduce import Reproduction
lazy from tuneline.runner.run import Run

stdout = Console(markup=False, highlight=False, emoji=False, quiet=not is_first_process())
_EXAMPLE_CHARACTERS = 1200


def line(text: str = "", style: str = "") -> None:
    stdout.print(Text(printable(text), style), soft_wrap=True)


def table(header: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    grid = Table(*(Column(Text(printable(name)), overflow="fold") for name in header), box=box.SIMPLE_HEAD)
    for row in rows:
        grid.add_row(*(Text(printable(str(cell))) for cell in row))
    (stdout if stdout.is_terminal else Console(width=10_000, quiet=stdout.quiet)).print(grid)


def as_json(value: Any) -> None:
    if is_first_process():
        print(json.dumps(value, indent=2))


@contextmanager
def stopping_politely() -> Iterator[None]:
    try:
        yield
    except Interrupted as stop:
        say(str(stop))
        raise typer.Exit(128 + stop.signal) from None


def _span(interval: Iterable[float]) -> str:
    return " to ".join(map(number, interval))


def evaluation(scores: Evaluation) -> None:
    rows = [
        (name, number(value), _span(scores.intervals[name]), f"{scores.rows[name]:,}") for name, value in scores.items()
    ]
    table(["metric", "value", "95% interval", "rows"], rows)
    line(describe_rows(scores.data), "dim")


def comparison(result: dict[str, Any]) -> None:
    def cell(entry: dict[str, Any] | None, metric: str) -> str:
        if not entry or metric not in entry["metrics"]:
            return ""
        if metric not in entry["verdicts"]:
            return f"{number(entry['metrics'][metric])} ({_span(entry['intervals'][metric])})"
        change = _span(entry["change_intervals"][metric])
        return f"{number(entry['metrics'][metric])} {entry['verdicts'][metric]} (change {change})"

    rows = [
        [stage, metric, *(cell(entry, metric) for entry in entries)]
        for stage, entries in result["stages"].items()
        for metric in dict.fromkeys(metric for entry in filter(None, entries) for metric in entry["metrics"])
    ]
    table(["stage", "metric", *result["runs"]], rows)
    for stage, entries in result["stages"].items():
        for name, entry in zip(result["runs"], entries, strict=True):
            if entry and entry["differences"]:
                line(f"{stage} in {name}: {'; '.join(entry['differences'])}")
            if entry and "unpaired" in entry:
                line(f"{stage} in {name} has no verdict, as {entry['unpaired']}")


def run(result: Run, smoke: bool) -> None:
    if smoke:
        line(f"Every stage ran, was saved and loaded again: {', '.join(result.metrics)}. Nothing was kept.")
        return
    if rows := results_table(result.metrics):
        table(rows[0], rows[1:])
    for stage, found in result.metrics.items():
        line(f"{stage}: {result.model(stage)}")
        if "chosen" in found:
            line(f"  the best of {len(found['trials'])} trials: {in_words(found['chosen'])}")
        for split, counts in found["data"].items():
            if any(map(counts.get, ("dropped", "truncated", "also_in_train", "unused"))):
                line(f"  {split}: {describe_rows(counts)}", "dim")
        for finding in found.get("findings", ()):
            line(f"  {finding}", "yellow")
    line(f"report: {result.folder / 'report.html'}")
    _answers(result)


def _answers(result: Run) -> None:
    """Each of the recipe's prompts, as the model answered it before its first stage and after its last."""
    replies: dict[str, list[dict[str, Any]]] = {}
    for found in result.metrics.values():
        for details in found.get("details", {}).values():
            for answer in details.get("answers", []):
                replies.setdefault(answer["prompt"], []).append(answer)
    for prompt, answers in replies.items():
        line(f"\n{prompt}", "bold")
        for moment, answer in (("before", answers[0]), ("after", answers[-1])):
            text = " ".join(answer["reply"].split())
            line(f"  {moment + ':':8}{text if answer['stopped'] else text[:240] + ' ... (does not stop)'}")


def plan(planned: dict[str, Any]) -> None:
    for name, stage in planned["stages"].items():
        line(f"{name} ({stage['kind']}): {stage['action']}, as {stage['reason']}", "bold")
        for key, text in _facts(stage):
            line(f"  {key:11}{text}")
        if "example" in stage:
            shown = Text("  example    (tokens in the loss are in «»)\n")
            for piece in stage["example"]:
                text = printable(piece["text"])
                shown.append(f"«{text}»" if piece["scored"] else text, "green" if piece["scored"] else "")
            half = _EXAMPLE_CHARACTERS // 2
            stdout.print(shown if len(shown) <= 2 * half else shown[:half] + " ... " + shown[-half:], soft_wrap=True)
        line()
    line(f"The results would go to {planned['out']}")


def _facts(stage: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for split, counts in stage.get("data", {}).items():
        if counts["rows"]:
            yield split, describe_rows(counts)
        if labels := counts.get("labels"):
            tally = Counter(labels)
            yield "", ", ".join(f"{label} {count / tally.total():.1%}" for label, count in tally.most_common(20))
    if "vocab_size" in stage:
        yield "vocabulary", f"{stage['vocab_size']:,} tokens"
    if "steps" in stage:
        lengths = "{total:,} in all; an example has {median:,} (median), {p95:,} (95%), {longest:,} (longest)"
        yield "tokens", lengths.format(**stage["tokens"])
        yield "steps", f"{stage['steps']:,} of {stage['global_batch_size']:,} examples, in {stage['precision']}"
        yield "parameters", f"{stage['trainable_parameters']:,} trained of {stage['parameters']:,}"
        yield "settings", in_words(stage["settings"])
        checks = "{rows:,} rows every {eval_steps:,} steps, judged by {metric}"
        yield "validating", checks.format(**stage["validation"]) if stage["validation"] else "no"
        for count, trial in enumerate(stage["trials"], 1):
            yield f"trial {count}", in_words(trial)
    if "memory_bytes" in stage:
        least = f" ({decimal(stage['least_memory_bytes'])} if it must)" if "least_memory_bytes" in stage else ""
        memory, disk = decimal(stage["memory_bytes"]), decimal(stage["disk_bytes"])
        yield "needs", f"about {memory} of memory{least} and {disk} of disk"
    for warning in stage.get("warnings", []):
        yield "warning", warning


def reproduction(result: Reproduction) -> None:
    for difference in result.differences:
        line(f"differs: {difference}")
    rows = [
        [
            c.stage,
            c.metric,
            f"{c.recorded:.6g}",
            "none" if c.repeated is None else f"{c.repeated:.6g}",
            f"{c.tolerance:.1g}",
            "agrees" if c.agrees else "DIFFERS",
        ]
        for c in result.comparisons
    ]
    table(["stage", "metric", "recorded", "repeated", "tolerance", "verdict"], rows)
    line("The run is reproduced." if result.agrees else "The run is NOT reproduced.", "bold")


def recipes(texts: dict[str, str]) -> None:
    """Each file says in its first line what it is for."""
    for title, launches in (("recipe", False), ("launch config", True)):
        chosen = {name: text for name, text in texts.items() if ("\ndistributed_type:" in text) == launches}
        table(
            [title, ""],
            [(name, re.sub(r"^(#|description:) *", "", text.splitlines()[0])) for name, text in chosen.items()],
        )


def doctor(report: dict[str, Any]) -> None:
    hardware = report["hardware"] | {"memory": decimal(report["hardware"]["memory_bytes"]), "memory_bytes": None}
    for facts in (hardware, report["versions"]):
        line(", ".join(f"{name}: {value}" for name, value in facts.items() if value is not None))
    native = " and ".join(report["native_half_types"]) or "no half type"
    line(f"precision: {report['precision']}, as the device computes natively in {native}")

    def row(path: dict[str, Any]) -> list[str]:
        times = ("" if path[name] is None else f"{path[name]:,.1f}" for name in ("milliseconds", "stock_milliseconds"))
        gap = "" if path["gradient_gap"] is None else f"{path['gradient_gap']:.1g}"
        return [path["path"], "yes" if path["used"] else "no", *times, gap, path["why"]]

    table(["path", "used", "ms", "stock ms", "gradient gap", "why"], map(row, report["paths"]))
    line(
        "All that is used is sound."
        if report["sound"]
        else "Something is wrong here. Please report it, with this output."
    )
