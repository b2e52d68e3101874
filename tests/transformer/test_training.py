"""Losses, the stock Trainer, activation checkpointing and LoRA."""

import copy

import peft
import pytest
import torch
from torch.nn import functional
from transformers import Trainer, TrainingArguments

from transformer.tiny import TRAINABLE, assert_same, batch, build, gradients


def plain_loss(head, logits, labels, smoothing=0.0):
    if head == "causal":
        logits, labels = logits[:, :-1], labels[:, 1:]
    return functional.cross_entropy(logits.flatten(0, -2), labels.flatten(), label_smoothing=smoothing)


def assert_accumulated_step_follows(loss, model, inputs, folder, **arguments):
    """One step of SGD over four micro-batches of one row moves each weight by the gradient of `loss`."""
    loss.backward()
    expected = {name: weight.detach() - weight.grad for name, weight in model.named_parameters()}
    model.zero_grad()
    arguments |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "max_steps": 1}
    arguments |= {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "use_cpu": True, "save_strategy": "no"}
    rows = [{name: value[row] for name, value in inputs.items()} for row in range(4)]
    Trainer(model, TrainingArguments(folder, disable_tqdm=True, **arguments), train_dataset=rows).train()
    assert_same(dict(model.named_parameters()), expected)


@pytest.mark.parametrize("head", TRAINABLE)
def test_the_loss_is_the_mean_over_scored_labels_also_under_accumulation(head, tmp_path):
    model, inputs = build(head), batch(head, labelled=True)
    output = model(**inputs)
    expected = plain_loss(head, output.logits, inputs["labels"])
    assert_same(output.loss, expected)
    assert_accumulated_step_follows(expected, model, inputs, tmp_path)


@pytest.mark.parametrize("head", ["causal", "seq2seq"])
def test_the_trainer_predicts_logits_alone(head, tmp_path):
    model, inputs = build(head), batch(head, labelled=True)
    rows = [{name: value[row] for name, value in inputs.items()} for row in range(4)]
    result = Trainer(model, TrainingArguments(tmp_path, use_cpu=True, disable_tqdm=True)).predict(rows)
    assert_same(torch.from_numpy(result.predictions), model(**inputs).logits)


def test_the_trainers_label_smoothing_shifts_causal_labels(tmp_path):
    model, inputs = build("causal"), batch("causal", labelled=True)
    expected = plain_loss("causal", model(**inputs).logits, inputs["labels"], smoothing=0.1)
    assert_accumulated_step_follows(expected, model, inputs, tmp_path, label_smoothing_factor=0.1)


@pytest.mark.parametrize(
    ("num_labels", "loss"), [(1, functional.mse_loss), (3, functional.binary_cross_entropy_with_logits)]
)
def test_regression_and_multi_label_losses(num_labels, loss, tmp_path):
    model = build("sequence", num_labels=num_labels)
    inputs = batch("sequence") | {"labels": torch.rand(4, num_labels).squeeze(1)}
    output = model(**inputs)
    expected = loss(output.logits.squeeze(1), inputs["labels"])
    assert_same(output.loss, expected)
    assert_accumulated_step_follows(expected, model, inputs, tmp_path)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("head", ["masked", "causal", "seq2seq"])
def test_activation_checkpointing_recomputes_the_same_gradients(head, reentrant):
    plain, inputs, calls = build(head, dropout=0.2).train(), batch(head, labelled=True), []
    checkpointed = copy.deepcopy(plain)
    checkpointed.activation_checkpointing_enable({"use_reentrant": reentrant})
    checkpointed.model.layers[0].feed_forward.register_forward_pre_hook(lambda *_: calls.append(1))
    for model in (plain, checkpointed):
        torch.manual_seed(1)
        model(**inputs).loss.backward()
    assert len(calls) == 2
    assert_same(gradients(checkpointed), gradients(plain))


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("head", TRAINABLE)
def test_bf16_autocast_stays_near_fp32(head, attention):
    model, inputs = build(head, attention, pooling="attention").train(), batch(head, labelled=True)
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(**inputs).loss
    loss.backward()
    assert loss.item() == pytest.approx(model(**inputs).loss.item(), rel=0.03)


@pytest.mark.parametrize(
    ("head", "task"),
    [
        ("masked", None),
        ("sequence", "SEQ_CLS"),
        ("token", "TOKEN_CLS"),
        ("causal", "CAUSAL_LM"),
        ("seq2seq", "SEQ_2_SEQ_LM"),
    ],
)
def test_lora_trains_reloads_and_merges(head, task, tmp_path):
    base, inputs = build(head, pooling="attention"), batch(head, labelled=True)
    # PEFT leaves the head out of "all-linear" by itself for every task but token classification.
    whole = ["classifier"] if head == "token" else None
    config = peft.LoraConfig(task_type=task, r=2, target_modules="all-linear", modules_to_save=whole)
    model = peft.get_peft_model(copy.deepcopy(base), config)
    adapted = [name for name, module in model.named_modules() if isinstance(module, peft.tuners.lora.LoraLayer)]
    assert len(adapted) == (2 * 4 + 2 * 7 if head == "seq2seq" else 2 * 4)

    model(**inputs).loss.backward()
    assert all(gradient.any() for name, gradient in gradients(model).items() if "lora_A" not in name)
    torch.optim.SGD(model.parameters(), lr=0.05).step()
    trained = model(**inputs).logits
    assert not torch.allclose(trained, base(**inputs).logits, atol=1e-3)

    model.save_pretrained(tmp_path, save_embedding_layers=False)
    reloaded = peft.PeftModel.from_pretrained(base, tmp_path)
    assert_same(reloaded(**inputs).logits, trained)
    if head in ("causal", "seq2seq"):
        assert reloaded.generate(input_ids=inputs["input_ids"][:1], max_new_tokens=2).shape[0] == 1
    assert_same(reloaded.merge_and_unload()(**inputs).logits, trained)
