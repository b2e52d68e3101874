"""Time each command beside the stock way, as a process and as a Python call, and print a Markdown table.

python benchmarks/commands.py [COMMAND]... [--data FOLDER]
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import stock
import tuneline
from cases import CASES, GPT2, HUB_DATA, TUNED
from tuneline.devices.allocator import reusing_memory

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from publish.stand_in import TOKEN, StandIn

MINILM, SMOLLM = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M"
SIZES = {
    "predict": (1, 200),
    "embed": (1, 1000),
    "generate": (1, 64),
    "chat": (1, 6),
    "inspect": (1,),
    "evaluate": (2, 100),
    "plan": (100, 50_000),
    "run": (8, 100),
    "push": (1,),
}


@dataclass(frozen=True)
class Job:
    call: Callable[[], object]
    arguments: list[str]  # after `tuneline COMMAND`
    stock: list[str]
    typed: str = ""


class Jobs:
    """A method for each command, which takes the number of rows."""

    def __init__(self, data, scratch):
        self.data, self.scratch = data, scratch
        self.classifier = cache(self.classifier)

    def rows(self, name, count, skip=0):
        import datasets

        source = {"source": str(self.data / name)} if self.data else HUB_DATA[name]
        table = datasets.load_dataset(source["source"], source.get("name"), split="train").shuffle(7)
        path = self.scratch / f"{name}-{skip}-{count}.jsonl"
        path.write_text("".join(json.dumps(table[at % len(table)]) + "\n" for at in range(skip, skip + count)))
        return str(path)

    def recipe(self, kind, model, source, scored):
        train = {"num_train_epochs": 1, "per_device_train_batch_size": 4}
        stage = {"kind": kind, "model": model, "data": {"source": source, "eval_source": scored}, "train": train}
        (path := self.new() / "recipe.yaml").write_text(json.dumps({"stages": {"timed": stage}}))
        return str(path)

    def new(self):
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def classifier(self):
        reviews = self.rows("imdb", 8)
        recipe = self.recipe("classification", CASES["distilbert"].model, reviews, reviews)
        return str(tuneline.run(recipe, self.new()).model("timed"))

    def _on_file(self, function, model, path):
        return Job(lambda: list(function(model, input=path)), [model, "--input", path], [model, path])

    def predict(self, count):
        return self._on_file(tuneline.predict, self.classifier(), self.rows("imdb", count))

    def embed(self, count):
        return self._on_file(tuneline.embed, MINILM, self.rows("wikitext-2", count))

    def generate(self, count):
        return self._on_file(tuneline.generate, GPT2, self.rows("alpaca", count))

    def chat(self, count):
        questions = stock.read(path := self.rows("alpaca", count), "instruction")

        def talk():
            return list(map(tuneline.chat(GPT2, max_new_tokens=50).say, questions))

        return Job(talk, [GPT2, "--max-new-tokens", "50"], [GPT2, path], "\n".join(questions))

    def inspect(self, count):
        (text,) = stock.read(path := self.rows("imdb", count), "text")
        return Job(partial(tuneline.inspect, GPT2, text), [GPT2, text], [GPT2, path])

    def evaluate(self, count):
        path = self.rows("alpaca", count)
        arguments = [SMOLLM, "--kind", "sft", "--data", path]
        return Job(partial(tuneline.evaluate, SMOLLM, "sft", path), arguments, [SMOLLM, path])

    def plan(self, count):
        recipe = self.recipe("sft", GPT2, path := self.rows("alpaca", count), self.rows("alpaca", 2))
        return Job(partial(tuneline.plan, recipe), [recipe], [GPT2, path])

    def run(self, count):
        paths = [self.rows("alpaca", count), self.rows("alpaca", -(-count // 10), skip=count)]
        recipe = self.recipe("sft", GPT2, *paths)
        return Job(lambda: tuneline.run(recipe, self.new()), [recipe, "--out", str(self.new())], [GPT2, *paths])

    def push(self, _):
        from huggingface_hub import constants

        arguments = [self.classifier(), "me/timed"]
        constants.ENDPOINT, constants.HF_HUB_DISABLE_XET = StandIn().url, True
        os.environ |= {"HF_ENDPOINT": constants.ENDPOINT, "HF_HUB_DISABLE_XET": "1", "HF_TOKEN": TOKEN}
        return Job(partial(tuneline.push, *arguments), arguments, arguments)


def timings(command: str, job: Job, new_folder: Callable[[], Path]) -> Iterator[float]:
    """Ours and stock as processes, then as calls. Prepared data is never found in a cache."""
    process = partial(subprocess.run, input=job.typed, text=True, capture_output=True, check=True)

    def stock_call() -> None:
        with reusing_memory():
            getattr(stock, command)(*job.stock)

    for work in (
        lambda: process([sys.executable, "-m", "tuneline", command, *job.arguments]),
        lambda: process([sys.executable, stock.__file__, command, *job.stock], env=os.environ | TUNED),
        job.call,
        stock_call,
    ):
        os.environ["TUNELINE_CACHE"] = str(new_folder())
        tuneline.unload()  # the rival loads its model each time too
        started = time.perf_counter()
        with redirect_stdout(io.StringIO()):
            work()
        yield time.perf_counter() - started


def best(command: str, make_job: Callable[[], Job], new_folder: Callable[[], Path]) -> list[float]:
    """The least of each timing over three rounds, or as many as begin within a minute."""
    rounds, started = [], time.perf_counter()
    while len(rounds) < 3 and time.perf_counter() - started < 60:
        rounds.append(list(timings(command, make_job(), new_folder)))
    return list(map(min, zip(*rounds, strict=True)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commands", nargs="*", metavar="COMMAND", help=f"of: {', '.join(SIZES)}; default: all")
    parser.add_argument("--data", type=Path, help=f"a folder that holds {', '.join(HUB_DATA)}; default: the Hub")
    options = parser.parse_args()
    print("| Command | Rows | As a process | Stock | tuneline is | As a call | Stock | tuneline is |")
    print("| --- " * 8 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        jobs = Jobs(options.data, Path(scratch))
        for command in (name for name in SIZES if name in (options.commands or SIZES)):  # `push` changes the Hub
            warm_up = getattr(jobs, command)(SIZES[command][0])  # imports and downloads
            with redirect_stdout(io.StringIO()):
                warm_up.call()
                getattr(stock, command)(*warm_up.stock)
            for count in SIZES[command]:
                seconds = best(command, partial(getattr(jobs, command), count), jobs.new)
                pairs = [f"{a:.1f} s | {b:.1f} s | {b / a:.2f}x" for a, b in (seconds[:2], seconds[2:])]
                print(f"| `{command}` | {count:,} | {' | '.join(pairs)} |", flush=True)


if __name__ == "__main__":
    main()
