"""All that needs a GPU, in short parts, the most telling first. It needs no weights, and with local files no network.

python benchmarks/gpu.py [PART]... [--data FOLDER] [--model HUB_ID=FOLDER]... [--out FOLDER]

Each part runs in a process of its own and prints as it goes. One that fails does not stop the others.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from cases import CASES, MISTRAL

HERE = Path(__file__).parent
CAPS = {"qlora": 8, "lora": 24}  # GiB
TABLE = ["sft-gpt2", "dpo-gpt2", "sft-mistral-lora", "sft-mistral-qlora", "dpo-mistral-lora"]
TABLE += ["distilbert", "mlm-bert", "sft-gpt2-32"]
PARTS = ["doctor", "tests", *CAPS, *TABLE]
_CONTEXT_GIB = 0.6  # what CUDA itself takes of a card


def run_recipe(name, options):
    """The whole recipe on random weights under its cap: a few steps, but with the graphs of a long run."""
    import torch
    import transformers

    import tuneline
    from training import write_random_model
    from tuneline.engine.training import graphs

    graphs.STEPS_TO_REPAY_GRAPHS = 0
    with tempfile.TemporaryDirectory() as scratch:
        write_random_model(CASES["sft-mistral-lora"], options.model, weights := Path(scratch) / "weights")
        overrides, steps = [f"sft.model={weights}"], options.steps or 12
        for stage, data in (("sft", "alpaca"), ("dpo", "hh-rlhf")):
            settings = {"train.max_steps": steps, "data.limit": 2000, "data.eval_limit": 16}
            settings |= {"data.source": options.data.resolve() / data} if options.data else {}
            overrides += [f"{stage}.{key}={value}" for key, value in settings.items()]
        if torch.cuda.is_available():
            share = (CAPS[name] - _CONTEXT_GIB) * 2**30 / torch.cuda.mem_get_info()[1]
            torch.cuda.set_per_process_memory_fraction(min(1.0, share))
        transformers.logging.disable_progress_bar()
        run = tuneline.run(f"chat-mistral-7b-{name}", Path(scratch) / "run", overrides)
    print(f"| Stage, within {CAPS[name]} GiB | Seconds | Tokens a second | Peak of tensors |\n" + "| --- " * 4 + "|")
    for stage, metrics in run.metrics.items():
        speed = metrics["speed"]
        peak = f"{speed['peak_memory_bytes'] / 2**30:.1f} GiB" if "peak_memory_bytes" in speed else ""
        print(f"| {stage} | {metrics['stage_seconds']:.0f} | {speed['tokens_per_second']:,.0f} | {peak} |")


def command_of(part, options):
    given = [f"--model={pair}" for pair in options.model]
    given += [f"--{name}={value}" for name in ("data", "steps") if (value := getattr(options, name))]
    if part == "doctor":
        return ["-m", "tuneline", "doctor"]
    if part == "tests":
        return ["-m", "pytest", "--quiet", "--tb=short", "--numprocesses=4", "-m", "cuda", str(HERE.parent / "tests")]
    if part in CAPS:
        return [__file__, f"--recipe={part}", *given]
    return [str(HERE / "training.py"), part, *given, *(["--against", *options.against] if options.against else [])]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", choices=PARTS, help=f"of: {', '.join(PARTS)}; default: all")
    parser.add_argument("--data", type=Path, help="as for training.py")
    parser.add_argument("--model", action="append", default=[], help=f"such as {MISTRAL}=FOLDER, with no weights")
    parser.add_argument("--against", nargs="*", help="the stock settings to time; default: all")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--out", type=Path, help="a folder for each part's output")
    parser.add_argument("--recipe", choices=CAPS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.recipe:
        return run_recipe(options.recipe, options)

    failed = []
    for part in options.parts or PARTS:
        print(f"\n## {part}\n", flush=True)
        started, lines = time.perf_counter(), []
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen([sys.executable, "-u", *command_of(part, options)], text=True, **pipes) as process:
            for line in process.stdout:
                print(line, end="", flush=True)
                lines.append(line)
        if options.out:
            options.out.mkdir(parents=True, exist_ok=True)
            (options.out / f"{part}.txt").write_text("".join(lines), encoding="utf-8")
        failed += [part] * bool(process.returncode)
        print(f"{part} {'failed' if process.returncode else 'passed'} in {time.perf_counter() - started:.0f} s")
    return sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
