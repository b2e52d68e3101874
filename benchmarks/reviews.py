"""DistilGPT-2 learns to continue IMDB reviews kindly, with TRL's GRPO and then with ours.

python benchmarks/reviews.py [--data FOLDER] [--steps OURS] [--trl-steps THEIRS]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tuneline
from cases import HUB_DATA, TUNED
from tuneline import stages
from tuneline.recipe.load import load_recipe
from tuneline.runner.resolve import resolve_stages

JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def recipe(data, steps):
    """The second stage of `rlhf-reviews`, with a public classifier."""
    stage = load_recipe("rlhf-reviews").stages["grpo"].given()
    stage["data"][0] |= data | {"limit": 1000, "eval_limit": 400}
    stage["train"] |= {"max_steps": steps}
    return {"stages": {"grpo": stage | {"rewards": [{"model": JUDGE, "label": "POSITIVE"}]}}}


def train_with_trl(data, steps, folder):
    """Prints the seconds that its steps take, and leaves its model in `folder`."""
    import datasets
    import torch
    import transformers
    import trl

    stage = stages.create(resolve_stages(load_recipe(recipe(data, steps)), folder / "unused")["grpo"].job)
    spec, on_gpu, half = stage.spec, torch.cuda.is_available(), stage.precision == "bf16"
    judge = transformers.pipeline("text-classification", JUDGE, top_k=None, dtype="bfloat16" if half else "float32")

    def positive(prompts, completions, **_):
        verdicts = judge([a + b for a, b in zip(prompts, completions, strict=True)], batch_size=len(prompts))
        return [next(each["score"] for each in labels if each["label"] == "POSITIVE") for labels in verdicts]

    settings = spec.train.given() | {"beta": spec.beta, "max_completion_length": spec.max_completion_length}
    settings |= {"bf16": half, "use_cpu": not on_gpu, "activation_checkpointing": False, "disable_dropout": True}
    prompts = datasets.Dataset.from_list(
        [{"prompt": stage.questions(row)[0]["prompt"]} for row in stage.rows.read("train")]
    )
    trainer = trl.GRPOTrainer(
        spec.model, positive, trl.GRPOConfig(str(folder), save_strategy="no", **settings), prompts
    )
    started = time.perf_counter()
    trainer.train()
    seconds = time.perf_counter() - started
    trainer.save_model(folder)
    print(f"\n{seconds}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help="a folder that holds imdb; default: the Hub")
    parser.add_argument("--steps", type=int, default=80, help="ours")
    parser.add_argument("--trl-steps", type=int, default=60)
    parser.add_argument("--trl-into", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    data = {"source": str(options.data.resolve() / "imdb")} if options.data else HUB_DATA["imdb"]
    if options.trl_into:
        train_with_trl(data, options.trl_steps, options.trl_into)
        return

    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, *sys.argv, "--trl-into", f"{scratch}/trl"]
        seconds = float(subprocess.check_output(command, env=os.environ | TUNED).split()[-1])
        settings = recipe(data, options.steps)["stages"]["grpo"]
        keys = ("rewards", "max_prompt_words", "max_completion_length")
        overrides = [f"{key}={json.dumps(settings[key])}" for key in keys] + [
            "data.columns.prompt=text",
            "data.eval_limit=400",
        ]
        theirs = tuneline.evaluate(f"{scratch}/trl", "grpo", data["source"], overrides)
        print(
            f"TRL: {options.trl_steps} steps in {seconds:.0f} s, reward {theirs['reward']:.3f}",
            flush=True,
        )

        ours = tuneline.run(recipe(data, options.steps), f"{scratch}/ours").metrics["grpo"]
        print(f"tuneline: {options.steps} steps in {ours['speed']['train_seconds']:.0f} s, with validation")
        print(
            f"test reward {ours['before']['reward']:.3f} to {ours['after']['reward']:.3f} {ours['intervals']['reward']}"
        )
        print(f"KL {ours['history'][-1]['kl']:.2f}, entropy {ours['history'][-1]['entropy']:.2f}")
        for reply in ours["details"]["after"]["replies"][:10]:
            print(repr(reply["prompt"]), repr(reply["reply"]))


if __name__ == "__main__":
    main()
