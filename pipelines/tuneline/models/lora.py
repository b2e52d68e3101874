"""Putting LoRA on a model, and saving it together with an earlier adapter as one."""

import re
import warnings
from collections.abc import Collection
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from tuneline.errors import UserError, blame
from tuneline.models.describe import TASK_TYPES, Head
from tuneline.models.load import EARLIER, head_modules
from tuneline.models.locate import ModelRef
from tuneline.models.quantize import import_bitsandbytes
from tuneline.recipe.sections import Lora

Weights = dict[str, torch.Tensor]
_BEYOND_PLAIN_LORA = (
    *("peft_type", "use_dora", "bias", "lora_bias"),
    *("modules_to_save", "trainable_token_indices", "target_parameters"),
)


def check_stackable(*adapters: dict[str, Any]) -> None:
    """Two plain LoRA updates are exactly one of the summed rank. Nothing else that an adapter may hold adds up so."""
    for settings in adapters:
        for key in _BEYOND_PLAIN_LORA:
            if settings.get(key) and settings[key] not in ("none", "LORA"):
                raise UserError(f"LoRA after LoRA cannot be one adapter with `{key}`; put a `merge` stage between")


def add_lora(model: Any, lora: Lora, head: Head) -> Any:
    """A new trainable adapter. If `model` already has one, that stays active and frozen beneath it."""
    from peft import LoraConfig, PeftModel, get_peft_model

    import_bitsandbytes()
    settings = lora.model_dump()
    if head in ("sequence", "token"):
        settings["modules_to_save"] = [*(lora.modules_to_save or []), *head_modules(model)]
    elif lora.target_modules == "all-linear":
        heads = head_modules(model.get_base_model() if isinstance(model, PeftModel) else model)
        settings["exclude_modules"] = lora.exclude_modules or rf"({'|'.join(heads)})(\..*)?"
    if lora.target_modules is None and model.config.model_type == "tuneline":
        settings["target_modules"] = "all-linear"
    config = LoraConfig(task_type=TASK_TYPES.get(head), **settings)
    with blame("lora", ValueError), warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", "fan_in_fan_out|Already found a `peft_config`|You have passed exclude_modules"
        )
        if not isinstance(model, PeftModel):
            return get_peft_model(model, config)
        model.add_adapter("default", config)
    activate(model, [name for name, _ in model.named_parameters() if "default" in name.split(".")])
    return model


def activate(model: Any, trained: Collection[str]) -> None:
    """Make all of a model's adapters count, and only the weights named in `trained` learn."""
    model.set_adapter("default")
    model.base_model.set_adapter(list(model.peft_config))
    for name, weight in model.named_parameters():
        weight.requires_grad_(name in trained)


def save_adapter(model: Any, weights: Weights, base: ModelRef, folder: Path) -> None:
    """`weights` is the model's state dict, gathered whole if the model is sharded."""
    from peft import get_peft_model_state_dict

    config = deepcopy(model.peft_config["default"])
    if EARLIER in model.peft_config:
        adapter, ranks = _stacked(model, weights)
        config.target_modules = "|".join(map(re.escape, ranks))
        config.exclude_modules = config.layers_to_transform = config.layers_pattern = None
        config.r = config.lora_alpha = max(ranks.values())
        config.rank_pattern = config.alpha_pattern = {
            f"^{re.escape(name)}": r for name, r in ranks.items() if r != config.r
        }
        config.use_rslora = False
    else:
        adapter = get_peft_model_state_dict(model, weights, save_embedding_layers=False)
    config.base_model_name_or_path, config.revision = base.name, base.revision
    config.inference_mode, config.init_lora_weights = True, True
    config.save_pretrained(str(folder))
    if model.can_generate():
        model.generation_config.to_json_file(folder / "generation_config.json")
    save_file(
        {name: weight.cpu().contiguous() for name, weight in adapter.items()},
        folder / "adapter_model.safetensors",
        {"format": "pt"},
    )


def _stacked(model: Any, weights: Weights) -> tuple[Weights, dict[str, int]]:
    """s1 B1 A1 + s2 B2 A2 = [s1 B1, s2 B2] [A1; A2], an adapter of scale 1. Also gives each layer's rank."""
    from peft.tuners.lora import LoraLayer

    adapter: Weights = {}
    ranks = {}
    for path, layer in model.named_modules():
        if isinstance(layer, LoraLayer):
            path = path.replace("_checkpoint_wrapped_module.", "")
            names = [name for name in (EARLIER, "default") if name in layer.scaling]
            stem, leaf = ("lora_embedding_", "") if len(layer.lora_embedding_A) else ("lora_", ".weight")
            a = [weights[f"{path}.{stem}A.{name}{leaf}"].float() for name in names]
            b = [weights[f"{path}.{stem}B.{name}{leaf}"].float() * layer.scaling[name] for name in names]
            adapter |= {f"{path}.{stem}A{leaf}": torch.cat(a), f"{path}.{stem}B{leaf}": torch.cat(b, dim=1)}
            ranks[path.removeprefix("base_model.model.")] = sum(map(len, a))
    return adapter, ranks
