"""What the start-up checks share: a few made-up tokens, and running a model of any dtype in fp32.

In half precision a sound model's scores move with the shape of its batch by as much as a small leak would move them.
In fp32 they move by a millionth, so the checks can be tight whatever the weights are stored in.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tuneline.devices.device import current_device
from tuneline.engine.packing.recurrent import reference_kernels
from tuneline.models.quantize import dequantizing_patches
from tuneline.models.tokens import without_token_adapter
from tuneline.patching import patch_attrs

FP32_TOLERANCE = 1e-4
MODEL_ERRORS = (RuntimeError, TypeError, ValueError, LookupError, AttributeError, AssertionError)
_HALF = (torch.float16, torch.bfloat16)


def relative_gap(actual: Tensor, expected: Tensor) -> float:
    """Infinite where they cannot be compared."""
    if actual.shape != expected.shape or not actual.isfinite().all():
        return float("inf")
    return ((actual.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-12)).item()


def probe_tokens(model: Any, shape: tuple[int, ...], seed: int = 0) -> np.ndarray:
    """Ordinary tokens: none that the configuration gives a role, such as padding or a picture's place."""
    configs = (model.config, model.config.get_text_config())
    special = [value for config in configs for name, value in vars(config).items() if "token_i" in name]
    ordinary = np.setdiff1d(np.arange(min(configs[1].vocab_size, 2000)), [x for x in special if isinstance(x, int)])
    return np.random.default_rng(seed).choice(ordinary, shape)


def stand_in_for_output_layer(model: Any) -> Callable[[Tensor], Tensor] | None:
    """Gives the hidden state, repeated to the vocabulary's width. That shows as much, and reads no large matrix."""
    if (layer := model.get_output_embeddings()) is None:
        return None
    width = layer.weight.shape[0]
    return lambda hidden: hidden.index_select(-1, torch.arange(width, device=hidden.device) % hidden.shape[-1])


@contextmanager
def in_fp32(model: Any) -> Iterator[None]:
    """Half-precision weights are widened a block at a time, while it runs. The output layer is replaced."""
    layer, stand_in = model.get_output_embeddings(), stand_in_for_output_layer(model)
    patches = [
        *dequantizing_patches(model),
        *reference_kernels(model),
        *([(layer, "forward", stand_in)] if layer else []),
    ]
    with torch.no_grad(), current_device().exact_fp32(), patch_attrs(patches), ExitStack() as stack:
        for module in _units(model.eval(), layer):
            if _is_embedding(module):
                stack.enter_context(module.register_forward_hook(lambda _, __, vectors: vectors.float()))
            else:
                _widen_while_running(module, stack)
        yield


def _is_embedding(module: nn.Module) -> bool:
    return isinstance(without_token_adapter(module), nn.Embedding)


def _units(module: nn.Module, skipped: nn.Module | None) -> Iterator[nn.Module]:
    """Blocks, and the other modules that have weights of their own."""
    for child in module.children():
        is_block = isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList)
        is_leaf = any(True for _ in child.parameters()) and not any(child.children())
        if child is not skipped and (is_block or is_leaf or _is_embedding(child)):
            yield child
        elif child is not skipped:
            yield from _units(child, skipped)


def _widen_while_running(module: nn.Module, stack: ExitStack) -> None:
    stored = [(weight, weight.data) for weight in module.parameters() if weight.dtype in _HALF]

    def widen(*_: Any) -> None:
        for weight, data in stored:
            weight.data = data.to(weight.device, torch.float32)  # a streamed block has just been moved

    def restore(*_: Any) -> None:
        for weight, data in stored:
            weight.data = data

    if stored:
        stack.callback(restore)
        stack.enter_context(module.register_forward_pre_hook(widen))
        stack.enter_context(module.register_forward_hook(restore))
