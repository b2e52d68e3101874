"""Compiling each of a model's blocks, attention included, for rows of any length."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from tuneline.engine.training.comparison import measure, require_same
from tuneline.engine.training.engine import no_dropout
from tuneline.patching import Patch, patch_attrs


def repays_compiling(model: Any, steps: int) -> bool:
    """By the number of steps and not by the clock, so that a resumed run decides as the first one did."""
    return steps >= (2000 if model.num_parameters() > 1e9 else 5000)


def compiled_blocks(model: Any, attempt: Callable[[], Tensor]) -> list[Patch]:
    """Raises unless `attempt`, a micro-batch, gives with these patches what it gives without."""
    blocks = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    patches = [(block, "forward", torch.compile(block.forward, dynamic=True)) for block in blocks]
    with patch_attrs(no_dropout(model)):  # compiled code draws other random numbers
        expected = measure(model, attempt)
        with patch_attrs(patches):
            require_same(measure(model, attempt), expected)
    with patch_attrs(patches):  # with its dropout, a block is compiled anew
        measure(model, attempt)
    return patches
