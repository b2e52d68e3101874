"""Each loss after SFT against TRL's own trainer, on the same rows or samples: same losses, same gradients."""

from dataclasses import replace

import datasets
import peft
import pytest
import transformers
import trl
from trl.experimental import cpo, orpo

from support import SGD, assert_same_update, both_sides, fit, quick, sample, trained_weights, training_of

LORA = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"}
IN_ORDER = SGD | {"train_sampling_strategy": "sequential"}
PAIRS = [
    {"prompt": row["prompt"][0]["content"], "chosen": " " + row["chosen"], "rejected": " " + row["rejected"]}
    for row in sample("preferences", 12)
]
TRAILING = "{% for m in messages %}{{ m.role }}:\n{{ m.content }}</s>\n{% endfor %}"
TRAILING += "{% if add_generation_prompt %}assistant:\n{% endif %}"


def arguments(config, tmp_path, batch=4, **settings):
    fixed = {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "save_strategy": "no"}
    steps = {"max_steps": 3, "per_device_train_batch_size": batch, "logging_steps": 1, "disable_tqdm": True}
    return config(str(tmp_path / "trl"), **fixed | steps | IN_ORDER | settings)


def assert_trains_alike(ours, trainer):
    model, first, losses = ours
    trainer.train()
    expected = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses == pytest.approx(expected, abs=1e-4, rel=1e-5)
    assert_same_update(first, trained_weights(model), trained_weights(trainer.model))


def ours_on(tmp_path, kind, model, rows, train=None, **settings):
    """In micro-batches that TRL does not have, which must change nothing."""
    settings = {"micro_batch_tokens": 70, "train": IN_ORDER | (train or {})} | settings
    return fit(tmp_path, quick(kind, model, both_sides(tmp_path, rows), 3, **settings))


@pytest.mark.parametrize(
    "settings",
    [
        *({"loss_type": [name]} for name in ("sigmoid_norm", "hinge", "nca_pair", "bco_pair", "apo_zero", "apo_down")),
        *({"loss_type": [name], "label_smoothing": 0.1} for name in ("robust", "exo_pair", "udpo")),
        {"loss_type": ["discopop"], "discopop_tau": 0.2},
        {"loss_type": ["sppo_hard", "udpo", "sft"], "loss_weights": [0.01, 1, 0.5], "beta": 0.5},
    ],
    ids=lambda settings: settings["loss_type"][0],
)
def test_the_losses_of_dpo(tmp_path, tiny, settings):
    config = arguments(trl.DPOConfig, tmp_path, **settings)
    trainer = trl.DPOTrainer(tiny("llama"), args=config, train_dataset=datasets.Dataset.from_list(PAIRS))
    assert_trains_alike(ours_on(tmp_path, "dpo", tiny("llama"), PAIRS, **settings), trainer)


@pytest.mark.parametrize("family", ["llama", "bloom"], ids=["packed", "padded"])
@pytest.mark.parametrize("name", ["simpo", "orpo"])
def test_the_losses_without_a_reference(tmp_path, tiny, monkeypatch, name, family):
    monkeypatch.setattr("tuneline.engine.training.train.score_reference", None)
    settings = {"beta": 2.0, "simpo_gamma": 0.3, "label_smoothing": 0.1} if name == "simpo" else {"beta": 0.5}
    kind, config = (cpo.CPOTrainer, cpo.CPOConfig) if name == "simpo" else (orpo.ORPOTrainer, orpo.ORPOConfig)
    own = {"loss_type": "simpo", "cpo_alpha": 0.0} if name == "simpo" else {}
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny(family), pad_token="</s>")
    config = arguments(config, tmp_path, remove_unused_columns=False, **settings, **own)
    trainer = kind(tiny(family), config, train_dataset=datasets.Dataset.from_list(PAIRS), processing_class=tokenizer)
    assert_trains_alike(ours_on(tmp_path, "dpo", tiny(family), PAIRS, loss_type=name, **settings), trainer)


class UnshuffledKto(trl.KTOTrainer):
    def _prepare_dataset(self, dataset, tokenizer, arguments, name):
        return super()._prepare_dataset(dataset, tokenizer, arguments, "as it is")


@pytest.mark.parametrize(("loss_type", "lora"), [("kto", None), ("kto", LORA), ("apo_zero_unpaired", None)])
def test_kto(tmp_path, tiny, loss_type, lora):
    replies = [" That is a good question.", " That is a question.", " That is good.", " No."]
    rows = [
        {"prompt": row["prompt"], "completion": replies[at % 4], "label": at % 4 < 3} for at, row in enumerate(PAIRS)
    ]
    settings = {"loss_type": loss_type, "beta": 0.3, "desirable_weight": 1.0, "undesirable_weight": 1.5}
    training = training_of(
        tmp_path,
        quick(
            "kto",
            tiny("llama"),
            both_sides(tmp_path, rows),
            3,
            train=IN_ORDER,
            lora=lora,
            micro_batch_tokens=40,
            **settings,
        ),
    )
    first, history = trained_weights(training.scorer.model), training.run().report["history"]
    assert history[0]["kl"] == 0 and (history[-1]["kl"] > 0.01) == (loss_type == "kto")
    trainer = UnshuffledKto(
        tiny("llama"),
        args=arguments(trl.KTOConfig, tmp_path, **settings),
        train_dataset=datasets.Dataset.from_list(rows),
        peft_config=lora and peft.LoraConfig(task_type="CAUSAL_LM", **lora),
    )
    assert_trains_alike((training.scorer.model, first, [entry["loss"] for entry in history]), trainer)


