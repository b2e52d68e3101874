"""Tiny models, small data files and short ways to run a stage."""

import json
import os
import socket
import subprocess
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import processors

from tuneline import stages
from tuneline.data.encoding.vocabulary import learn_tokenizer
from tuneline.data.sources.refs import SAMPLES
from tuneline.engine.training.checkpoints import Checkpoints
from tuneline.engine.training.loop import Loop
from tuneline.models.describe import AUTO_CLASSES
from tuneline.recipe import schema
from tuneline.recipe.load import build_recipe
from tuneline.runner.resolve import resolve_stages

ROOT = Path(__file__).parents[1]
_LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 96,
    "initializer_range": 0.1,
}
_BERT = _LLAMA | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
CONFIGS = {
    "gpt2": (
        "causal",
        {
            "n_embd": 32,
            "n_layer": 2,
            "n_head": 4,
            "n_positions": 96,
            "initializer_range": 0.1,
            "resid_pdrop": 0.0,
            "embd_pdrop": 0.0,
            "attn_pdrop": 0.0,
        },
    ),
    "llama": ("causal", _LLAMA | {"num_key_value_heads": 2}),
    "mistral": ("causal", _LLAMA | {"num_key_value_heads": 2, "sliding_window": 7}),
    "gemma2": ("causal", _LLAMA | {"num_key_value_heads": 2, "head_dim": 8}),
    "bloom": ("causal", {"hidden_size": 32, "n_layer": 2, "n_head": 4}),
    "bert": ("masked", _BERT),
    "roberta": ("masked", _BERT),
    "modernbert": ("masked", _LLAMA | {"local_attention": 8, "cls_token_id": 1, "sep_token_id": 2}),
    "distilbert": (
        "masked",
        {
            "dim": 32,
            "hidden_dim": 64,
            "n_layers": 2,
            "n_heads": 4,
            "max_position_embeddings": 96,
            "initializer_range": 0.1,
            "dropout": 0.0,
            "attention_dropout": 0.0,
            "seq_classif_dropout": 0.0,
        },
    ),
    "t5": (
        "seq2seq",
        {
            "d_model": 32,
            "d_ff": 64,
            "d_kv": 8,
            "num_layers": 1,
            "num_heads": 4,
            "dropout_rate": 0.0,
            "decoder_start_token_id": 0,
        },
    ),
    "tuneline": ("masked", _LLAMA | {"dropout": 0.0}),
}


def sample(name, count=None):
    return [json.loads(line) for line in (SAMPLES / f"{name}.jsonl").read_text(encoding="utf-8").splitlines()][:count]


@cache
def _learned():
    texts = [
        json.dumps(row, ensure_ascii=False) for path in sorted(SAMPLES.glob("*.jsonl")) for row in sample(path.stem)
    ]
    return learn_tokenizer(
        lambda: iter(texts), schema.Tokenizer(kind="tokenizer", data="-", vocab_size=700)
    ).backend_tokenizer.to_str()


def tokenizer_for(model_type):
    """Like the real family's: GPT-2's adds nothing and has no padding token, Llama's adds BOS, BERT's frames pairs."""
    from tokenizers import Tokenizer

    backend, named = Tokenizer.from_str(_learned()), {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    inputs = ["input_ids", "attention_mask"]
    if CONFIGS[model_type][0] == "causal":
        backend.post_processor = processors.TemplateProcessing(
            "$A" if model_type == "gpt2" else "<s> $A", "$A $B", [("<s>", 1)]
        )
    else:
        named |= {"pad_token": "<pad>", "mask_token": "<mask>", "cls_token": "<s>", "sep_token": "</s>"}
    if model_type == "bert":
        backend.post_processor = processors.BertProcessing(("</s>", 2), ("<s>", 1))
        inputs.append("token_type_ids")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=inputs, **named)


class TinyModels:
    def __init__(self, folder):
        self.folder, self.made = folder, {}

    def __call__(self, model_type, head=None, dtype=torch.float32, **changes):
        key = repr((model_type, head, dtype, changes))
        if key not in self.made:
            folder, tokenizer = self.folder / f"{model_type}-{len(self.made)}", tokenizer_for(model_type)
            own_head, settings = CONFIGS[model_type]
            ids = {
                "vocab_size": len(tokenizer),
                "bos_token_id": 1,
                "eos_token_id": 2,
                "pad_token_id": tokenizer.pad_token_id,
            }
            torch.manual_seed(0)
            model = AUTO_CLASSES[head or own_head].from_config(
                transformers.AutoConfig.for_model(model_type, **ids | settings | changes)
            )
            model.to(dtype).save_pretrained(folder)
            tokenizer.save_pretrained(folder)
            self.made[key] = str(folder)
        return self.made[key]


def real_tokenizer_folder(name):
    """A released model's configuration and tokenizer, from the folder that TUNELINE_TEST_MODELS names."""
    folder = Path(os.environ.get("TUNELINE_TEST_MODELS", "")).absolute() / name
    if not folder.is_dir():
        pytest.skip(f"TUNELINE_TEST_MODELS does not name a folder that holds {name}")
    return str(folder)


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def both_sides(tmp_path, rows):
    """`data` that trains on all of `rows` and scores them too."""
    path = write_rows(tmp_path / "rows.jsonl", rows)
    return {"source": path, "eval_source": path}


def write_recipe(tmp_path, name="recipe.yaml", **stages):
    (tmp_path / name).write_text(json.dumps({"stages": stages}))
    return tmp_path / name


def quick(kind, model, data, steps=2, **settings):
    """A stage of a few fp32 steps."""
    train = {"max_steps": steps, "per_device_train_batch_size": 4, "learning_rate": 1e-2, "logging_steps": 1}
    stage = {"kind": kind, "model": model, "data": data, "precision": "fp32"} | settings
    return stage | {"train": train | settings.get("train", {})}


