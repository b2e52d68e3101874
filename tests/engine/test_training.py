"""What training gets right by default."""

import math

import numpy as np
import pytest
import torch
import transformers

from support import assert_same_update, both_sides, fit, make_stage, quick, sample, trained_weights
from tuneline import UserError
from tuneline.engine.training import memory
from tuneline.engine.training.loop import Loop


def test_weights_stored_in_bf16_are_trained_in_fp32(tmp_path, tiny):
    stage = quick(
        "sft",
        tiny("llama", dtype=torch.bfloat16),
        "sample:instructions",
        precision="bf16",
        train={"learning_rate": 2e-5},
    )
    model, first, _ = fit(tmp_path, stage)
    name = "model.layers.0.mlp.up_proj.weight"
    assert model.get_parameter(name).dtype == torch.float32
    assert (model.get_parameter(name).cpu() != first[name]).float().mean() > 0.99


@pytest.mark.parametrize("limit", [0.05, 100.0])
def test_clipping_inside_the_optimizer_equals_stock_clipping(tmp_path, tiny, limit):
    train = {"max_grad_norm": limit, "adam_epsilon": 1.0, "learning_rate": 1.0}  # so that Adam feels the scale
    stage = quick("sft", tiny("llama"), "sample:instructions", 3, train=train)
    (ours, first, _), (stock, *_) = (fit(tmp_path, stage | {"engine": engine}) for engine in ("packed", "trl"))
    assert_same_update(first, trained_weights(ours), trained_weights(stock), 1e-3)


@pytest.mark.parametrize("engine", ["packed", "trl"])
def test_the_loss_on_texts_is_the_mean_over_predicted_tokens(tmp_path, tiny, engine):
    texts = ["Short.", "A somewhat longer text than that.", "Hi", "The last of four texts is here."]
    data = both_sides(tmp_path, [{"text": text} for text in texts])
    train = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}
    *_, losses = fit(tmp_path, quick("sft", tiny("gpt2"), data, 1, engine=engine, train=train))

    tokenizer, model = (
        auto.from_pretrained(tiny("gpt2")) for auto in (transformers.AutoTokenizer, transformers.AutoModelForCausalLM)
    )
    rows = [torch.tensor(tokenizer(text + "</s>").input_ids) for text in texts]
    each = [
        torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none") for ids in rows
    ]
    assert losses == pytest.approx([torch.cat(each).mean().item()], abs=1e-5)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("engine", ["packed", "trl"])
def test_dpo_starts_at_ln_2_whatever_the_dropout(tmp_path, tiny, engine, precision):
    for model in (tiny("gpt2", resid_pdrop=0.3, attn_pdrop=0.3), tiny("llama", attention_dropout=0.3)):
        stage = quick("dpo", model, "sample:preferences", 1, engine=engine, precision=precision, loss_type="sigmoid")
        *_, losses = fit(tmp_path, stage)
        assert losses == pytest.approx([math.log(2)], abs=1e-5)


@pytest.mark.parametrize("engine", ["packed", "trl"])
def test_a_score_does_not_depend_on_batch_mates(tmp_path, tiny, engine):
    stage = make_stage(tmp_path, quick("dpo", tiny("mistral"), "sample:preferences", engine=engine))
    scorer, examples = stage.scorer(stage.factory.build()), list(stage.test_examples)
    for together, example in zip(scorer.log_probs(examples), examples, strict=True):
        np.testing.assert_allclose(together, scorer.log_probs([example])[0], atol=1e-5)


def test_masks_are_fresh_each_epoch_fixed_for_scoring_and_80_10_10(tmp_path, tiny):
    stage = make_stage(tmp_path, quick("mlm", tiny("bert"), "sample:instructions"))
    examples = list(stage.train_examples)
    views = [[stage.transform(example, epoch, index) for index, example in enumerate(examples)] for epoch in range(20)]
    assert not np.array_equal(*(np.concatenate([view.weights for view in views[epoch]]) for epoch in (0, 1)))
    assert np.array_equal(views[3][5].input_ids, stage.transform(examples[5], 3, 5).input_ids)

    ids, weights, labels = (
        np.concatenate([getattr(view, name) for epoch in views for view in epoch])
        for name in ("input_ids", "weights", "target_ids")
    )
    chosen = weights != 0
    assert not np.isin(labels, stage.tokenizer.all_special_ids).any()
    assert chosen.sum() / (len(ids) - 2 * 20 * len(examples)) == pytest.approx(0.15, abs=0.005)
    assert (ids[chosen] == stage.mask_id).mean() == pytest.approx(0.8, abs=0.015)
    assert (ids[chosen] == labels).mean() == pytest.approx(0.1, abs=0.01)
    scorer = stage.scorer(stage.factory.build())
    again = make_stage(
        tmp_path, quick("mlm", tiny("bert"), "sample:instructions", train={"per_device_train_batch_size": 1})
    )
    assert stage.score(scorer, None).values == again.score(scorer, None).values


def test_every_example_is_seen_once_an_epoch(tmp_path, tiny):
    stage = make_stage(tmp_path, quick("sft", tiny("gpt2"), both_sides(tmp_path, sample("instructions", 11)), 6))
    source = stage.step_source()
    seen = [index for number in range(source.total) for index in source.step(number)]
    assert sorted(seen[:11]) == sorted(seen[11:]) == list(range(11))
    assert seen[:11] != seen[11:]


@pytest.mark.parametrize(
    ("room", "expected"),
    [
        (10_000, memory.Budget(4000, False)),
        (2000, memory.Budget(1777, False)),
        (500, memory.Budget(500, False)),
        (499, memory.Budget(4000, True)),
    ],
)
def test_the_budget_splits_before_it_checkpoints(room, expected):
    def fits(trial):
        return trial.tokens / (10 if trial.activation_checkpointing else 1) <= room

    assert memory.find_budget(fits, longest=500, step=4000, activation_checkpointing=None, remedies="") == expected


def test_an_example_that_cannot_fit_is_refused_with_what_would_help(tmp_path, tiny, monkeypatch):
    monkeypatch.setattr(memory, "activation_bytes", lambda *_: 10**15)
    monkeypatch.setattr(memory, "probe_fits", lambda *_: lambda trial: False)
    with pytest.raises(UserError, match=r"one example of \d+ tokens does not fit.*max_length.*lora.*4bit"):
        fit(tmp_path, quick("sft", tiny("gpt2"), "sample:instructions"))


@pytest.mark.parametrize("engine", ["packed", "trl"])
def test_an_adapter_trains_with_dropout_though_nothing_was_scored_first(tmp_path, tiny, monkeypatch, engine):
    """As on resuming, when the first scores are remembered."""
    modes, train_step = [], Loop.train_step

    def watched(loop, step):
        update = train_step(loop, step)
        modes.extend(module.training for module in loop.engine.model.modules())
        return update

    monkeypatch.setattr(Loop, "train_step", watched)
    fit(tmp_path, quick("sft", tiny("gpt2"), "sample:instructions", 1, lora={"r": 2}, engine=engine))
    assert modes and all(modes)