@pytest.mark.parametrize("family", ["llama", "gpt2", "bloom", "distilbert"])
def test_a_reward_model_on_conversations_with_margins(tmp_path, tiny, family):
    """The template writes a line break after the end token, which is then the token that a decoder's head reads."""
    folder = tiny(family, "sequence", num_labels=1)
    (template := tmp_path / "template.jinja").write_text(TRAILING)
    rows = [
        {"prompt": row["prompt"], "margin": at / 4}
        | {name: [{"role": "assistant", "content": row[name]}] for name in ("chosen", "rejected")}
        for at, row in enumerate(sample("preferences", 12))
    ]
    settings, slow = {"center_rewards_coefficient": 0.1}, {"learning_rate": 0.02}
    config = arguments(trl.RewardConfig, tmp_path, **settings, **slow)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, chat_template=TRAILING)
    trainer = trl.RewardTrainer(
        folder, config, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer
    )
    assert_trains_alike(
        ours_on(tmp_path, "reward", folder, rows, slow, chat_template=str(template), **settings), trainer
    )


def given_samples(trainer_class, steps, rest):
    """A trainer that takes these token ids for its samples."""
    steps = iter(steps)

    def generate(self, *_):
        return (next(steps), *rest) if rest else next(steps)

    return type("Given", (trainer_class,), {"_generate_single_turn": generate})


def letters(completions, letter, **_):
    """Equal within the groups of the rows that have no letter."""
    return [text.count(wanted) / 3 if wanted else 0.5 for text, wanted in zip(completions, letter, strict=True)]


def brevity(completion_ids, letter, **_):
    return [-len(ids) / 7 if wanted == "e" else None for ids, wanted in zip(completion_ids, letter, strict=True)]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"loss_type": "grpo", "beta": 0.5, "temperature": 0.7}),
        ("gemma2", {"loss_type": "dr_grpo", "scale_rewards": "none", "temperature": 1.3, "beta": 0.1}),
        ("llama", {"beta": 0.5, "lora": LORA, "scale_rewards": "batch"}),
        ("bloom", {"beta": 0.5, "temperature": 0.7}),
    ],
)
def test_grpo(tmp_path, tiny, family, settings):
    folder, drawn = tiny(family, eos_token_id=list(range(2, 60))), []  # so that samples end at different lengths

    def record(completion_ids, **_):
        drawn.append(completion_ids)
        return [None] * len(completion_ids)

    # One group of the first step has nothing to learn from, and so have both of the second.
    wanted = ["e", "", "", "", "a", "e"]
    rows = [{"prompt": row["prompt"], "letter": letter} for row, letter in zip(PAIRS, wanted, strict=False)]
    settings = settings | {"num_generations": 4, "max_completion_length": 12, "reward_weights": [1, 0.5, 1]}
    train = {"per_device_train_batch_size": 8}
    ours = ours_on(
        tmp_path,
        "grpo",
        folder,
        rows,
        train,
        rewards=[letters, brevity, record],
        **settings | {"micro_batch_tokens": 40},
    )
    assert len({len(ids) for ids in drawn[0]}) > 1

    lora = settings.pop("lora", None)
    trainer = given_samples(trl.GRPOTrainer, drawn[:3], [None, None])(
        folder,
        [without_end_token(letters, folder), brevity, record],
        arguments(trl.GRPOConfig, tmp_path, 8, shuffle_dataset=False, **settings),
        datasets.Dataset.from_list(rows),
        peft_config=lora and peft.LoraConfig(task_type="CAUSAL_LM", **lora),
    )
    assert_trains_alike(ours, trainer)


def without_end_token(reward, folder):
    """Here most end tokens are plain ones, which TRL would leave in the text."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def wrapped(completion_ids, completions, **columns):
        cut = [ids[:-1] if 2 <= ids[-1] < 60 else ids for ids in completion_ids]
        return reward(tokenizer.decode(cut, skip_special_tokens=True), **columns)

    return wrapped


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("bloom", {"beta": 0.3, "temperature": 2.0}),
        ("llama", {"on_policy": True, "max_completion_length": 9}),
    ],
)
def test_distillation(tmp_path, tiny, family, settings):
    teacher, rows = (
        tiny("gemma2", initializer_range=0.3),
        [{"prompt": row["prompt"], "completion": row["chosen"]} for row in PAIRS],
    )
    stage = quick("distill", tiny(family), both_sides(tmp_path, rows), 3, teacher=teacher, max_length=80, **settings)
    training = training_of(tmp_path, stage | {"micro_batch_tokens": 50, "train": stage["train"] | IN_ORDER})
    steps = [training.source.step(number) for number in range(3)]

    def recording(number, step):
        steps[number] = (prepared := training.prepare(number, step)).step
        return prepared

    first = trained_weights(training.scorer.model)
    history = replace(training, prepare=training.prepare and recording).run().report["history"]

    replies = [[example.target_ids.tolist() for example in step.values()] for step in steps]
    own = {"beta": settings.get("beta", float("on_policy" in settings)), "temperature": settings.get("temperature", 1)}
    trainer = given_samples(trl.DistillationTrainer, replies, [])(
        tiny(family),
        teacher_model=teacher,
        args=arguments(trl.DistillationConfig, tmp_path, shuffle_dataset=False, **own),
        train_dataset=datasets.Dataset.from_list(rows).remove_columns("completion"),
    )
    assert_trains_alike((training.scorer.model, first, [entry["loss"] for entry in history]), trainer)
