"""Multimodal models, of which only the language model is tuned."""

import shutil
from pathlib import Path
from typing import Any

import transformers
from torch import nn
from transformers.models.auto.modeling_auto import MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES

from tuneline.models.locate import PROCESSOR_FILES, ModelRef


def is_multimodal(config: Any) -> bool:
    """Whether the checkpoint is of a class that `AutoModelForCausalLM` would refuse, or strip of its other towers."""
    own_class = MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES.get(config.model_type)
    return own_class in (config.architectures or []) and not config.is_encoder_decoder


def causal_auto_class(config: Any) -> Any:
    return transformers.AutoModelForMultimodalLM if is_multimodal(config) else transformers.AutoModelForCausalLM


def _text_parts(model: Any) -> list[nn.Module]:
    if model.config.get_text_config() is model.config or model.config.is_encoder_decoder:
        return [model]
    heads = [model.get_output_embeddings(), getattr(model, "score", None), getattr(model, "classifier", None)]
    return [model.get_decoder(), *(head for head in heads if head is not None)]


def tower_names(model: Any) -> list[str]:
    """The outermost modules that text never goes through."""
    parts = _text_parts(model)

    def below(module: nn.Module, prefix: str) -> list[str]:
        if any(module is part for part in parts):
            return []
        if not any(inner is part for inner in module.modules() for part in parts):
            return [prefix.removesuffix(".")]
        return [found for name, child in module.named_children() for found in below(child, f"{prefix}{name}.")]

    return below(model, "")


def freeze_towers(model: Any) -> None:
    text = {id(weight) for part in _text_parts(model) for weight in part.parameters()}
    for weight in model.parameters():
        if id(weight) not in text:
            weight.requires_grad_(False)


def copy_processor(model_ref: ModelRef, folder: Path) -> None:
    """The files that tell stock tools how to prepare pictures and sound."""
    base = model_ref.base() or model_ref
    if "text_config" in (base.read("config.json") or {}):
        for name in PROCESSOR_FILES:
            if path := model_ref.file(name) or base.file(name):
                shutil.copyfile(path, folder / name)
