"""The packed engine against the stock trainers, used as their documentation uses them: same losses, same gradients."""

import datasets
import peft
import pytest
import transformers
import trl

from support import SGD, assert_same_update, both_sides, fit, quick, sample, trained_weights

LORA = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"}


def text_rows(kind):
    if kind == "sft":
        return [{"prompt": row["instruction"], "completion": " " + row["output"]} for row in sample("instructions", 8)]
    rows = sample("preferences", 8)
    return [
        {"prompt": row["prompt"][0]["content"], "chosen": " " + row["chosen"], "rejected": " " + row["rejected"]}
        for row in rows
    ]


def trl_trainer(tmp_path, kind, model, lora=None, accumulation=1, **settings):
    """TRL tokenizes the texts itself, shuffles them itself and loads its own reference."""
    kind, config = (trl.SFTTrainer, trl.SFTConfig) if kind == "sft" else (trl.DPOTrainer, trl.DPOConfig)
    settings = ({"loss_type": ["sigmoid", "sft"]} if config is trl.DPOConfig else {}) | settings
    arguments = config(
        str(tmp_path / "trl"),
        max_steps=2,
        per_device_train_batch_size=4 // accumulation,
        gradient_accumulation_steps=accumulation,
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        save_strategy="no",
        disable_tqdm=True,
        **SGD,
        **settings,
    )
    rows = datasets.Dataset.from_list(text_rows("sft" if kind is trl.SFTTrainer else "dpo"))
    return kind(
        model, args=arguments, train_dataset=rows, peft_config=lora and peft.LoraConfig(task_type="CAUSAL_LM", **lora)
    )


def train_with_trl(*arguments, **settings):
    trainer = trl_trainer(*arguments, **settings)
    trainer.train()
    return trained_weights(trainer.model), [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "lora"])
@pytest.mark.parametrize("kind", ["sft", "dpo"])
@pytest.mark.parametrize("family", ["gpt2", "llama", "mistral"])
def test_packed_equals_trl(tmp_path, tiny, family, kind, lora, accumulation):
    train = SGD | {"per_device_train_batch_size": 4 // accumulation, "gradient_accumulation_steps": accumulation}
    split = {"micro_batch_tokens": 70} if accumulation > 1 else {}
    stage = quick(
        kind, tiny(family), both_sides(tmp_path, text_rows(kind)), engine="packed", lora=lora, train=train, **split
    )
    model, first, losses = fit(tmp_path, stage)
    # TRL's own `sft` term changes with the split.
    expected, expected_losses = train_with_trl(tmp_path, kind, tiny(family), lora, 1 if kind == "dpo" else accumulation)
    assert losses == pytest.approx(expected_losses, abs=1e-4)
    assert_same_update(first, trained_weights(model), expected)


@pytest.mark.parametrize("engine", ["packed", "trl"])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("sft", {}),
        ("dpo", {}),
        ("dpo", {"loss_type": ["ipo", "sft"], "loss_weights": [0.3, 2], "beta": 0.5}),
        ("dpo", {"loss_type": "sigmoid"}),
    ],
)
def test_both_engines_equal_trl_with_checkpointing(tmp_path, tiny, engine, kind, settings):
    train = SGD | {"activation_checkpointing": True, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}
    stage = quick(kind, tiny("llama"), both_sides(tmp_path, text_rows(kind)), engine=engine, train=train, **settings)
    model, first, losses = fit(tmp_path, stage)
    expected, expected_losses = train_with_trl(tmp_path, kind, tiny("llama"), **settings)
    assert losses == pytest.approx(expected_losses, abs=1e-4)
    assert_same_update(first, trained_weights(model), expected)


def _pairs():
    rows = sample("reviews", 16)
    return [first | {"text_pair": second["text"]} for first, second in zip(rows[:8], rows[8:], strict=True)]


ENCODER_CASES = [
    *(
        (family, kind, {})
        for family in ("bert", "distilbert", "roberta", "modernbert", "tuneline")
        for kind in ("mlm", "classification", "tagging")
    ),
    ("gpt2", "classification", {}),
    ("llama", "classification", {"lora": LORA}),
    ("bert", "classification", {"class_weights": {"positive": 3.0}, "lora": LORA}),
    ("bert", "mlm", {"train": {"label_smoothing_factor": 0.1}}),
]


@pytest.mark.parametrize(("family", "kind", "settings"), ENCODER_CASES)
def test_packed_equals_the_stock_trainer(tmp_path, tiny, family, kind, settings):
    rows = {"mlm": sample("reviews", 8), "classification": _pairs(), "tagging": sample("entities", 8)}[kind]
    _compare_engines(tmp_path, kind, tiny(family), rows, settings)


@pytest.mark.parametrize("pooling", ["cls", "max", "attention"])
def test_each_pooling_is_packed_right(tmp_path, tiny, pooling):
    _compare_engines(tmp_path, "classification", tiny("tuneline", pooling=pooling), _pairs(), {})


def test_modernberts_mean_of_its_tokens_is_packed_right(tmp_path, tiny):
    _compare_engines(tmp_path, "classification", tiny("modernbert", classifier_pooling="mean"), _pairs(), {})


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_cross_attention_is_packed_right(tmp_path, tiny, smoothing):
    settings = {"train": {"label_smoothing_factor": smoothing}}
    _compare_engines(tmp_path, "translation", tiny("tuneline", "seq2seq"), sample("eng-spa", 8), settings)


def _compare_engines(tmp_path, kind, model, rows, settings):
    settings = settings | {"train": SGD | settings.get("train", {})}
    data = both_sides(tmp_path, rows)
    ours, first, losses = fit(tmp_path, quick(kind, model, data, engine="packed", micro_batch_tokens=50, **settings))
    stock, _, expected = fit(tmp_path, quick(kind, model, data, engine="trainer", **settings))
    assert losses == pytest.approx(expected, abs=1e-4)
    assert_same_update(first, trained_weights(ours), trained_weights(stock))


def test_a_classifier_equals_the_trainer_with_its_own_tokenizing_and_batching(tmp_path, tiny):
    folder = tiny("distilbert", "sequence", id2label={0: "positive", 1: "negative"})
    ours, first, losses = fit(tmp_path, quick("classification", folder, both_sides(tmp_path, _pairs()), train=SGD))

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    rows = [dict(tokenizer(row["text"], row["text_pair"]), labels=int(row["label"] == "negative")) for row in _pairs()]
    arguments = transformers.TrainingArguments(
        str(tmp_path),
        max_steps=2,
        per_device_train_batch_size=4,
        logging_steps=1,
        use_cpu=True,
        save_strategy="no",
        **SGD,
    )
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer)
    trainer.train()
    assert losses == pytest.approx([entry["loss"] for entry in trainer.state.log_history[:2]], abs=1e-4)
    assert_same_update(first, trained_weights(ours), trained_weights(model))
