"""The model that a stage trains: how it is made from the stage's start, and how the result is saved."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import set_seed

from tuneline.devices import launch
from tuneline.devices.streaming import outside_blocks
from tuneline.errors import UserError
from tuneline.models import load
from tuneline.models.describe import Head, head_of
from tuneline.models.locate import ModelRef
from tuneline.models.lora import Weights, add_lora, save_adapter
from tuneline.models.merge import load_merged, merge_adapter, rounded_layers
from tuneline.models.save import save_model
from tuneline.models.tokens import NewTokens
from tuneline.models.towers import copy_processor, freeze_towers
from tuneline.recipe.trained import Trained


@dataclass(frozen=True)
class ModelFactory:
    model_ref: ModelRef | None  # None for fresh weights
    config: Any
    head: Head
    labels: Sequence[str]
    spec: Trained
    precision: str
    seed: int
    tokens: NewTokens

    @property
    def saves_adapter(self) -> bool:
        """A LoRA classifier is saved merged, because an adapter's files have no place for its labels."""
        return self.spec.lora is not None and not self.labels

    @property
    def quantization(self) -> str | None:
        inherited = self.model_ref.metadata.get("quantization") if self.model_ref and self.saves_adapter else None
        return self.spec.quantization or inherited

    def skeleton(self) -> Any:
        """The model's shapes, with what is trained marked."""
        model = load.skeleton(
            self.config, self.head, self.labels, bool(self.model_ref and self.model_ref.trust_remote_code)
        )
        with torch.device("meta"):
            if self.spec.lora:
                return self._with_lora(model)
            self.tokens.prepare(model)
        _freeze_untrained_parts(model)
        return model

    def build(self) -> Any:
        """The same weights each time, newly drawn ones included."""
        set_seed(self.seed)
        if self.model_ref is None:
            model = load.build(self.config, self.head, self.labels)
            _freeze_untrained_parts(model)
        elif self.spec.lora is None:
            model = self._to_train_in_full(self.model_ref)
            self.tokens.prepare(model)
            _freeze_untrained_parts(model)
        else:
            model = self._with_lora(self._frozen(self.model_ref))
            for weight in model.parameters():
                if weight.requires_grad:
                    weight.data = weight.data.float()
            if launch.uses_fsdp2() or not launch.is_sharded():  # FSDP1 and ZeRO want one dtype
                load.halve_frozen_layers(model, self.precision)
        return load.place(model)

    def _to_train_in_full(self, model_ref: ModelRef) -> Any:
        """Under FSDP2 its blocks are widened to fp32 only as they are sharded, or each process would hold them all."""
        if not launch.uses_fsdp2() or model_ref.base() or self.labels:
            return self._plain(model_ref, torch.float32)
        model = self._plain(model_ref, "auto")
        for weight in outside_blocks(model):
            weight.data = weight.data.float()
        return model

    def _with_lora(self, model: Any) -> Any:
        assert self.spec.lora
        return add_lora(model, self.spec.lora, self.head, self.tokens.prepare(load.without_adapter(model)))

    def _plain(self, model_ref: ModelRef, dtype: Any) -> Any:
        return load_merged(model_ref, self.head, dtype, self.labels, new_head=True)

    def _frozen(self, model_ref: ModelRef) -> Any:
        if model_ref.base() and self.saves_adapter:
            if head_of(model_ref) != self.head:
                raise UserError(f"{model_ref.name} is an adapter for another task; put a `merge` stage between")
        elif model_ref.base():
            if self.quantization:
                raise UserError(f"{model_ref.name} is an adapter; put a `merge` stage before a quantized classifier")
            return self._plain(model_ref, torch.float32)
        return load.load_frozen(model_ref, self.head, self.precision, self.quantization, self.labels)

    def save(self, model: Any, weights: Weights, folder: Path) -> dict[str, Any]:
        """Write the trained `weights` of `model`, and return what the folder's metadata must say about them."""
        if self.model_ref and self.head == "causal":
            copy_processor(self.model_ref, folder)
        if self.model_ref and self.saves_adapter:
            base = self.model_ref.base() or self.model_ref
            save_adapter(model, weights, self.model_ref, folder)
            return {"quantization": self.quantization} | (
                {"base_id": base.metadata["id"]} if "id" in base.metadata else {}
            )
        if self.model_ref and self.spec.lora:
            trained = {name: weights[name] for name, weight in model.named_parameters() if weight.requires_grad}
            whole = self._with_lora(self._plain(self.model_ref, torch.float32))
            whole.load_state_dict(trained, strict=False)
            whole.config.get_text_config().pad_token_id = model.config.get_text_config().pad_token_id
            whole.config.problem_type = model.config.problem_type
            save_model(merge_adapter(whole, rounded_layers(self.model_ref, self.head, self.quantization)), folder)
        else:
            # Gathered from their shards, tied weights are separate copies, and both would be saved.
            tied = {name: weights[source] for name, source in model.all_tied_weights_keys.items()}
            save_model(model, folder, state_dict=weights | tied)
        return {}


def _freeze_untrained_parts(model: Any) -> None:
    """Other towers than the language model, and what is never saved, such as Marian's sinusoids."""
    freeze_towers(model)
    for name, weight in model.named_parameters():
        if name in (model._keys_to_ignore_on_save or ()):
            weight.requires_grad_(False)
