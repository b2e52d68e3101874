"""Faster equivalents of a few of a model's parts."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

from tuneline.devices.cpu_dropout import dropout_on_cpu
from tuneline.devices.device import current_device
from tuneline.patching import Patch

_FEED_FORWARD_CLASSES = ("MLP", "FFN", "FeedForward")


def faster_layers(model: Any) -> list[Patch]:
    patches: list[Patch] = []
    for module in model.modules():
        if type(module).__name__ == "NewGELUActivation":
            patches.append((module, "forward", partial(nn.functional.gelu, approximate="tanh")))
        elif type(module) is nn.Dropout and current_device().is_cpu:
            patches.append((module, "forward", partial(_dropout, module)))
        elif hasattr(module, "cast_input_dtype_enabled"):  # LoRA's cast to fp32, which autocast would undo
            patches.append((module, "_cast_input_dtype", _cast_unless_autocast))
        elif hasattr(module, "warn_if_padding_and_no_attention_mask"):  # it would wait for the GPU
            patches.append((module, "warn_if_padding_and_no_attention_mask", lambda *_: None))
    return patches


def _dropout(module: nn.Dropout, values: Tensor) -> Tensor:
    return dropout_on_cpu(values, module.p) if module.training else values


def _cast_unless_autocast(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values if values is None or torch.is_autocast_enabled(values.device.type) else values.to(dtype)


@dataclass(frozen=True)
class LastFeedForward:
    """The last block's feed-forward network. After it only the output positions are read, so it can skip the others."""

    block: nn.Module
    owner: nn.Module
    method: str

    @classmethod
    def of(cls, model: Any) -> LastFeedForward | None:
        """If it has one of the two usual forms. Only on a CPU, since counting the positions would make a GPU wait."""
        stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
        config = model.config.get_text_config()
        if not current_device().is_cpu or config.chunk_size_feed_forward:
            return None
        if len(stacks) != 1 or len(stacks[0]) != config.num_hidden_layers:
            return None
        block = stacks[0][-1]
        if hasattr(block, "feed_forward_chunk"):  # BERT and its kin
            return cls(block, block, "feed_forward_chunk")
        networks = [child for child in block.children() if type(child).__name__.endswith(_FEED_FORWARD_CLASSES)]
        plain = len(networks) == 1 and len(signature(networks[0].forward).parameters) == 1
        plain = plain and not any("Router" in type(part).__name__ for part in networks[0].modules())
        return cls(block, networks[0], "forward") if plain else None

    def only_at(self, positions: Tensor, tokens: int) -> list[Patch]:
        """For one forward pass. A checkpointed block is left whole, since it runs again after that has ended."""
        positions = positions.clamp(min=0).unique()  # -1 pads the rows of a classifier that pools whole texts
        checkpointed = self.block.training and getattr(self.block, "gradient_checkpointing", False)
        if checkpointed or len(positions) > 0.9 * tokens:
            return []
        return [(self.owner, self.method, partial(_at, getattr(self.owner, self.method), positions))]


def _at(network: Callable[[Tensor], Tensor], positions: Tensor, hidden: Tensor) -> Tensor:
    part = network(hidden.index_select(1, positions))
    return part.new_zeros(hidden.shape).index_copy(1, positions, part)
