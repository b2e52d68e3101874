"""The stock engines: TRL's two trainers and the plain `Trainer`, with their own collators and losses, on our steps."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from tuneline.data.examples import IGNORE, Example
from tuneline.engine.losses import Preference, on_device
from tuneline.engine.padded import pad
from tuneline.engine.steps import Steps
from tuneline.engine.trainer import StepwiseTrainer
from tuneline.models.lora import activate


class _Tokenized:
    """The examples are ids already, cut to length with every row counted."""

    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        return dataset


class _Sft(_Tokenized, StepwiseTrainer, SFTTrainer):
    pass


class _Dpo(_Tokenized, StepwiseTrainer, DPOTrainer):
    def _precompute_ref_logps(self, dataset: Any, *_: Any) -> Any:
        """The engine scores the reference itself: TRL would reload it by name, or switch an earlier adapter off."""
        return dataset

    def reply_log_probs(self, examples: Sequence[Example]) -> Tensor:
        batch = self._prepare_inputs(self.data_collator(examples))
        labels = batch["input_ids"].masked_fill(batch["completion_mask"] == 0, IGNORE)
        output = self.model(
            input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], labels=labels, fused_lm_head=True
        )
        return output.log_probs.sum(1).view(2, -1).T


def trl_row(example: Example) -> dict[str, Any]:
    ids, labels, rejected = (list(map(int, part)) for part in (example.input_ids, example.labels, example.rejected_ids))
    if not rejected:
        return {"input_ids": ids, "labels": labels}
    replies = {
        "prompt_ids": ids[: example.prompt_length],
        "chosen_ids": ids[example.prompt_length :],
        "rejected_ids": rejected,
    }
    return replies | dict(zip(("ref_chosen_logps", "ref_rejected_logps"), example.reference, strict=True))


def stock_trainer(model: Any, tokenizer: Any, steps: Steps, arguments: Callable[..., Any]) -> StepwiseTrainer:
    objective = steps.objective
    if steps.layout.head != "causal":
        weights = getattr(objective, "class_weights", ())
        loss = partial(_weighted_loss, weights) if weights else None
        return StepwiseTrainer(model, arguments(), partial(pad, layout=steps.layout), compute_loss_func=loss)

    trained = {
        name: weight.detach().clone()
        for name, weight in model.named_parameters()
        if weight.requires_grad and hasattr(model, "peft_config")
    }
    shared = {"train_dataset": Dataset.from_list([trl_row(steps.dataset[0])]), "processing_class": tokenizer}
    trainer: StepwiseTrainer
    if isinstance(objective, Preference):
        losses = {"beta": objective.beta, "loss_type": [objective.loss_type], "precompute_ref_log_probs": True}
        trainer = _Dpo(model, args=arguments(DPOConfig, max_length=None, **losses), **shared)
    else:
        trainer = _Sft(model, args=arguments(SFTConfig, max_length=None), **shared)
    if trained:
        _restore_adapters(model, trained)
    collate = trainer.data_collator
    trainer.data_collator = lambda examples: collate(list(map(trl_row, examples)))
    return trainer


def _restore_adapters(model: Any, trained: dict[str, Tensor]) -> None:
    """TRL rounds a quantized model's adapter to bf16, and may add a copy of it that leaves an earlier one inactive."""
    if "ref" in model.peft_config:
        model.delete_adapter("ref")
        activate(model, trained)
    for name, weight in trained.items():
        model.get_parameter(name).data = weight


def _weighted_loss(weights: tuple[float, ...], outputs: Any, labels: Tensor, num_items_in_batch: Any = None) -> Tensor:
    return torch.nn.functional.cross_entropy(outputs.logits.float(), labels, on_device(weights, labels.device))
