"""Linear layers for a CPU while nothing is trained: each matrix is rearranged once, as oneDNN's kernels read it.

A plain call rearranges it every time, which for a few tokens takes as long as the product. These are the two operators
that torch's own compiler uses for frozen weights.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from tuneline.devices.device import current_device
from tuneline.patching import Patch

_LEAST_WEIGHTS = 2**16  # in a layer; a smaller one gains nothing
_MOST_BYTES = 2**31  # of a model's rearranged copies


def _gains(weight: Tensor, dtype: torch.dtype) -> bool:
    device = current_device()
    native = dtype == torch.float32 or (dtype == torch.bfloat16 and device.has_bf16)
    return device.has_onednn and native and weight.numel() >= _LEAST_WEIGHTS and not onednn_problem(dtype)


def frozen_linear(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """`linear` with this weight [out, in] and bias, in their dtype."""
    if not _gains(weight, weight.dtype):
        return partial(nn.functional.linear, weight=weight, bias=bias)
    return _rearranged(weight, bias)


def _rearranged(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    dtype, tiles = weight.dtype, torch.ops.mkldnn._reorder_linear_weight(weight.contiguous())
    return lambda inputs: torch.ops.mkldnn._linear_pointwise(inputs.to(dtype), tiles, bias, "none", [], "")


@cache
def onednn_problem(dtype: torch.dtype) -> str | None:
    """Tried once, on small whole numbers, whose products are exact in any dtype."""
    weight, inputs = (torch.arange(rows * 16).remainder(3).view(rows, 16).to(dtype) for rows in (32, 5))
    try:
        same = torch.equal(
            _rearranged(weight, weight[:, 0].clone())(inputs).to(dtype), (inputs @ weight.T + weight[:, 0]).to(dtype)
        )
    except RuntimeError as error:
        return str(error)
    return None if same else "its products are not those of a plain layer"


def frozen_layers(model: nn.Module, dtype: torch.dtype) -> list[Patch]:
    """Patches that make a model's linear layers `frozen_linear`, unless the copies would take too much memory."""
    layers: list[Any] = [layer for layer in model.modules() if type(layer) in (nn.Linear, Conv1D)]
    layers = [layer for layer in layers if _gains(layer.weight, dtype)]
    if sum(layer.weight.numel() for layer in layers) * dtype.itemsize > _MOST_BYTES:
        return []
    return [(layer, "forward", _on_first_call(layer, dtype)) for layer in layers]


def _on_first_call(layer: Any, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """An output layer, often the largest, may never be called."""

    @cache
    def product() -> Callable[[Tensor], Tensor]:
        weight = layer.weight.to(dtype)
        return frozen_linear(
            weight.T if type(layer) is Conv1D else weight, None if layer.bias is None else layer.bias.to(dtype)
        )

    return lambda inputs: product()(inputs)
