"""Every causal architecture of the installed transformers is packed, falls back or is refused, as the manual says.

`make models` runs this file, to write the manual's table.
"""

import gc
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import tuneline
from architectures import CAUSAL_TYPES, LORA, chain, save_twin
from plain import assert_decodes_as_alone, check_each_training, completion_log_probs, eager_copy
from support import ROOT, write_recipe
from tuneline.data.example import Example
from tuneline.stages import chatting

PAGE = ROOT / "docs" / "models.md"
PACKED, PADDED, REFUSED, UNTESTED = "Packed", "Padded", "Refused by `plan`", "Not tested: no tiny twin"
ROW = re.compile(rf"^\| ({PACKED}|{PADDED}|{REFUSED}|{UNTESTED}) \| \d+ \| (.*) \|\n", re.M)


def has_twin(model_type, folder):
    """Whether one can be built, and trained by transformers itself."""
    try:
        ids = torch.arange(5, 45).view(2, -1)
        model = save_twin(model_type, folder).from_pretrained(folder)
        model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits.sum().backward()
    except Exception:
        return False
    return True


def assert_no_leak(scorer):
    """From a neighbour, from padding or from a later token."""
    ids = np.arange(10, 40)
    examples = [Example.path(part, np.arange(len(part)) > 0) for part in (ids[::-1], ids[:12], ids[:9], ids[20:])]
    scores = scorer.log_probs(examples)
    np.testing.assert_allclose(scores[1][:8], scores[2], atol=1e-4)
    with torch.no_grad():
        for example, actual in zip(examples, scores, strict=True):
            np.testing.assert_allclose(actual, completion_log_probs(eager_copy(scorer.model), example)[0], atol=1e-4)


def verdict(model_type, folder, thorough=False):
    """Unless `thorough`, only a model that is packed goes through LoRA in bf16 too."""
    if not has_twin(model_type, folder / "fp32"):
        return UNTESTED
    recipe = write_recipe(folder, **chain(folder, folder / "fp32"))
    try:
        tuneline.plan(recipe, folder / "full")
    except tuneline.UserError:
        return REFUSED
    with pytest.MonkeyPatch.context() as shorter:
        shorter.setattr(chatting, "_REPLY_TOKENS", 2)
        with pytest.MonkeyPatch.context() as patch:
            scorers = check_each_training(patch)
            engine = tuneline.run(recipe, folder / "full").metrics["dpo"]["engine"]
        assert_no_leak(scorers[1])
        assert_decodes_as_alone(scorers[1])
        if engine != "packed" and not thorough:
            return PADDED

        save_twin(model_type, folder / "bf16", torch.bfloat16)
        stages = chain(folder, folder / "bf16", lora=LORA, precision="bf16")
        in_bf16 = tuneline.run(write_recipe(folder, **stages), folder / "lora").metrics["dpo"]["engine"]
    assert (in_bf16 == "packed") == (engine == "packed")
    return PACKED if engine == "packed" else PADDED


def documented():
    return {name: kind for kind, names in ROW.findall(PAGE.read_text()) for name in names.split(", ")}


@pytest.mark.slow
@pytest.mark.parametrize("model_type", [name for name in CAUSAL_TYPES if name != "tuneline"])
def test_it_is_exact_or_falls_back_or_is_refused(tmp_path, model_type):
    found = verdict(model_type, tmp_path)
    assert found == documented().get(model_type, found)


def test_the_table_is_of_the_installed_transformers():
    if f"transformers {transformers.__version__}" not in PAGE.read_text():
        pytest.skip("the table is of another version")
    assert documented().keys() == set(CAUSAL_TYPES) - {"tuneline"}


def write_table():
    gc.freeze()  # as for the tests
    names = {kind: [] for kind in (PACKED, PADDED, REFUSED, UNTESTED)}
    for model_type in sorted(set(CAUSAL_TYPES) - {"tuneline"}):
        with tempfile.TemporaryDirectory() as folder:
            names[verdict(model_type, Path(folder), thorough=True)].append(model_type)
    page = ROW.sub(lambda row: f"| {row[1]} | {len(names[row[1]])} | {', '.join(names[row[1]])} |\n", PAGE.read_text())
    PAGE.write_text(re.sub(r"transformers \d[\d.]*\d", f"transformers {transformers.__version__}", page))


if __name__ == "__main__":
    write_table()
