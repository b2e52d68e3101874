"""Dropout for CPUs, where torch's own draws one number at a time and takes longer than the layer before it."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

_LEVELS = 2**16


def dropout_on_cpu(values: Tensor, p: float) -> Tensor:
    """Sixteen random bits an element, seeded from torch's generator. `p` is rounded up to the next 1/65,536."""
    dropped = math.ceil(p * _LEVELS)
    if dropped in (0, _LEVELS):
        return values * 0 if dropped else values
    words = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(-(-values.numel() // 4))
    keep = torch.from_numpy(words.view(np.uint16)[: values.numel()] >= dropped).view(values.shape)
    return _Masked.apply(values, keep.view(torch.uint8), _LEVELS / (_LEVELS - dropped))


class _Masked(torch.autograd.Function):
    """values * keep * scale, remembering one byte an element."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, keep: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(keep)
        ctx.scale = scale
        return keep.to(values.dtype).mul_(values).mul_(scale)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (keep,) = ctx.saved_tensors
        return keep.to(gradient.dtype).mul_(gradient).mul_(ctx.scale), None, None