def make_stage(tmp_path, stage):
    (found,) = resolve_stages(
        build_recipe({"name": "test", "stages": {"only": stage}}, tmp_path), tmp_path / "unused"
    ).values()
    return stages.create(found.job)


def training_of(tmp_path, stage, **changes):
    """A stage's training, ready to run."""
    made = make_stage(tmp_path, stage)
    work = tmp_path / f"checkpoints-{len(list(tmp_path.glob('checkpoints-*')))}"
    work.mkdir()
    training = made.training(made.scorer(made.starting_model()), Checkpoints(work), work / "events.jsonl")
    return replace(training, **changes)


def fit(tmp_path, stage, **changes):
    """Just the training of a stage: the model in memory, its first weights and the logged losses."""
    training = training_of(tmp_path, stage, **changes)
    first = trained_weights(training.scorer.model)
    return training.scorer.model, first, [entry["loss"] for entry in training.run().report["history"]]


def at_step(patch, number, action):
    """Call `action` with the loop just before that step, counted from 0."""
    original = Loop.train_step

    def train_step(loop, step):
        if loop.done == number:
            action(loop)
        return original(loop, step)

    patch.setattr(Loop, "train_step", train_step)


def trained_weights(model):
    return {name: weight.detach().cpu().clone() for name, weight in model.named_parameters() if weight.requires_grad}


def saved_weights(folder):
    return {name: weight for path in Path(folder).glob("*.safetensors") for name, weight in load_file(path).items()}


def assert_same_update(first, ours, theirs, tolerance=1e-4):
    """Under plain SGD a weight's change is its gradients, so this compares them: relative to the largest one."""
    assert ours.keys() == theirs.keys()
    largest = max((theirs[name] - first[name]).abs().max() for name in theirs)
    assert largest > 1e-4
    for name in theirs:
        assert (gap := (ours[name] - theirs[name]).abs().max() / largest) <= tolerance, (name, gap.item())


SGD = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0.0, "lr_scheduler_type": "constant"}


def command(*arguments, processes=1):
    if processes == 1:
        return [sys.executable, "-m", "tuneline", *map(str, arguments)]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = ["--config_file", ROOT / "accelerate_configs" / "cpu-2.yaml", "--main_process_port", port]
    return list(map(str, [sys.executable, "-m", "accelerate.commands.launch", *launch, "-m", "tuneline", *arguments]))


def cli(*arguments, processes=1, status=0, **options):
    done = subprocess.run(
        command(*arguments, processes=processes), capture_output=True, text=True, timeout=600, **options
    )
    assert done.returncode == status and "leaked" not in done.stderr, done.stderr[-3000:]
    return done


def every_kind(tiny, dropout, **train):
    """A stage of each kind that trains, on row counts that no batch divides."""
    config = CONFIGS["tuneline"][1] | {"dropout": dropout, "attention_dropout": dropout}
    fresh = {"type": "tuneline", "tokenizer": tiny("tuneline"), "config": config}
    gpt2 = tiny("gpt2", resid_pdrop=dropout, attn_pdrop=dropout)

    def stage(kind, model, source, **settings):
        data = {"source": f"sample:{source}", "limit": 21, "eval_limit": 5}
        data |= {"validation_limit": 5} if "eval_steps" in train else {}
        return quick(kind, model, data, -1, train={"num_train_epochs": 2} | train, **settings)

    return {
        "mlm": stage("mlm", fresh, "reviews"),
        "classification": stage("classification", "stage:mlm", "reviews", class_weights="balanced"),
        "tagging": stage("tagging", "stage:mlm", "entities"),
        "translation": stage("translation", fresh, "eng-spa"),
        "sft": stage("sft", gpt2, "instructions", lora={"r": 2, "lora_alpha": 4, "lora_dropout": dropout}),
        "dpo": stage("dpo", "stage:sft", "preferences", lora={"r": 2, "lora_alpha": 4}),
    }


def kinds_after_sft(tiny, dropout, **train):
    """Those that `every_kind` lacks. They need nothing of it, and take the same arguments."""
    gpt2 = tiny("gpt2", resid_pdrop=dropout, attn_pdrop=dropout)

    def stage(kind, source, **settings):
        data = {"source": f"sample:{source}", "limit": 7, "eval_limit": 3}
        data |= {"validation_limit": 3} if "eval_steps" in train else {}
        return quick(kind, gpt2, data, -1, train={"num_train_epochs": 2} | train, **settings)

    rewards = [{"model": "stage:reward"}, {"regex": "e"}]
    sampling = {"max_completion_length": 5, "temperature": 0.8}
    return {
        "kto": stage("kto", "preferences", lora={"r": 2, "lora_alpha": 4}),
        "reward": stage("reward", "preferences"),
        "grpo": stage("grpo", "instructions", rewards=rewards, num_generations=2, beta=0.1, **sampling),
        "distill": stage("distill", "instructions", teacher="stage:grpo", on_policy=True, **sampling),
    }


def kinds_with_scores(tiny, folder, **train):
    """Regression on prices, and several labels to a text."""
    rows = [
        row | {"score": 1000 * row["score"], "tags": ["a", "b", "c"][: row["score"] % 4]}
        for row in sample("ratings", 24)
    ]
    data = {"source": write_rows(folder / "scored.jsonl", rows), "eval_limit": 4, "validation_limit": 6}
    return {
        "regression": quick("regression", tiny("bert"), data, 3, train=train, lora={"r": 2}),
        "multi_label": quick("classification", tiny("bert"), data | {"columns": {"label": "tags"}}, 3, train=train),
    }
