"""Time a `merge` stage and take its peak memory: a rank-16 adapter on random weights of Mistral-7B's shapes.

python benchmarks/merging.py [--model HUB_ID=FOLDER] [--quantization 4bit]
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

from cases import CASES, LORA


def write_adapter(folder, options):
    import peft
    import transformers

    from training import write_random_model
    from tuneline.models.locate import write_metadata

    write_random_model(CASES["sft-mistral-lora"], options.model, folder / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(folder / "base")
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **LORA["lora"])
    peft.get_peft_model(base, config).save_pretrained(folder / "adapter")
    transformers.AutoTokenizer.from_pretrained(folder / "base").save_pretrained(folder / "adapter")
    write_metadata(folder / "adapter", None, head="causal", quantization=options.quantization)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", action="append", default=[], help="a local config and tokenizer for a Hub id")
    parser.add_argument("--quantization", help="that of the base which the adapter was trained on")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        writer = multiprocessing.Process(target=write_adapter, args=(folder, options))  # a child inherits our peak
        writer.start()
        writer.join()
        (folder / "recipe.yaml").write_text(json.dumps({"stages": {"merge": {"kind": "merge", "model": "./adapter"}}}))
        command = [sys.executable, "-m", "tuneline", "run", folder / "recipe.yaml", "--out", folder / "run"]
        started = time.perf_counter()
        _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ), 0)
    print(f"{time.perf_counter() - started:.0f} s, {usage.ru_maxrss / 2**20:.2f} GiB")
    sys.exit(os.waitstatus_to_exitcode(status))


if __name__ == "__main__":
    main()
