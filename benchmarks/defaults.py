"""Sweep the settings that have defaults of our own, on real weights, and print each trial's validation score.

python benchmarks/defaults.py [CASE]... [--data FOLDER]
"""

import argparse
import json
import tempfile
from pathlib import Path

import tuneline
from cases import HUB_DATA, SMALL_BERT, SMOL
from tuneline.recipe.sweep import in_words

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
FRESH_BERT = {"type": "bert", "tokenizer": "google-bert/bert-base-uncased", "config": SMALL_BERT}
RATE = "train.learning_rate"
SFT = {"kind": "sft", "model": SMOL, "max_length": 256, "data": ("alpaca", 64, 48)}
CLASSIFY = {"kind": "classification", "model": MINILM, "max_length": 128, "data": ("imdb", 400, 500)}
MLM = {"kind": "mlm", "model": FRESH_BERT, "data": ("wikitext-2", 1000, 300)}
# `data` is the set, its training rows and its validation rows.
CASES = {
    "sft": SFT | {"sweep": {RATE: [2e-5, 5e-5, 2e-4]}},
    "sft-lora": SFT | {"lora": {}, "sweep": {RATE: [5e-5, 3e-4, 1e-3]}},
    "classification": CLASSIFY | {"sweep": {RATE: [2e-5, 5e-5, 2e-4]}},
    "classification-lora": CLASSIFY | {"lora": {}, "sweep": {RATE: [5e-5, 3e-4, 1e-3]}},
    "mlm-fresh": MLM | {"sweep": {RATE: [5e-5, 1e-3, 3e-3], "train.warmup_steps": [0, 0.1]}},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", choices=CASES, help=f"of: {', '.join(CASES)}; default: all")
    parser.add_argument("--data", type=Path, help=f"a folder that holds {', '.join(HUB_DATA)}; default: the Hub")
    options = parser.parse_args()
    print("| Case | Settings | Validation | Kept step |\n" + "| --- " * 4 + "|")
    for name in options.cases or CASES:
        source, rows, validation_rows = CASES[name]["data"]
        data = {"source": str(options.data.resolve() / source)} if options.data else HUB_DATA[source]
        data |= {"limit": rows, "validation_limit": validation_rows, "eval_limit": 2}
        stage = CASES[name] | {"data": data, "train": {"eval_steps": 0.33}}
        with tempfile.TemporaryDirectory() as scratch:
            (recipe := Path(scratch) / "recipe.yaml").write_text(json.dumps({"stages": {"swept": stage}}))
            trials = tuneline.run(recipe, Path(scratch) / "run").metrics["swept"]["trials"]
        for trial in trials:
            scores = ", ".join(f"{entry[trial['metric']]:.3f}" for entry in trial.get("validation", ()))
            outcome = trial["stopped_early"] or f"{trial['best_step']} of {trial['steps']}"
            print(
                f"| {name} | {in_words(trial['settings'])} | {trial.get('metric')} {scores} | {outcome} |", flush=True
            )


if __name__ == "__main__":
    main()
