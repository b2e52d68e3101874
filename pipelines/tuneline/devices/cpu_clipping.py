"""Gradient clipping for a CPU, where each sweep over the gradients counts."""

from typing import Any

import torch
from torch import Tensor

from tuneline.devices.device import current_device


def clips_while_stepping(optimizer: torch.optim.Optimizer) -> bool:
    return current_device().is_cpu and type(optimizer) is torch.optim.AdamW and bool(optimizer.defaults["fused"])


def clip_in_next_step(optimizer: Any, max_norm: float) -> Tensor:
    """Fused AdamW divides gradients by `grad_scale` as it reads them. Returns their norm before clipping."""
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    gradients = [weight.grad.flatten() for weight in weights if weight.grad is not None]
    norm = torch.stack([gradient.dot(gradient) for gradient in gradients]).sum().sqrt()
    optimizer.grad_scale = ((norm + 1e-6) / max_norm).clamp(min=1)
    return norm
