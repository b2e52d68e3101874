"""torch's two attention kernels for rows of many lengths. Each is tried on the device before it is used.

Which of them a GPU has depends on its generation, the system and torch's build, and no flag tells all of that.
"""

from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tuneline.devices.device import Device, is_out_of_memory
from tuneline.engine.packing.segments import Segments
from tuneline.errors import first_line

_TOLERANCE = {torch.float32: 1e-5, torch.float16: 0.01, torch.bfloat16: 0.03}
_TRIAL_WINDOW, _TRIAL_DROPOUT = 5, 0.25
_BOTTOM_RIGHT = 2  # the efficient kernel's number for flash's causal mask


class Call(NamedTuple):
    causal: bool
    scale: float
    window: int | None
    dropout: float


Kernel = Callable[[Tensor, Tensor, Tensor, Segments, Call], Tensor]  # [T, H, W] and twice [K, H', W] -> [T, H, W]


def flash(query: Tensor, key: Tensor, value: Tensor, segments: Segments, call: Call) -> Tensor:
    """The operator under `torch.nn.attention.varlen`, which has no dropout. It needs Ampere or later."""
    window = call.window
    reach = {"window_size_left": window - 1, "window_size_right": 0 if call.causal else window - 1} if window else {}
    return torch.ops.aten._flash_attention_forward(
        query,
        key,
        value,
        segments.cu_seqlens_q,
        segments.cu_seqlens_k,
        *segments.max_seqlen,
        call.dropout,
        call.causal,  # aligned to the bottom right where there are more keys than queries
        False,
        scale=call.scale,
        **reach,
    )[0]


def efficient(query: Tensor, key: Tensor, value: Tensor, segments: Segments, call: Call) -> Tensor:
    """xFormers' kernel, which older GPUs and Windows have too, and which takes fp32."""
    if (groups := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
    return torch.ops.aten._efficient_attention_forward(
        query[None],
        key[None],
        value[None],
        None,
        segments.cu_seqlens_q,
        segments.cu_seqlens_k,
        *segments.max_seqlen,
        call.dropout,
        _BOTTOM_RIGHT if call.causal else 0,
        torch.is_grad_enabled(),  # whether to keep what the backward pass needs
        scale=call.scale,
        window_size=call.window,
    )[0].squeeze(0)


KERNELS: dict[str, Kernel] = {"flash": flash, "efficient": efficient}


def kernel_for(device: Device, dtype: torch.dtype, widths: tuple[int, int], call: Call) -> Kernel | None:
    """The fastest that computes this call rightly, for heads whose keys and values have these `widths`."""
    if not device.has_attention_kernels:
        return None
    if (dtype, widths) not in device.attention_kernels:  # as in the start-up check, so never in a micro-batch
        device.attention_kernels[dtype, widths] = _choose(device, dtype, widths)
    return device.attention_kernels[dtype, widths][call.causal, bool(call.window), bool(call.dropout)]


def _choose(device: Device, dtype: torch.dtype, widths: tuple[int, int]) -> dict[tuple[bool, ...], Kernel | None]:
    chosen = {}
    for features in product((False, True), repeat=3):
        call = trial_call(*features)
        passed = (kernel for kernel in KERNELS.values() if not kernel_problem(kernel, device, dtype, widths, call))
        chosen[features] = next(passed, None)
    return chosen


def trial_call(causal: bool, window: bool, dropout: bool) -> Call:
    return Call(causal, 0.125, _TRIAL_WINDOW if window else None, _TRIAL_DROPOUT * dropout)


def kernel_problem(
    kernel: Kernel, device: Device, dtype: torch.dtype, widths: tuple[int, int], call: Call
) -> str | None:
    """How the kernel fails to give the formula's result and gradients, on a row with all that real ones have."""
    queries = np.array([70, 3, 1, 21])
    keys = queries if call.window and not call.causal else queries + np.array([0, 9, 30, 0])
    segments = Segments(queries, keys, device, count=6, max_seqlen=(90, 90))
    rng, tokens = torch.Generator().manual_seed(0), (int(queries.sum()), int(keys.sum()))
    shapes = [
        (tokens[0], 4, widths[0]),
        (tokens[1], 2, widths[0]),
        (tokens[1], 2, widths[1]),
        (tokens[0], 4, widths[1]),
    ]
    *inputs, upstream = (torch.randn(shape, generator=rng).to(dtype) for shape in shapes)

    def results(attend: Kernel, place: torch.device, precision: torch.dtype) -> list[Tensor]:
        leaves = [tensor.to(place, precision, copy=True).requires_grad_() for tensor in inputs]
        output = attend(leaves[0], leaves[1], leaves[2], segments, call)
        gradients = torch.autograd.grad(output, leaves, upstream.to(output))
        return [tensor.detach().cpu().double() for tensor in (output, *gradients)]

    with torch.enable_grad(), device.autocast("fp32"), device.fork_rng():
        device.seed(0)
        try:
            actual = results(kernel, device.torch_device, dtype)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            return first_line(error)
        expected = results(_formula, torch.device("cpu"), torch.float64)
    if call.dropout:
        return _dropout_problem(actual, expected[0], inputs[2], upstream, _TOLERANCE[dtype])
    for name, ours, right in zip(("result", *["gradient"] * 3), actual, expected, strict=True):
        if not (ours - right).norm() <= _TOLERANCE[dtype] * right.norm():
            return f"its {name} is not the formula's"
    return None


def _dropout_problem(
    results: list[Tensor], undropped: Tensor, value: Tensor, upstream: Tensor, tolerance: float
) -> str | None:
    """The output is linear in the values. So, head by head, <output, upstream> = <values, their gradient>, provided
    that the backward pass drops the same weights as the forward pass."""
    output, *_, value_gradient = results
    if not 0.1 < (output - undropped).norm() / undropped.norm() < 1:
        return "with dropout its result is not the formula's"
    forward = (output * upstream).unflatten(1, (value.shape[1], -1)).transpose(0, 1).flatten(1)
    backward = (value * value_gradient).sum((0, 2))
    if not ((forward.sum(1) - backward).abs() <= tolerance * forward.norm(dim=1)).all():
        return "its backward pass drops other weights than its forward pass"
    return None


def _formula(query: Tensor, key: Tensor, value: Tensor, segments: Segments, call: Call) -> Tensor:
    """With one mask for the whole row, and without dropout."""
    numbers = np.arange(len(segments.keys))
    query_segment, key_segment = np.repeat(numbers, segments.queries), np.repeat(numbers, segments.keys)
    own_key = np.arange(len(query)) + (segments.keys.cumsum() - segments.queries.cumsum())[query_segment]
    ahead = np.arange(len(key)) - own_key[:, None]
    visible = (key_segment == query_segment[:, None]) & (abs(ahead) < (call.window or len(key)))
    mask = torch.from_numpy(visible & (ahead <= 0) if call.causal else visible)
    heads = [tensor.transpose(0, 1) for tensor in (query, key, value)]
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(heads[0], heads[1], heads[2], mask, scale=call.scale, enable_gqa=True).transpose(0, 1)
