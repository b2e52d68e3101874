"""A recipe's `train` block as transformers' `TrainingArguments`."""

from typing import Any

import torch
from transformers import Trainer, TrainingArguments, get_scheduler

from tuneline import hardware
from tuneline.errors import UserError, blame
from tuneline.recipe.sections import Train

_LOGGED_POINTS = 200


def training_arguments(
    train: Train, seed: int, precision: str, total_steps: int, folder: str, kind: Any = TrainingArguments, **extra: Any
) -> Any:
    """`kind` is that class or TRL's subclass of it. Accumulation is done by `Steps`, and rotation by `Checkpoints`."""
    fields = {
        "logging_steps": max(1, total_steps // _LOGGED_POINTS),
        "ddp_find_unused_parameters": False,
        **{name: value for name, value in train.model_dump().items() if value is not None},
        "output_dir": folder,
        "seed": seed,
        "use_cpu": hardware.device().type == "cpu",
        "bf16": precision == "bf16",
        "fp16": precision == "fp16",
        "gradient_accumulation_steps": 1,
        "activation_checkpointing": False,
        "save_strategy": "steps" if train.save_steps else "no",
        "save_total_limit": None,
        "logging_first_step": True,
        "logging_nan_inf_filter": False,
        "disable_tqdm": True,
    }
    arguments = kind(**fields | extra)
    if precision == "fp32":
        arguments.mixed_precision = "no"  # whatever the launcher was told
    arguments._n_gpu = min(arguments.n_gpu, 1)  # one process trains on one GPU; `accelerate launch` uses them all
    return arguments


def check_arguments(train: Train, precision: str) -> None:
    """Try the optimizer and the schedule on one weight, so that a mistake in them stops a recipe before it starts."""
    with blame("train", ValueError, TypeError, ImportError, KeyError):
        if train.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy"):
            raise UserError("that schedule follows held-out scores, and nothing is tuned on those")
        if any(word in train.optim for word in ("schedule_free", "lomo", "layerwise")):
            raise UserError(f"the optimizer {train.optim} needs a training step of its own")
        arguments = training_arguments(train, 0, precision, 1, ".")
        model = torch.nn.Linear(1, 1)
        Trainer.get_optimizer_cls_and_kwargs(arguments, model)
        optimizer = torch.optim.SGD(model.parameters(), lr=train.learning_rate or 1.0)
        get_scheduler(arguments.lr_scheduler_type, optimizer, 1, 10**6, arguments.lr_scheduler_kwargs)
