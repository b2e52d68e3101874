"""Comparing a faster way to run a micro-batch with the plain way, before a run relies on it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tuneline.devices.device import current_device

_TOLERANCE = 0.05  # half precision's rounding, through a deep model and back


def measure(model: Any, backward: Callable[[], Tensor]) -> Tensor:
    """The loss that `backward` returns first and the norm of its gradient. No gradient or random draw is left."""
    model.zero_grad()
    try:
        with current_device().fork_rng():
            loss = backward()[0]
        gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
        return torch.stack([loss.detach(), torch.nn.utils.get_total_norm(gradients)]).cpu()
    finally:
        model.zero_grad()


def require_same(actual: Tensor, expected: Tensor) -> None:
    if not torch.allclose(actual, expected, rtol=_TOLERANCE):
        raise RuntimeError("its loss or gradient differs from that of a plain run")
