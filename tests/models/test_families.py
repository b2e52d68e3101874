"""A tiny twin of each of today's families goes through SFT, DPO and merge, packed, and equals the plain model."""

import peft
import pytest
import torch

import tuneline
from architectures import LORA, chain, save_twin
from plain import assert_decodes_as_alone, check_each_training, eager_copy
from support import saved_weights, write_recipe
from tuneline.stages import chatting

FAMILIES = """
    llama mistral qwen2 qwen3 qwen3_moe qwen3_5_text qwen3_5 qwen3_next gemma2 gemma3_text gemma3 gemma4_text gemma4
    gpt_oss mixtral lfm2 falcon_h1 granitemoehybrid phi3 olmo olmo3 smollm3
""".split()  # noqa: SIM905
QUICK, SLOW = ("llama", "qwen3_5"), pytest.mark.slow
IDS = torch.arange(5, 25)[None]


@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "lora"])
@pytest.mark.parametrize("family", [name if name in QUICK else pytest.param(name, marks=SLOW) for name in FAMILIES])
def test_the_chain_is_packed_and_exact(tmp_path, monkeypatch, family, lora):
    auto, scorers = save_twin(family, tmp_path / "base"), check_each_training(monkeypatch)
    monkeypatch.setattr(chatting, "_REPLY_TOKENS", 2)
    stages = chain(tmp_path, tmp_path / "base", lora=lora)
    run = tuneline.run(write_recipe(tmp_path, **stages), tmp_path / "run")
    assert [run.metrics[name]["engine"] for name in ("sft", "dpo")] == ["packed"] * 2

    trained = eager_copy(scorers[1].model).cpu()
    whole = auto.from_pretrained(run.model("merge" if lora else "dpo"), attn_implementation="eager")
    base = auto.from_pretrained(tmp_path / "base", attn_implementation="eager")
    assert whole.config.architectures == base.config.architectures
    for saved in (whole, *([peft.PeftModel.from_pretrained(base, run.model("dpo"))] if lora else [])):
        torch.testing.assert_close(saved(IDS).logits, trained(IDS).logits, atol=1e-4, rtol=0)

    before, after = saved_weights(tmp_path / "base"), saved_weights(run.model("merge" if lora else "dpo"))
    towers = [name for name in before if "vis" in name or "projector" in name]
    assert before.keys() == after.keys() and bool(towers) == (family in ("qwen3_5", "gemma3", "gemma4"))
    assert all(torch.equal(before[name], after[name]) for name in towers)

    for prompt, tokens in zip(*assert_decodes_as_alone(scorers[1]), strict=True):
        logits = trained(torch.tensor([prompt + tokens[:-1]])).logits
        assert logits[0, len(prompt) - 1 :].argmax(-1).tolist() == tokens
