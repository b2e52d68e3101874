"""The Mistral-7B recipes under their memory caps, on simulated cards. Only memory is checked at this size."""

import os
from pathlib import Path

import pytest
import torch
import transformers

import tuneline
from simulated.hollow import Hollow, save_sparse
from simulated.profiles import GIB, PROFILES, simulating
from support import real_tokenizer_folder, tokenizer_for, write_rows
from tuneline import storage
from tuneline.engine.generation import sampling
from tuneline.engine.training import graphs


def mistral(folder, tokenizer):
    config = transformers.MistralConfig(vocab_size=32768, sliding_window=None, dtype=torch.bfloat16)
    config.architectures = ["MistralForCausalLM"]
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    for part in (config, tokenizer):
        part.save_pretrained(folder)
    save_sparse(model.state_dict(), folder / "model.safetensors")
    return folder


def sources(tmp_path):
    """Alpaca and hh-rlhf from the folder that TUNELINE_TEST_DATA names, or else rows of which a few are the longest."""
    if data := os.environ.get("TUNELINE_TEST_DATA"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(real_tokenizer_folder("mistral-7b-v0.3"))
        return tokenizer, Path(data) / "alpaca", Path(data) / "hh-rlhf", 2000
    lengths = [600 if number % 10 == 0 else 20 for number in range(100)]
    pairs = [{"prompt": f"Count {at}:", "chosen": " a" * n, "rejected": " the" * n} for at, n in enumerate(lengths)]
    replies = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in pairs]
    files = write_rows(tmp_path / "replies.jsonl", replies), write_rows(tmp_path / "pairs.jsonl", pairs)
    return tokenizer_for("mistral"), *files, 100


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "profile", "gibibytes"),
    [("qlora", "ampere-8", 8), ("lora", "ampere-24", 24), ("qlora", "t4", 15)],
)
def test_the_recipe_runs_from_the_first_score_to_the_merged_model(
    tmp_path, monkeypatch, capsys, recipe, profile, gibibytes
):
    if not os.environ.get("TUNELINE_TEST_DATA") and gibibytes not in (8, 24):
        pytest.skip("TUNELINE_TEST_DATA does not name a folder that holds alpaca and hh-rlhf")
    tokenizer, alpaca, pairs, limit = sources(tmp_path)
    overrides = [f"sft.model={mistral(tmp_path / 'mistral', tokenizer)}"]
    for stage, source in (("sft", alpaca), ("dpo", pairs)):
        settings = {"data.source": source, "data.limit": limit, "data.eval_limit": limit // 50, "train.max_steps": 2}
        overrides += [f"{stage}.{key}={value}" for key, value in settings.items()]

    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # other threads' tensors would not be counted
    monkeypatch.setattr(graphs, "STEPS_TO_REPAY_GRAPHS", 0)
    monkeypatch.setattr(transformers.modeling_utils, "safe_save_file", save_sparse)
    monkeypatch.setattr(storage, "digest_files", lambda files, _: str(sorted(files)))
    # The cache is allocated whole, so two tokens take as much memory as all of them.
    monkeypatch.setattr(sampling._Sequence, "finished", property(lambda self: len(self.completion.token_ids) == 2))
    with simulating(Hollow.of(PROFILES[profile], int(gibibytes * GIB))) as device, device.counter:
        run = tuneline.run(f"chat-mistral-7b-{recipe}", tmp_path / "run", overrides)

    said = capsys.readouterr().err
    peaks = [run.metrics[stage]["speed"]["peak_memory_bytes"] / GIB for stage in ("sft", "dpo")]
    print(said, f"peaks in GiB: {peaks}, merging {device.peak_memory() / GIB}; {len(device.tapes)} graphs")
    assert "out of memory" not in said and "could not be used" not in said
    assert [run.metrics[stage]["engine"] for stage in ("sft", "dpo")] == ["packed"] * 2
    assert min(peaks) > {"qlora": 4.4, "lora": 14}[recipe]  # the weights and Adam's moments alone
    assert device.peak_memory() < 3 * GIB and (device.tapes or gibibytes <= 8)
