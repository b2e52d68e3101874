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
from pathlib import Path

import torch
import transformers

import tuneline
from cases import CASES, HUB_DATA, settings_for
from tuneline.allocator import HUGE_PAGES, KERNEL_CACHES
from tuneline.models.describe import AUTO_CLASSES

_HEADS = {"sft": "causal", "dpo": "causal", "classification": "sequence", "mlm": "masked"}


def write_recipe(case, options, folder):
    origin = dict(pair.split("=") for pair in options.model).get(case.model, case.model)
    config = transformers.AutoConfig.from_pretrained(origin, **case.config)
    transformers.set_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        AUTO_CLASSES[_HEADS[case.kind]].from_config(config).save_pretrained(folder / "weights")
    torch.cuda.empty_cache()
    transformers.AutoTokenizer.from_pretrained(origin).save_pretrained(folder / "weights")

    steps = options.steps or (400 if torch.cuda.is_available() else case.cpu_steps)
    data = {"source": str(options.data.resolve() / case.data)} if options.data else HUB_DATA[case.data]
    # One epoch at most, so that length grouping meets its long batches as well as its short ones.
    data = data | {"limit": steps * case.batch, "eval_limit": 8}
    train = {
        "per_device_train_batch_size": case.batch,
        "max_steps": steps,
        "learning_rate": 2e-5,
        "logging_steps": steps // 2,
    }
    stage = {"kind": case.kind, "model": str(folder / "weights"), "data": data, "max_length": case.max_length}
    stage |= {"train": train, "engine": "packed", "precision": options.precision} | case.stage
    (folder / "recipe.yaml").write_text(json.dumps({"stages": {"timed": stage}}))
    tuneline.plan(folder / "recipe.yaml")  # tokenizes, so that no contender pays for it
    return folder / "recipe.yaml"


def measure(recipe, setting):
    started = time.perf_counter()
    command = [sys.executable, Path(__file__).with_name("contender.py"), recipe, setting]
    torch_defaults = {HUGE_PAGES: "0"} | dict.fromkeys(KERNEL_CACHES, "1024")  # importing tuneline changes them
    environment = os.environ | ({} if setting == "ours" else torch_defaults)
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode:
        return {"error": (done.stderr.strip().splitlines() or ["killed"])[-1][:200]}
    return json.loads(done.stdout.splitlines()[-1]) | {"seconds": time.perf_counter() - started}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "cases", nargs="*", metavar="CASE", help=f"of: {', '.join(CASES)}; default: all that suit the device"
    )
    parser.add_argument("--data", type=Path, help=f"a folder that holds {', '.join(HUB_DATA)}; default: the Hub")
    parser.add_argument("--model", action="append", default=[], help="a local config and tokenizer for a Hub id")
    parser.add_argument("--against", nargs="*", help="the stock settings to time; default: all")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--steps", type=int)
    options = parser.parse_args()
    on_gpu = torch.cuda.is_available()

    print(
        "| Case | Trainer | ms a step | tuneline is | Whole command | Peak memory | Loss gap |\n" + "| --- " * 7 + "|"
    )
    for name in options.cases or [name for name, case in CASES.items() if on_gpu or case.cpu_steps]:
        with tempfile.TemporaryDirectory() as scratch:
            recipe = write_recipe(CASES[name], options, Path(scratch))
            ours = measure(recipe, "ours")
            if "error" in ours:
                sys.exit(f"{name}: {ours['error']}")
            rivals = settings_for(CASES[name], on_gpu) if options.against is None else options.against
            for setting in ["ours", *rivals]:
                found = ours if setting == "ours" else measure(recipe, setting)
                print(f"| {name}, {ours['precision']} | {row(setting, found, ours)} |", flush=True)


def row(setting, found, ours):
    if "error" in found:
        return f"{setting} | did not run: {found['error']} | | | |"
    ratio, gap = f"{found['step_ms'] / ours['step_ms']:.2f}x", f"{found['loss'] - ours['loss']:+.3f}"
    name, ratio, gap = ("tuneline", "", "") if found is ours else (setting, ratio, gap)
    return (
        f"{name} | {found['step_ms']:,.1f} | {ratio} | {found['seconds']:.0f} s | {found['peak_gib']:.2f} GiB | {gap}"
    )


if __name__ == "__main__":
    main()
