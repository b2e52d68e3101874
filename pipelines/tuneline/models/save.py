"""Writing a full model so that stock tools read it as it was meant."""

from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from tuneline.patching import patch_attr
from tuneline.recipe.sections import as_list


def save_model(model: Any, folder: Path, **options: Any) -> None:
    """`save_pretrained` raises on generation settings that it loads without a word, such as a lone `temperature`."""
    with patch_attr(model, "generation_config", GenerationConfig()):
        model.save_pretrained(folder, **options)
    save_generation_config(model, folder)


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
