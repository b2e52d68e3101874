"""LongRoPE, as in Phi-3: a sequence that is longer than some limit gets other frequencies, from its first token on."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tuneline.engine.packing.segments import Segments
from tuneline.patching import Patch


def long_rope_limit(model: Any) -> int | None:
    """Dynamic NTK has such a limit too, but there it is the model's context, which nothing may pass."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    by_layer_type = [each for each in rope.values() if isinstance(each, dict)] or [rope]
    limits = [each["original_max_position_embeddings"] for each in by_layer_type if each.get("rope_type") == "longrope"]
    return min(limits, default=None)


def rope_by_example(model: Any, limit: int, segments: Segments, example_ids: np.ndarray) -> list[Patch]:
    """For one row. Stock code goes by its highest position; with these, each example goes by its own longest path."""
    long = np.isin(example_ids, example_ids[segments.keys > limit])
    if long.all() or not long.any():
        return []
    is_long = segments.device.tensor(np.repeat(long, segments.queries))[:, None]
    rotaries = [module for module in model.modules() if type(module).__name__.endswith("RotaryEmbedding")]
    return [(module, "forward", partial(_either, module.forward, limit, is_long)) for module in rotaries]


def _either(
    forward: Callable[..., Any], limit: int, is_long: Tensor, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, ...]:
    long, short = (forward(x, at, *args, **kwargs) for at in (position_ids, position_ids.clamp(max=limit - 1)))
    return tuple(torch.where(is_long, *pair) for pair in zip(long, short, strict=True))
