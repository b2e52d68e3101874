"""A recipe's `train` block as transformers' `TrainingArguments`, from which its optimizer and schedule are made."""

from typing import Any

import torch
from transformers import Trainer, TrainingArguments, get_scheduler

from tuneline.devices import launch
from tuneline.errors import UserError, blame
from tuneline.recipe.sections import Train

_FOR_THE_LOOP = {"gradient_accumulation_steps", "logging_steps", "save_steps", "save_total_limit"}
_FOR_THE_LOOP |= {"eval_steps", "load_best_model_at_end", "metric_for_best_model", "early_stopping_patience"}


def training_arguments(
    train: Train, seed: int, precision: str, folder: str, kind: Any = TrainingArguments, **extra: Any
) -> Any:
    """`kind` is that class or TRL's subclass of it."""
    fields = {
        **train.model_dump(exclude=_FOR_THE_LOOP, exclude_none=True),
        "output_dir": folder,
        "seed": seed,
        "use_cpu": launch.is_on_cpu(),
        "bf16": precision == "bf16",
        "fp16": precision == "fp16",
        "activation_checkpointing": False,
        "disable_tqdm": True,
        "log_level_replica": "passive",
    }
    arguments = kind(**fields | extra)
    if precision == "fp32":
        arguments.mixed_precision = "no"  # whatever the launcher was told
    return arguments


def check_arguments(train: Train, precision: str) -> None:
    """Try the optimizer and the schedule on one weight, so that a mistake in them stops a recipe before it starts."""
    with blame("train", ValueError, TypeError, ImportError, KeyError):
        if train.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy"):
            raise UserError("a schedule that follows the validation scores is not supported")
        if any(word in train.optim for word in ("schedule_free", "lomo", "layerwise")):
            raise UserError(f"the optimizer {train.optim} needs a training step of its own")
        arguments = training_arguments(train, 0, precision, ".")
        model = torch.nn.Linear(1, 1)
        Trainer.get_optimizer_cls_and_kwargs(arguments, model)
        optimizer = torch.optim.SGD(model.parameters(), lr=train.learning_rate or 1.0)
        get_scheduler(arguments.lr_scheduler_type, optimizer, 1, 10**6, arguments.lr_scheduler_kwargs)
