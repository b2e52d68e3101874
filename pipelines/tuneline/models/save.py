"""Writing a full model so that stock tools read it as it was meant."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import GenerationConfig

from tuneline import storage
from tuneline.devices import allocator
from tuneline.devices.device import current_device
from tuneline.patching import patch_attr
from tuneline.recipe.sections import as_list

_WEIGHTS = "model.safetensors"
_SHARD_BYTES = 2**29  # at least; a shard ends with a whole part


def save_model(model: Any, folder: Path, **options: Any) -> None:
    """`save_pretrained` raises on generation settings that it loads without a word, such as a lone `temperature`."""
    with patch_attr(model, "generation_config", GenerationConfig()):
        model.save_pretrained(folder, **options)
    save_generation_config(model, folder)


def save_in_parts(model: Any, folder: Path, parts: Iterable[list[str]], dtype: torch.dtype) -> None:
    """The same in `dtype`, for a model whose weights become ready part by part, by name. They are used up.

    `save_pretrained` writes each shard, since it knows the names and shapes that a family's files have.
    """
    shards: list[Path] = []
    weights: dict[str, Tensor] = {}

    def write() -> None:
        save_model(model, folder, state_dict=dict(weights))
        shards.append((folder / _WEIGHTS).rename(folder / f"shard-{len(shards)}"))
        for name, weight in model.named_parameters():
            if name in weights:
                allocator.page_out(weight.data_ptr(), weight.nbytes)
                weight.data = weight.new_empty(()).expand(weight.shape)
        weights.clear()
        current_device().release_memory()

    for names in parts:
        tensors = model.state_dict(keep_vars=True)
        for name in names:
            tensors[name].data = tensors[name].data.to(dtype if tensors[name].is_floating_point() else None)
            weights[name] = tensors[name].data
        if sum(weight.nbytes for weight in weights.values()) >= _SHARD_BYTES:
            write()
    if weights:
        write()
    _name_shards(shards, folder)


def _name_shards(shards: list[Path], folder: Path) -> None:
    if len(shards) == 1:
        shards[0].rename(folder / _WEIGHTS)
        return
    weight_map: dict[str, str] = {}
    size = 0
    for number, shard in enumerate(shards, 1):
        path = shard.rename(folder / f"model-{number:05}-of-{len(shards):05}.safetensors")
        with safe_open(path, "pt") as file:
            weight_map |= dict.fromkeys(file.keys(), path.name)
            size += sum(file.get_tensor(name).nbytes for name in file.keys())  # noqa: SIM118
    storage.write_json(folder / f"{_WEIGHTS}.index.json", {"metadata": {"total_size": size}, "weight_map": weight_map})


def save_generation_config(model: Any, folder: Path) -> None:
    if model.can_generate():
        model.generation_config.to_json_file(folder / "generation_config.json")


def align_special_ids(model: Any, tokenizer: Any) -> None:
    """Make a causal model's configuration name the tokenizer's special tokens.

    Where EOS only stands in for padding, the configuration stays without a padding id: transformers would not train
    that token's embedding.
    """
    config, generation = model.config.get_text_config(), model.generation_config
    if tokenizer.eos_token_id not in as_list(getattr(config, "eos_token_id", None)):
        config.eos_token_id = tokenizer.eos_token_id
    if tokenizer.bos_token_id is not None:
        config.bos_token_id = generation.bos_token_id = tokenizer.bos_token_id
    if getattr(config, "pad_token_id", None) is not None or tokenizer.pad_token_id != tokenizer.eos_token_id:
        config.pad_token_id = tokenizer.pad_token_id
    generation.pad_token_id = tokenizer.pad_token_id
