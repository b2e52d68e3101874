"""Time training beside the stock trainers, on random weights of the real shapes, and print a Markdown table.

python benchmarks/training.py [CASE]... [--data FOLDER] [--model HUB_ID=FOLDER]...
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import batched, zip_longest
from pathlib import Path

import torch
import transformers

import tuneline
from cases import CASES, HUB_DATA, TUNED, TURN_ENDS, settings_for
from tuneline.data.formats.rows import CONVERSATIONS, RowFormat
from tuneline.data.sources.refs import DataRefs
from tuneline.data.sources.splits import load_rows
from tuneline.models.describe import AUTO_CLASSES
from tuneline.recipe.sections import Data

_HEADS = {"sft": "causal", "dpo": "causal", "grpo": "causal", "classification": "sequence", "mlm": "masked"}


def write_reasoning(alpaca, count, folder):
    """Conversations of ten Alpaca rows. A reply's thought is its own words backwards, and so about as long."""
    sources = [DataRefs.of(Data(**alpaca, limit=10 * count))]
    turns = [
        turn
        for row in load_rows("sft", CONVERSATIONS, sources, 0, ("train",)).read("train")
        for turn in row["messages"]
    ]
    for reply in turns[1::2]:
        reply["reasoning_content"] = " ".join(reversed(reply["content"].split()))
    rows = ({"messages": turns[first : first + 20]} for first in range(0, len(turns) - 19, 20))
    (folder / "reasoning.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(folder / "reasoning.jsonl")


def write_questions(gsm8k, count, examples, folder):
    """GSM8K's questions as conversations, each after so many worked `examples` of its own."""
    sources = [DataRefs.of(Data(**gsm8k, limit=count * (examples + 1)))]
    rows = load_rows("gsm8k", [RowFormat.of_texts("question", "answer")], sources, 0, ("train",)).read("train")
    with (folder / "questions.jsonl").open("w") as file:
        for *worked, asked in batched(rows, examples + 1, strict=True):
            text = "".join(f"{row['question']}\n{row['answer']}\n\n" for row in worked) + asked["question"]
            print(json.dumps({"prompt": [{"role": "user", "content": text}]}), file=file)
    return str(folder / "questions.jsonl")


def write_random_model(case, local_models, folder):
    origin = dict(pair.split("=") for pair in local_models).get(case.model, case.model)
    if not case.config and any(Path(origin).glob("*.safetensors")):
        return folder.symlink_to(Path(origin).resolve())
    if "model_type" in case.config:
        config = transformers.AutoConfig.for_model(**case.config)
    else:
        config = transformers.AutoConfig.from_pretrained(origin, **case.config)
    transformers.set_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        AUTO_CLASSES[_HEADS[case.kind]].from_config(config).save_pretrained(folder)
    torch.cuda.empty_cache()
    return transformers.AutoTokenizer.from_pretrained(origin).save_pretrained(folder)


def write_recipe(case, options, folder):
    write_random_model(case, options.model, folder / "weights")
    steps = options.steps or (case.gpu_steps if torch.cuda.is_available() else case.cpu_steps)
    name = {"reasoning": "alpaca", "worked-examples": "gsm8k"}.get(case.data, case.data)
    data = {"source": str(options.data.resolve() / name)} if options.data else HUB_DATA[name]
    if case.data == "reasoning":
        data = {"source": write_reasoning(data, (steps + 10) * case.batch, folder)}
    if case.kind == "grpo":
        data = {"source": write_questions(data, steps * case.batch, 3 * (case.data == "worked-examples"), folder)}
    # One epoch at most, so that length grouping meets its long batches as well as its short ones.
    data = data | {"limit": steps * case.batch, "eval_limit": 8, "validation_limit": 0}
    train = {
        "per_device_train_batch_size": case.batch,
        "max_steps": steps,
        "learning_rate": 2e-5,
        "logging_steps": steps // 2,
    }
    stage = {"kind": case.kind, "model": str(folder / "weights"), "data": data, "max_length": case.max_length}
    stage |= {"loss_type": "sigmoid"} if case.kind == "dpo" else {}  # TRL's default
    stage |= {"train": train, "engine": "packed", "precision": options.precision} | case.stage
    (folder / "recipe.yaml").write_text(json.dumps({"stages": {"timed": stage}}))
    tuneline.plan(folder / "recipe.yaml")  # tokenizes, so that no contender pays for it
    return folder / "recipe.yaml"


def turns(recipe, setting, figures, together):
    """Run a contender, and yield whenever it ends a turn. `figures` gets its results."""
    command = [sys.executable, Path(__file__).with_name("contender.py"), recipe, setting]
    environment = os.environ | ({} if setting.startswith("ours") else TUNED)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    started, last = time.perf_counter(), "killed"
    with subprocess.Popen(command, text=True, env=environment, **pipes) as process:
        if together:
            yield
        for line in map(str.strip, process.stdout):
            if line.endswith(TURN_ENDS):
                paused = time.perf_counter()
                yield
                started += time.perf_counter() - paused
                print(file=process.stdin, flush=True)
            elif line.startswith('{"step_ms"'):
                figures |= json.loads(line)
            else:
                last = line or last
    if process.returncode:
        figures["error"] = last[:200]
    elif not together:
        figures["seconds"] = time.perf_counter() - started


def race(recipe, *settings, together=False):
    """Taking turns, the contenders meet the same changes in a shared machine's speed.

    `together` they start up and warm up side by side, and are timed one by one once the last is ready.
    """
    results = [{} for _ in settings]
    list(zip_longest(*(turns(recipe, *pair, together) for pair in zip(settings, results, strict=True))))
    return results


def compared(recipe, rivals, together):
    """For each rival, our figures and its own. On a GPU ours have compiled blocks, and the first rival is without."""
    if not torch.cuda.is_available():
        yield from ((rival, *race(recipe, "ours", rival)) for rival in rivals)
        return
    settings = ["ours-compiled", "ours", *rivals]
    results = iter(race(recipe, *settings, together=True)) if together else (race(recipe, each)[0] for each in settings)
    ours = next(results)
    yield from ((setting, ours, figures) for setting, figures in zip(settings[1:], results, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "cases", nargs="*", metavar="CASE", help=f"of: {', '.join(CASES)}; default: all that suit the device"
    )
    parser.add_argument("--data", type=Path, help=f"a folder that holds {', '.join(HUB_DATA)}; default: the Hub")
    parser.add_argument("--model", action="append", default=[], help="a local config and tokenizer, or a whole model")
    parser.add_argument("--against", nargs="*", help="the stock settings to time; default: all")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--together", action="store_true", help="on a GPU with room, start a case's contenders at once")
    options = parser.parse_args()
    on_gpu = torch.cuda.is_available()

    print("| Case | Rival | ms a step | tuneline is | Whole command | Peak memory | Loss gap |\n" + "| --- " * 7 + "|")
    for name in options.cases or [name for name, case in CASES.items() if on_gpu or case.cpu_steps]:
        with tempfile.TemporaryDirectory() as scratch:
            recipe = write_recipe(CASES[name], options, Path(scratch))
            rivals = options.against or settings_for(CASES[name], on_gpu)
            for setting, ours, rival in compared(recipe, rivals, options.together):
                cells = row(ours, rival)
                print(f"| {name}, {ours['precision']} | `{setting}` | {cells} |", flush=True)


def row(ours, rival):
    if "error" in ours:
        sys.exit(ours["error"])
    if "error" in rival:
        return f"did not run: {rival['error']} | | | |"

    def both(name, style, unit=""):
        return f"{ours[name]:{style}} / {rival[name]:{style}}{unit}"

    whole = both("seconds", ".0f", " s") if "seconds" in ours else ""
    cells = [both("step_ms", ",.1f"), f"{rival['step_ms'] / ours['step_ms']:.2f}x", whole]
    return " | ".join([*cells, both("peak_gib", ".1f", " GiB"), f"{rival['loss'] - ours['loss']:+.3f}"])


if __name__ == "__main__":
    main()
