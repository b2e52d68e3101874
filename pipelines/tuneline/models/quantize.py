"""Frozen weights in 4 or 8 bits, through bitsandbytes."""

from typing import Any

import torch
from torch import nn
from transformers import BitsAndBytesConfig


def quantization_config(quantization: str, dtype: torch.dtype, skip: list[str]) -> Any:
    """NF4 with double quantization, as in QLoRA, or LLM.int8. `skip` names the modules of the head."""
    if quantization == "8bit":
        # Without outlier columns, which are chosen by batch, a row's result does not depend on its batch mates.
        return BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0, llm_int8_skip_modules=skip)
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=skip,
    )


def keep_trainable(model: nn.Module) -> None:
    """On CPUs with AVX512-BF16, a forward pass in eval mode would repack 4-bit weights and spoil every later use."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]


def dequantized(layer: Any) -> torch.Tensor | None:
    """The fp32 weight [out, in] that a quantized layer computes with; None for any other layer."""
    import bitsandbytes as bnb

    if isinstance(layer, bnb.nn.Linear4bit):
        return bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state).float().cpu()
    if isinstance(layer, bnb.nn.Linear8bitLt):
        scales = layer.state.SCB if layer.weight.SCB is None else layer.weight.SCB
        return bnb.functional.int8_vectorwise_dequant(layer.weight.data, scales).float().cpu()
    return None
