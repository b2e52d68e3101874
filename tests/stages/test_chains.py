"""Chains of full and LoRA stages, merged or quantized: what is saved is what was trained, in stock libraries."""

import json
import shutil

import peft
import pytest
import torch
import transformers

import tuneline
from support import at_step, make_stage, quick, saved_weights, write_recipe, write_rows
from tuneline import UserError
from tuneline.engine.training.train import Training
from tuneline.models import factory
from tuneline.models.load import load_for_inference
from tuneline.models.locate import locate_model

IDS = torch.arange(5, 25)[None]
CHATS, PAIRS = ({"source": f"sample:{name}", "eval_limit": 4} for name in ("instructions", "preferences"))
FIRST, SECOND = {"r": 4, "lora_alpha": 16, "target_modules": "all-linear"}, {"r": 2, "use_rslora": True}


def stock_logits(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)(IDS).logits


@pytest.fixture
def in_memory(monkeypatch):
    """Each stage's logits at the end of its training."""
    logits, run = [], Training.run

    def recording(self):
        result = run(self)
        logits.append(result.model.eval()(IDS.to(result.model.device)).logits.cpu())
        return result

    monkeypatch.setattr(Training, "run", recording)
    return logits


@pytest.mark.parametrize(
    ("family", "first", "second", "engine"),
    [
        ("llama", None, None, "packed"),
        ("llama", None, SECOND, "packed"),
        ("gpt2", FIRST, None, "packed"),
        ("gpt2", FIRST, SECOND, "packed"),
        ("llama", SECOND, FIRST, "trl"),
    ],
)
def test_any_chain_loads_in_stock_transformers_with_the_trained_logits(
    tmp_path, tiny, in_memory, monkeypatch, family, first, second, engine
):
    stages = {
        "sft": quick("sft", tiny(family), CHATS, lora=first, engine=engine),
        "dpo": quick("dpo", "stage:sft", PAIRS, lora=second, engine=engine),
    }
    run = tuneline.run(
        write_recipe(tmp_path, **stages, **({"merge": {"kind": "merge", "model": "stage:dpo"}} if second else {})),
        tmp_path / "run",
    )
    monkeypatch.chdir("/")
    assert (in_memory[0] - stock_logits(tiny(family))).abs().max() > 0.01 < (in_memory[1] - in_memory[0]).abs().max()
    for name, expected in zip(run.metrics, [*in_memory, in_memory[1]], strict=False):
        torch.testing.assert_close(stock_logits(run.model(name)), expected, atol=1e-4, rtol=0)
    dpo = run.metrics["dpo"]
    assert dpo["history"][0]["rewards/margins"] == pytest.approx(0, abs=1e-5)
    assert (dpo["before"]["preference_accuracy"], dpo["engine"]) == (
        0.5,
        engine,
    )
    if second:
        base = json.loads((run.model("dpo") / "adapter_config.json").read_text())["base_model_name_or_path"]
        assert base == (tiny(family) if first else str(run.model("sft")))
        torch.testing.assert_close(
            peft.AutoPeftModelForCausalLM.from_pretrained(run.model("dpo"))(IDS).logits, in_memory[1], atol=1e-4, rtol=0
        )
    else:
        config = transformers.AutoConfig.from_pretrained(run.model("dpo"))
        assert config.use_cache and config.pad_token_id is None


def save_with_zeros(patch, part):
    save = factory.ModelFactory.save

    def faulty(self, model, weights, folder):
        return save(self, model, {name: weight * (part not in name) for name, weight in weights.items()}, folder)

    patch.setattr(factory.ModelFactory, "save", faulty)


@pytest.mark.parametrize(("lora", "part"), [(FIRST, "h.1.mlp.c_fc.lora_B"), (None, "h.1.mlp.c_fc.bias")])
def test_a_model_that_would_be_saved_wrong_is_not_trained(tmp_path, tiny, monkeypatch, lora, part):
    save_with_zeros(monkeypatch, part)
    at_step(monkeypatch, 0, lambda _: pytest.fail("it was trained"))
    with pytest.raises(UserError, match=r"h\.1\.mlp\.c_fc.* would not come back as it was trained"):
        tuneline.run(write_recipe(tmp_path, sft=quick("sft", tiny("gpt2"), CHATS, lora=lora)), tmp_path / "run")


def test_a_model_that_is_saved_wrong_does_not_count_as_finished(tmp_path, tiny, monkeypatch):
    at_step(monkeypatch, 0, lambda _: save_with_zeros(monkeypatch, "lora_B"))
    with pytest.raises(UserError, match="does not give the logits that it gave before saving"):
        tuneline.run(write_recipe(tmp_path, sft=quick("sft", tiny("gpt2"), CHATS, lora=FIRST)), tmp_path / "run")
    assert not (tmp_path / "run" / "sft" / "model").exists()


def test_a_moved_run_still_works_and_an_old_adapter_keeps_its_own_base(tmp_path, tiny):
    recipe = write_recipe(
        tmp_path, sft=quick("sft", tiny("gpt2"), CHATS), dpo=quick("dpo", "stage:sft", PAIRS, lora=SECOND)
    )
    expected = stock_logits(tuneline.run(recipe, tmp_path / "run").model("dpo"))
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    torch.testing.assert_close(
        load_for_inference(locate_model(moved / "dpo"), "causal", "fp32").cpu()(IDS).logits, expected
    )
    tuneline.run(recipe, moved)
    assert sorted(path.name for path in moved.iterdir() if path.is_dir()) == ["dpo", "sft"]
    torch.testing.assert_close(stock_logits(moved / "dpo" / "model"), expected)

    tuneline.run(recipe, moved, ["sft.train.learning_rate=0.1"])
    torch.testing.assert_close(stock_logits(moved / "dpo.1" / "model"), expected)
    shutil.rmtree(moved / "sft.1")
    with pytest.raises(UserError, match="gone or has been replaced"):
        tuneline.generate(moved / "dpo.1", "Hi")


