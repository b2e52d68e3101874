"""Comparing a faster way to run a micro-batch with the plain way, before a run relies on it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tuneline.devices.device import current_device
from tuneline.engine.probing import relative_gap

_SAMPLED = 256  # numbers of each weight's gradient
# What half precision's rounding may do, through a deep model and back. An unrelated gradient is off by more than 1.
_LOSS_TOLERANCE, _GRADIENT_TOLERANCE = 0.02, 0.2


class Measured(NamedTuple):
    loss: Tensor
    gradient: Tensor  # an even sample of it


def measure(model: Any, backward: Callable[[], Tensor]) -> Measured:
    """`backward` returns the loss first. No gradient or random draw is left of it."""
    model.zero_grad()
    try:
        with current_device().fork_rng():
            loss = backward()[0]
        gradients = (weight.grad for weight in model.parameters() if weight.grad is not None)
        shards = (each.to_local() if hasattr(each, "to_local") else each for each in gradients)
        sample = torch.cat([each.flatten()[:: 1 + each.numel() // _SAMPLED].float() for each in shards])
        return Measured(loss.detach().cpu(), sample.cpu())
    finally:
        model.zero_grad()


def require_same(actual: Measured, expected: Measured) -> None:
    loss_gap, gradient_gap = map(relative_gap, actual, expected, strict=True)
    if loss_gap > _LOSS_TOLERANCE or gradient_gap > _GRADIENT_TOLERANCE:
        raise RuntimeError("its loss or gradient differs from that of a plain run")
