"""New tokens, and a template's untrained ones, are learned and saved, with LoRA too."""

import re

import pytest
import torch
import transformers

import tuneline
from support import both_sides, make_stage, quick, sample, tokenizer_for, write_recipe
from templates import assistant, user

LORA = {"r": 8, "target_modules": "all-linear"}
STAMPED = [{"messages": [user("What makes a good morning?"), assistant("<stamp> Tea.")]}]
PAIRS = [{"prompt": "What makes a good morning?", "chosen": "<stamp> Tea.", "rejected": "<seal> Rain."}]


def cards_reply(folder, monkeypatch):
    monkeypatch.chdir(folder)
    names = {}
    exec(re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.S)[1], names)
    return names["tokenizer"].decode(names["output"][0, names["inputs"]["input_ids"].shape[1] :])


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(("lora", "precision"), [(None, "fp32"), (LORA, "fp32"), (LORA, "bf16")])
@pytest.mark.slow
def test_new_tokens_go_through_the_whole_chain(tmp_path, tiny, monkeypatch, tied, lora, precision):
    base = tiny("llama", dtype=torch.float32 if precision == "fp32" else torch.bfloat16, tie_word_embeddings=tied)
    shared = {"lora": lora, "precision": precision}
    sft = quick("sft", base, both_sides(tmp_path / "a", STAMPED), 40, chat_template="chatml", added_tokens=["<stamp>"])
    dpo = quick("dpo", "stage:sft", both_sides(tmp_path / "b", PAIRS), 1, train={"learning_rate": 1e-4})
    stages = {"sft": sft | shared, "dpo": dpo | shared | {"added_tokens": ["<seal>"] * tied}}
    stages |= {"merge": {"kind": "merge", "model": "stage:dpo"}} if lora else {}
    run = tuneline.run(write_recipe(tmp_path, **stages), tmp_path / "run")
    assert [run.metrics[name]["engine"] for name in ("sft", "dpo")] == ["packed"] * 2
    assert run.metrics["dpo"]["history"][0]["rewards/margins"] == pytest.approx(0, abs=1e-3)
    for name in stages:
        assert len(transformers.AutoTokenizer.from_pretrained(run.model(name))) == 703 + (tied and name != "sft")
        assert cards_reply(run.model(name), monkeypatch) == "<stamp> Tea.<|im_end|>"
        assert tuneline.chat(run.model(name)).say("What makes a good morning?") == "<stamp> Tea."


def test_a_quantized_base_learns_new_tokens(tmp_path, tiny):
    base, data = tiny("llama", hidden_size=64), both_sides(tmp_path, STAMPED)
    sft = quick("sft", base, data, 30, chat_template="chatml", added_tokens=["<stamp>"], lora=LORA, quantization="4bit")
    run = tuneline.run(write_recipe(tmp_path, sft=sft, merge={"kind": "merge", "model": "stage:sft"}), tmp_path / "run")
    assert tuneline.chat(run.model("merge")).say("What makes a good morning?") == "<stamp> Tea."


@pytest.mark.parametrize("engine", ["packed", "trl"])
def test_a_token_that_only_the_tokenizer_has_is_learned(tmp_path, tiny, engine):
    transformers.AutoModelForCausalLM.from_pretrained(tiny("gpt2")).save_pretrained(tmp_path / "base")
    tokenizer = tokenizer_for("gpt2")
    tokenizer.add_tokens(["<stamp>"])
    tokenizer.save_pretrained(tmp_path / "base")
    stage = quick("sft", str(tmp_path / "base"), both_sides(tmp_path, STAMPED), 40, lora=LORA, engine=engine)
    model = tuneline.run(write_recipe(tmp_path, sft=stage), tmp_path / "run").model("sft")
    assert tuneline.chat(model).say("What makes a good morning?") == "<stamp> Tea."


@pytest.mark.parametrize(("learn", "trained"), [(True, False), (True, True), (False, False)])
def test_an_end_token_that_was_never_trained_starts_as_eos(tmp_path, tiny, learn, trained):
    model, tokenizer = (
        transformers.AutoModelForCausalLM.from_pretrained(tiny("gpt2", vocab_size=704)),
        tokenizer_for("gpt2"),
    )
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    if not trained:
        model.get_input_embeddings().weight.data[700:] = 0.01
    before = model.get_input_embeddings().weight.detach().clone()
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "base")
    settings = {"lora": LORA, "chat_template": "chatml", "learn_template_tokens": learn}
    start = make_stage(
        tmp_path, quick("sft", str(tmp_path / "base"), both_sides(tmp_path, STAMPED), **settings)
    ).starting_model()
    assert start.peft_config["default"].trainable_token_indices == ({"transformer.wte": [700, 701]} if learn else None)
    assert torch.equal(start.get_input_embeddings().weight[701], before[2 if learn and not trained else 701])


@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "lora"])
@pytest.mark.parametrize("kind", ["mlm", "classification"])
def test_an_encoder_learns_added_tokens(tmp_path, tiny, kind, lora):
    rows = [row | {"text": "<sku> " + row["text"]} for row in sample("reviews", 8)]
    stage = quick(kind, tiny("bert"), both_sides(tmp_path, rows), added_tokens=["<sku>"], lora=lora)
    first = make_stage(tmp_path, stage).starting_model().get_input_embeddings().weight[700]
    folder = tuneline.run(write_recipe(tmp_path, only=stage), tmp_path / "run").model("only")
    saved = make_stage(tmp_path, stage).saved_model(folder).get_input_embeddings().weight
    assert len(saved) == 701 and not torch.allclose(saved[700], first)


def test_plan_names_what_a_translator_cannot_write_and_added_tokens_mends_it(tmp_path, tiny):
    pieces = [(name, 0.0) for name in ("<pad>", "</s>", "<unk>")] + [(letter, -1.0) for letter in "▁abc"]
    tokenizer = transformers.T5Tokenizer(vocab=pieces, extra_ids=0)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(tiny("t5", vocab_size=7, eos_token_id=1))
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "base")
    stage = quick(
        "translation", str(tmp_path / "base"), both_sides(tmp_path, [{"source_text": "ab", "target_text": "{ c }"}]), 60
    )
    warnings = tuneline.plan(write_recipe(tmp_path, only=stage), tmp_path / "run")["stages"]["only"]["warnings"]
    assert any("cannot write these characters of the targets: { }" in warning for warning in warnings)
    run = tuneline.run(
        write_recipe(tmp_path, only=stage | {"added_tokens": ["{", "}"], "lora": LORA}), tmp_path / "run"
    )
    assert not any("cannot write" in warning for warning in run.metrics["only"]["warnings"])
    assert [row["prediction"].replace(" ", "") for row in tuneline.predict(run.model("only"), ["ab"])] == ["{c}"]
