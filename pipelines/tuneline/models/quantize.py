"""Frozen weights in 4 or 8 bits, through bitsandbytes."""

import logging
import sys
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import nn
from transformers import BitsAndBytesConfig
lazy from transformers.quantizers import AutoHfQuantizer

from tuneline.devices.device import current_device
from tuneline.errors import UserError, unknown
from tuneline.patching import Patch

SETTINGS: dict[str, dict[str, Any]] = {
    "4bit": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},  # as in QLoRA
    # Without outlier columns, which are chosen by batch, a row's result does not depend on its batch mates.
    "8bit": {"load_in_8bit": True, "llm_int8_threshold": 0.0},
}


def import_bitsandbytes() -> Any:
    """On some CPUs importing it fetches a kernel from the Hub, which `keep_trainable` would then never use.

    peft imports it for any adapter, so this comes first there too.
    """
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    try:
        return import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels


def quantization_config(quantization: str, dtype: torch.dtype, skip: list[str]) -> Any:
    """`skip` names the modules of the head."""
    if quantization not in SETTINGS:
        raise UserError(unknown("quantization", quantization, SETTINGS))
    import_bitsandbytes()
    return BitsAndBytesConfig(**SETTINGS[quantization], bnb_4bit_compute_dtype=dtype, llm_int8_skip_modules=skip)


def quantized_layer_names(skeleton: Any, quantization: str, skip: list[str]) -> list[str]:
    """Those that loading would quantize. The `skeleton` is changed."""
    AutoHfQuantizer.from_config(
        quantization_config(quantization, torch.float32, skip), pre_quantized=False
    ).preprocess_model(skeleton, device_map=None)
    return [name for name, layer in skeleton.named_modules() if _is_quantized(layer)]


def round_trip(weight: torch.Tensor, quantization: str) -> torch.Tensor:
    """What quantizing makes of a weight [out, in], in fp32 on the device."""
    bnb, device = import_bitsandbytes(), current_device().torch_device
    if quantization == "8bit":
        packed = bnb.nn.Int8Params(weight, requires_grad=False).to(device)
        return bnb.functional.int8_vectorwise_dequant(packed.data, packed.SCB).float()
    settings = SETTINGS[quantization]
    options = {
        "quant_type": settings["bnb_4bit_quant_type"],
        "compress_statistics": settings["bnb_4bit_use_double_quant"],
    }
    packed = bnb.nn.Params4bit(weight, requires_grad=False, **options).to(device)
    return bnb.functional.dequantize_4bit(packed.data, packed.quant_state).float()


def _is_quantized(layer: nn.Module) -> bool:
    return type(layer).__module__.startswith("bitsandbytes.")


def keep_trainable(model: nn.Module) -> None:
    """On CPUs with AVX512-BF16, a forward pass in eval mode would repack 4-bit weights and spoil every later use."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]


def dequantizing_patches(model: nn.Module) -> list[Patch]:
    """Quantized layers round their inputs as well as their weights. With these they do only the latter."""

    def forward(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
        weight = dequantized(layer)
        return nn.functional.linear(inputs, weight.to(inputs), None if layer.bias is None else layer.bias.to(inputs))

    return [(layer, "forward", partial(forward, layer)) for layer in model.modules() if _is_quantized(layer)]


def dequantized(layer: Any) -> torch.Tensor:
    """The fp32 weight [out, in] that a quantized layer computes with."""
    bnb = import_bitsandbytes()
    if isinstance(layer, bnb.nn.Linear4bit):
        return bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state).float()
    scales = layer.state.SCB if layer.weight.SCB is None else layer.weight.SCB
    return bnb.functional.int8_vectorwise_dequant(layer.weight.data, scales).float()
