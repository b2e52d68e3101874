"""Faster equivalents of a few of a model's parts, put in their place for a while. The model itself is not changed."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

from tuneline.engine.dropout import dropout_on_cpu

_FEED_FORWARD_CLASSES = ("MLP", "FFN", "FeedForward")


@contextmanager
def shadowed(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give one object another attribute for a while."""
    own = vars(owner).get(name, owner)
    vars(owner)[name] = value
    try:
        yield
    finally:
        if own is owner:
            del vars(owner)[name]
        else:
            vars(owner)[name] = own


@contextmanager
def faster_layers(model: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for module in model.modules():
            if type(module).__name__ == "NewGELUActivation":
                stack.enter_context(shadowed(module, "forward", partial(nn.functional.gelu, approximate="tanh")))
            elif type(module) is nn.Dropout and model.device.type == "cpu":
                stack.enter_context(shadowed(module, "forward", partial(_dropout, module)))
            elif hasattr(module, "cast_input_dtype_enabled"):  # LoRA's cast to fp32, which autocast would undo
                stack.enter_context(shadowed(module, "_cast_input_dtype", _cast_unless_autocast))
            elif hasattr(module, "warn_if_padding_and_no_attention_mask"):  # it would wait for the GPU
                stack.enter_context(shadowed(module, "warn_if_padding_and_no_attention_mask", lambda *_: None))
        yield


def _dropout(module: nn.Dropout, values: Tensor) -> Tensor:
    return dropout_on_cpu(values, module.p) if module.training else values


def _cast_unless_autocast(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values if values is None or torch.is_autocast_enabled(values.device.type) else values.to(dtype)


@contextmanager
def narrow_ending(model: Any, scored: Callable[[], Tensor]) -> Iterator[None]:
    """Run the last block's feed-forward network on the `scored` positions alone, since no other is read after it.

    Only on a CPU: the number of those positions would make a GPU wait, and cannot be part of a CUDA graph.
    """
    found = _last_feed_forward(model) if model.device.type == "cpu" else None
    if found is None:
        yield
        return
    whole = getattr(*found)

    def narrow(hidden: Tensor) -> Tensor:
        positions = scored().clamp(min=0).unique()  # -1 pads the rows of a classifier that pools whole texts
        if len(positions) > 0.9 * hidden.shape[1]:
            return whole(hidden)
        part = whole(hidden.index_select(1, positions))
        return part.new_zeros(hidden.shape).index_copy(1, positions, part)

    with shadowed(*found, narrow):
        yield


def _last_feed_forward(model: Any) -> tuple[nn.Module, str] | None:
    """The module and its method, if the last block has them in one of the two usual forms."""
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    if len(stacks) != 1 or len(stacks[0]) != model.config.num_hidden_layers or model.config.chunk_size_feed_forward:
        return None
    block = stacks[0][-1]
    if hasattr(block, "feed_forward_chunk"):  # BERT and its kin
        return block, "feed_forward_chunk"
    networks = [child for child in block.children() if type(child).__name__.endswith(_FEED_FORWARD_CLASSES)]
    plain = len(networks) == 1 and len(signature(networks[0].forward).parameters) == 1
    return (networks[0], "forward") if plain else None
