"""Linear layers for a CPU while nothing is trained: each matrix is rearranged once, as oneDNN's kernels read it.

A plain call rearranges it every time, which for a few tokens takes as long as the product. These are the two operators
that torch's own compiler uses for frozen weights.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from tuneline import hardware
from tuneline.engine.shortcuts import shadowed

_LEAST_WEIGHTS = 2**16  # in a layer; a smaller one gains nothing
_MOST_BYTES = 2**31  # of a model's rearranged copies


def _gains(weight: Tensor, dtype: torch.dtype) -> bool:
    x86 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    native = dtype == torch.float32 or (dtype == torch.bfloat16 and hardware.cpu_has_bf16())
    return weight.is_cpu and weight.numel() >= _LEAST_WEIGHTS and x86 and native


def frozen_linear(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """`linear` with this weight [out, in] and bias, in their dtype."""
    dtype = weight.dtype
    if not _gains(weight, dtype):
        return partial(nn.functional.linear, weight=weight, bias=bias)
    tiles = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous())
    return lambda inputs: torch.ops.mkldnn._linear_pointwise(inputs.to(dtype), tiles, bias, "none", [], "")


@contextmanager
def inferring(model: Any, precision: str) -> Iterator[None]:
    """All that goes with running a model without training it."""
    dtype = hardware.DTYPES[precision]
    layers = [layer for layer in model.eval().modules() if type(layer) in (nn.Linear, Conv1D)]
    layers = [layer for layer in layers if hardware.device().type == "cpu" and _gains(layer.weight, dtype)]
    with torch.no_grad(), hardware.reusing_memory(), hardware.autocast(precision), ExitStack() as stack:
        if sum(layer.weight.numel() for layer in layers) * dtype.itemsize <= _MOST_BYTES:
            for layer in layers:
                stack.enter_context(shadowed(layer, "forward", _on_first_call(layer, dtype)))
        yield


def _on_first_call(layer: Any, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """An output layer, often the largest, may never be called."""

    @cache
    def product() -> Callable[[Tensor], Tensor]:
        weight = layer.weight.to(dtype)
        return frozen_linear(
            weight.T if type(layer) is Conv1D else weight, None if layer.bias is None else layer.bias.to(dtype)
        )

    return lambda inputs: product()(inputs)
