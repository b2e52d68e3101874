"""What a stage saves works in transformers and peft, and what they saved works here."""

import inspect
import json
import re

import peft
import pytest
import torch
import transformers
from transformers.utils.import_utils import is_env_variable_true

import tuneline
from architectures import LORA, chain, save_twin
from support import at_step, both_sides, quick, saved_weights, tokenizer_for, write_recipe
from tuneline import UserError
from tuneline.models import factory, towers
from tuneline.models.load import load_weights
from tuneline.models.locate import ModelRef

IDS = torch.arange(5, 25)[None]
TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def with_turn_tokens(folder):
    """As with Qwen's base models, a turn ends with another token than the model's EOS."""
    tokenizer = tokenizer_for("llama")
    tokenizer.add_tokens(["<|turn|>", "<|end|>"], special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return tokenizer


def chats(tmp_path):
    turns = [{"role": "user", "content": "What makes a good morning?"}, {"role": "assistant", "content": "Tea."}]
    return both_sides(tmp_path, [{"messages": turns}] * 4)


@pytest.mark.parametrize("lora", [None, {"r": 16, "target_modules": "all-linear"}], ids=["full", "lora"])
def test_the_cards_snippet_stops_where_the_stop_rate_says(tmp_path, monkeypatch, lora):
    save_twin("llama", tmp_path / "base")
    tokenizer = with_turn_tokens(tmp_path / "base")
    stage = quick("sft", str(tmp_path / "base"), chats(tmp_path), 40, lora=lora)
    run = tuneline.run(write_recipe(tmp_path, sft=stage), tmp_path / "run")
    assert run.metrics["sft"]["after"]["stop_rate"] == 1
    monkeypatch.chdir(run.model("sft"))
    names = {}
    exec(re.search(r"```python\n(.*?)```", (run.model("sft") / "README.md").read_text(), re.S)[1], names)
    assert tokenizer.decode(names["output"][0, names["inputs"]["input_ids"].shape[1] :]) == "Tea.<|end|>"


def test_special_ids_agree_and_odd_generation_settings_are_kept(tmp_path):
    model = save_twin("llama", tmp_path / "base").from_pretrained(tmp_path / "base")
    model.config.update({"bos_token_id": 7, "eos_token_id": 8, "pad_token_id": 9})
    model.config.save_pretrained(tmp_path / "base")
    (tmp_path / "base" / "generation_config.json").write_text(json.dumps({"temperature": 0.6, "eos_token_id": 8}))
    recipe = write_recipe(tmp_path, sft=chain(tmp_path, tmp_path / "base")["sft"])
    folder = tuneline.run(recipe, tmp_path / "run").model("sft")
    tokenizer, saved = transformers.AutoTokenizer.from_pretrained(folder), type(model).from_pretrained(folder)
    for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
        assert getattr(saved.config, name) == getattr(tokenizer, name)
    assert saved.generation_config.eos_token_id == [2, 8] and saved.generation_config.temperature == 0.6


FOREIGN = {
    "dora": {"use_dora": True},
    "embeddings": {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
    "resized": {},
    "resized, whole": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "resized, rows": {"trainable_token_indices": [728, 729]},
}


def foreign_adapter(tmp_path, name):
    """Made with peft alone."""
    model, tokenizer = save_twin("llama", tmp_path / "base").from_pretrained(tmp_path / "base"), tokenizer_for("llama")
    if "resized" in name:
        tokenizer.add_tokens([f"<new{number}>" for number in range(730 - len(tokenizer))])
        model.resize_token_embeddings(730)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **FOREIGN[name]))
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight) * weight.requires_grad
    model.save_pretrained(tmp_path / "adapter")
    tokenizer.save_pretrained(tmp_path / "adapter")
    return model.eval()


@pytest.mark.parametrize("name", FOREIGN)
def test_an_adapter_from_elsewhere_merges(tmp_path, name):
    model, merge = foreign_adapter(tmp_path, name), {"kind": "merge", "model": str(tmp_path / "adapter")}
    folder = tuneline.run(write_recipe(tmp_path, merge=merge), tmp_path / "run").model("merge")
    merged, ids = transformers.AutoModelForCausalLM.from_pretrained(folder), IDS.clone()
    ids[0, 3] = merged.config.vocab_size - 1
    torch.testing.assert_close(merged(ids).logits, model(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["resized", "resized, whole"])
def test_lora_on_a_resized_adapter_is_refused_by_plan(tmp_path, name):
    foreign_adapter(tmp_path, name)
    stage = chain(tmp_path, tmp_path / "adapter", lora=LORA)["sft"]
    with pytest.raises(UserError, match="put a `merge` stage between"):
        tuneline.plan(write_recipe(tmp_path, sft=stage), tmp_path / "run")


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
@pytest.mark.slow
def test_a_checkpoint_that_held_other_towers_or_only_the_text_model_is_resumed(tmp_path, family):
    """As 0.2.0 wrote them."""
    save_twin(family, tmp_path / "base")
    stage = quick("sft", str(tmp_path / "base"), chain(tmp_path, "")["sft"]["data"], 3, train={"save_steps": 1})
    recipe = write_recipe(tmp_path, sft=stage | {"engine": "trl"})
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(factory, "freeze_towers", lambda model: None)
        patch.setattr(towers, "is_multimodal", lambda config: False)
        at_step(patch, 2, lambda loop: 1 / 0)
        tuneline.run(recipe, tmp_path / "stopped")
    resumed, whole = (tuneline.run(recipe, tmp_path / name) for name in ("stopped", "whole"))
    assert resumed.metrics["sft"]["resumed_from_step"] == 2
    torch.testing.assert_close(saved_weights(resumed.model("sft")), saved_weights(whole.model("sft")))


def test_loading_never_asks_the_hub_to_convert_a_model(tiny, monkeypatch):
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    load_weights(ModelRef(tiny("bert")), "masked", "auto")
    assert is_env_variable_true("DISABLE_SAFETENSORS_CONVERSION")
    assert '"DISABLE_SAFETENSORS_CONVERSION"' in inspect.getsource(transformers.modeling_utils)
