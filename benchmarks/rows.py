"""Time `tuneline plan`, which prepares a stage's data, on generated files, and print a Markdown table.

python benchmarks/rows.py [ROWS]...
"""

import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WORDS = Path(__file__).parents[1].joinpath("LICENSE").read_text().split()
MODELS = {"classification": "distilbert/distilbert-base-uncased", "sft": "openai-community/gpt2"}


def write_data(kind, rows, folder):
    """Twenty words a row."""
    draw = random.Random(0)
    halves = ((" ".join(draw.choices(WORDS, k=10)), " ".join(draw.choices(WORDS, k=10))) for _ in range(rows))
    path = folder / ("rows.jsonl" if kind == "sft" else "rows.csv")
    with path.open("w", newline="") as file:
        if kind == "sft":
            file.writelines(json.dumps({"instruction": asked, "output": reply}) + "\n" for asked, reply in halves)
        else:
            csv.writer(file).writerow(["text", "label"])
            csv.writer(file).writerows([" ".join(pair), draw.choice("abc")] for pair in halves)
    return path


def plan(recipe):
    """Seconds and peak GiB."""
    started, environment = time.perf_counter(), os.environ | {"TUNELINE_CACHE": str(recipe.parent / "cache")}
    command = [sys.executable, "-m", "tuneline", "plan", recipe]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environment).pid, 0)
    assert status == 0
    return time.perf_counter() - started, usage.ru_maxrss / 2**20


def main(*counts):
    print("| Stage | Rows | First time | Peak memory | From the cache |\n" + "| --- " * 5 + "|")
    for kind, model in MODELS.items():
        for rows in map(int, counts or (100_000, 1_000_000)):
            with tempfile.TemporaryDirectory() as scratch:
                stage = {"kind": kind, "model": model, "data": str(write_data(kind, rows, Path(scratch)))}
                (recipe := Path(scratch) / "recipe.yaml").write_text(json.dumps({"stages": {"timed": stage}}))
                (first, peak), (again, _) = plan(recipe), plan(recipe)
                print(f"| {kind} | {rows:,} | {first:.0f} s | {peak:.2f} GiB | {again:.0f} s |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