@pytest.mark.parametrize(("precision", "dtype"), [("auto", torch.bfloat16), ("fp32", torch.float32)])
def test_merging_adds_in_fp32_and_rounds_once(tmp_path, tiny, precision, dtype):
    base = tiny("llama", dtype=torch.bfloat16)
    stages = {
        "sft": quick("sft", base, CHATS, lora=FIRST, precision="bf16"),
        "merge": {"kind": "merge", "model": "stage:sft", "precision": precision},
    }
    run = tuneline.run(write_recipe(tmp_path, **stages), tmp_path / "run")
    layer = "model.layers.1.mlp.up_proj"
    a, b = (saved_weights(run.model("sft"))[f"base_model.model.{layer}.lora_{side}.weight"] for side in "AB")
    expected = saved_weights(base)[f"{layer}.weight"].float() + 16 / 4 * (b @ a)
    assert a.dtype == torch.float32
    torch.testing.assert_close(
        saved_weights(run.model("merge"))[f"{layer}.weight"], expected.to(dtype), atol=1e-7, rtol=0
    )


@pytest.mark.parametrize(
    ("family", "quantization", "engine"),
    [("llama", "4bit", "packed"), ("gpt2", "4bit", "trl"), ("llama", "8bit", "packed")],
)
@pytest.mark.slow
def test_a_quantized_adapter_keeps_its_loss_when_reloaded_and_merged(tmp_path, tiny, family, quantization, engine):
    wide = {"n_embd": 64} if family == "gpt2" else {"hidden_size": 64, "intermediate_size": 128}
    sft = quick("sft", tiny(family, **wide), CHATS, 12, lora=FIRST, quantization=quantization, engine=engine)
    dpo = quick("dpo", "stage:sft", PAIRS, lora=SECOND, engine=engine)
    run = tuneline.run(
        write_recipe(tmp_path, sft=sft, merge={"kind": "merge", "model": "stage:sft"}, dpo=dpo), tmp_path / "run"
    )
    before, after = (run.metrics["sft"][moment]["loss"] for moment in ("before", "after"))
    assert after < before - 0.2
    for stage, tolerance in (("sft", 1e-5), ("merge", 1e-3 if quantization == "4bit" else 1e-2)):
        scores = tuneline.evaluate(run.model(stage), "sft", _held_out(tmp_path, sft))
        assert scores["loss"] == pytest.approx(after, abs=tolerance)
    assert locate_model(run.model("dpo")).metadata["quantization"] == quantization
    assert run.metrics["dpo"]["history"][0]["rewards/margins"] == pytest.approx(0, abs=1e-4)


def _held_out(tmp_path, stage):
    return write_rows(tmp_path / "held-out.jsonl", make_stage(tmp_path, stage).rows.read("eval"))


def test_scoring_leaves_4_bit_weights_and_their_gradients_alone(tmp_path, tiny):
    stage = make_stage(
        tmp_path,
        quick("sft", tiny("llama", hidden_size=64, intermediate_size=128), CHATS, lora=FIRST, quantization="4bit"),
    )
    model = stage.factory.build()

    def gradients():
        return torch.autograd.grad(
            model.train()(IDS.to(model.device), labels=IDS).loss, [w for w in model.parameters() if w.requires_grad]
        )

    expected = gradients()
    stage.scorer(model).log_probs(stage.test_examples)
    torch.testing.assert_close(gradients(), expected)


def test_a_folder_without_tokenizer_files_is_refused(tmp_path, tiny):
    shutil.copytree(tiny("gpt2"), tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(UserError, match="no tokenizer"):
        tuneline.plan(write_recipe(tmp_path, sft=quick("sft", str(tmp_path / "bare"), CHATS)))


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ({"a": {"lora": FIRST}, "b": {"model": "stage:a", "lora": {"use_dora": True}}}, "b: LoRA after LoRA.*use_dora"),
        ({"a": {"lora": {"target_modules": ["nowhere"]}}}, "a: lora: .*nowhere"),
        ({"a": {"train": {"optim": "adamw_fancy"}}}, "a: train: .*adamw_fancy"),
        ({"a": {"train": {"lr_scheduler_kwargs": {"cycles": 2}, "lr_scheduler_type": "cosine"}}}, "a: train: .*cycles"),
        ({"a": {"max_length": 500}}, "takes at most 96 tokens"),
        ({"a": {}, "b": {"data": "nowhere.csv"}}, "b: .*nowhere.csv does not exist.*recipe.yaml"),
        ({"a": {}, "b": {"kind": "dpo", "model": "stage:a"}}, "b: .*found the columns instruction, input, output"),
        ({"a": {}, "b": {"kind": "mlm", "model": "stage:a"}}, "b: the tokenizer has no mask token"),
    ],
)
def test_a_mistake_in_any_stage_stops_the_run_before_the_first(tmp_path, tiny, stages, message):
    recipe = write_recipe(
        tmp_path, **{name: quick("sft", tiny("gpt2"), CHATS) | changes for name, changes in stages.items()}
    )
    with pytest.raises(UserError, match=message):
        tuneline.run(recipe, tmp_path / "run")
    assert not (tmp_path / "run" / "a").exists()
