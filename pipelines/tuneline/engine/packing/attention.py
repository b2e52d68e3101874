"""Attention within the segments of a packed row, for any model that uses transformers' attention interface."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from tuneline.devices.cpu_dropout import dropout_on_cpu
from tuneline.engine.packing.segments import Block, Packing, Segments
from tuneline.patching import Patch, patch_attrs

PACKED = "tuneline_packed"
_IMPLEMENTATION = "_attn_implementation_internal"
# On a CPU, SDPA is faster in fp32 than in bf16, and so is the formula up to this many keys.
_SMALL = 128


class Unpackable(Exception):
    """The model does something that the packed engine does not."""


def attention_patches(model: Any) -> list[Patch]:
    """What `model.set_attn_implementation(PACKED)` does, in a form that is quick enough to apply at every step."""
    found = (getattr(module, "config", None) for module in model.modules())
    configs = {id(config): config for config in found if hasattr(config, _IMPLEMENTATION)}.values()
    with patch_attrs([(config, _IMPLEMENTATION, getattr(config, _IMPLEMENTATION)) for config in configs]):
        model.set_attn_implementation(PACKED)
        if getattr(model.config, _IMPLEMENTATION) != PACKED:
            raise Unpackable("it does not use transformers' attention interface")
    return [(config, _IMPLEMENTATION, PACKED) for config in configs]


@torch.compiler.disable  # the blocks around it compile with dynamic shapes; its kernel is fused already
def packed_attention(
    module: nn.Module,
    query: Tensor,  # [1, H, T, W]
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    packing: Packing | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """[1, T, H, W], as if each example had been given alone."""
    if packing is None or attention_mask is not None:
        raise Unpackable("its layers are not told where the examples begin, or it builds a mask of its own")
    if extras := [name for name in ("softcap", "s_aux", "position_bias", "alibi") if others.get(name) is not None]:
        raise Unpackable(f"its attention uses {extras[0]}")
    segments = packing.for_layer(module)
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    # Rotary embeddings leave queries and keys in fp32 under autocast.
    query, key, value = (tensor.squeeze(0).transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    key, value = packing.with_earlier(key, value)
    if segments.device.runs_flash_attention(query.dtype, query.shape[-1]):
        attend = _flash
    else:
        attend = _blockwise if segments.key_starts is None else _in_place
    with torch.autocast(query.device.type, enabled=False):
        mixed = attend(query, key, value, segments, causal, sliding_window, scaling or query.shape[-1] ** -0.5, dropout)
    return mixed.unsqueeze(0), None


def _gathered(tokens: Tensor, index: Tensor | None) -> Tensor:
    return tokens if index is None else tokens.index_select(0, index)


def _flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    causal: bool,
    window: int | None,
    scale: float,
    dropout: float,
) -> Tensor:
    """One kernel for the row. This is the operator under `torch.nn.attention.varlen`, which has no dropout."""
    reach = {"window_size_left": window - 1, "window_size_right": 0 if causal else window - 1} if window else {}
    return torch.ops.aten._flash_attention_forward(
        query,
        _gathered(key, segments.key_index),
        _gathered(value, segments.key_index),
        segments.cu_seqlens_q,
        segments.cu_seqlens_k,
        *segments.max_seqlen,
        dropout,
        causal,  # aligned to the bottom right where there are more keys than queries
        False,
        scale=scale,
        **reach,
    )[0]


def _in_place(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    causal: bool,
    window: int | None,
    scale: float,
    dropout: float,
) -> Tensor:
    """For decoding, where gathering the keys would take longer than reading them. A last token needs no mask."""
    assert segments.key_starts is not None
    ends = segments.key_starts + segments.keys
    firsts = ends - np.minimum(segments.keys, window or segments.keys)
    keys, values = (tokens.transpose(0, 1)[None] for tokens in (key, value))
    queries = query.to(key.dtype).unflatten(1, (key.shape[1], -1))  # heads that share their keys become rows
    mixed = [
        scaled_dot_product_attention(one, keys[:, :, first:end], values[:, :, first:end], scale=scale)
        for one, first, end in zip(queries.split(1), firsts.tolist(), ends.tolist(), strict=True)
    ]
    return torch.cat(mixed).flatten(1, 2).to(query.dtype)


def _blockwise(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    causal: bool,
    window: int | None,
    scale: float,
    dropout: float,
) -> Tensor:
    if segments.device.is_capturing_graph():  # it would keep this batch's boundaries for all
        raise RuntimeError("flash attention does not take this model or this GPU")
    grid = segments.grid

    def cut(tokens: Tensor, index: Tensor | None, axis: int) -> list[Tensor]:
        """[T, H, W] -> for each block [segments, H, L, W]."""
        parts = _gathered(tokens, index).split([block.shape[0] * block.shape[axis] for block in grid.blocks])
        return [
            part.unflatten(0, (block.shape[0], -1)).transpose(1, 2)
            for part, block in zip(parts, grid.blocks, strict=True)
        ]

    inputs = zip(
        grid.blocks,
        cut(query, grid.query_index, 1),
        cut(key, grid.key_index, 2),
        cut(value, grid.key_index, 2),
        strict=True,
    )
    mixed = [_attend(*block, causal, window, scale, dropout).transpose(1, 2).flatten(0, 1) for block in inputs]
    return _gathered(torch.cat(mixed) if len(mixed) > 1 else mixed[0].contiguous(), grid.restore)


def _attend(
    block: Block,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    causal: bool,
    window: int | None,
    scale: float,
    dropout: float,
) -> Tensor:
    groups = query.shape[1] // key.shape[1]
    if groups > 1:
        key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
    dtype, written_out = value.dtype, bool(dropout) and block.device.is_cpu
    if block.device.is_cpu and dtype.itemsize < 4 and (not written_out or block.shape[2] <= _SMALL):
        query, key, value = query.float(), key.float(), value.float()
    if written_out:  # SDPA would fall back to this formula too, always in fp32 and with slower random numbers
        scores = (query * scale) @ key.mT
        mask = block.mask(causal, window, scores.dtype)
        return (dropout_on_cpu((scores if mask is None else scores.add_(mask)).softmax(-1), dropout) @ value).to(dtype)
    triangle = causal and bool((block.queries == block.keys).all()) and (window is None or window >= block.shape[2])
    mask = None if triangle else block.mask(causal, window, query.dtype)
    return scaled_dot_product_attention(query, key, value, mask, dropout, is_causal=triangle, scale=scale).to(dtype)


AttentionInterface.register(PACKED, packed_attention)
