"""Attention within the segments of a packed row, for any model that uses transformers' attention interface."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from tuneline.devices.cpu_dropout import dropout_on_cpu
from tuneline.engine.packing.kernels import Call, Kernel, kernel_for
from tuneline.engine.packing.segments import Block, Packing, Segments
from tuneline.patching import Patch

PACKED = "tuneline_packed"
_IMPLEMENTATION = "_attn_implementation_internal"
_KNOWN_TENSORS = ("s_aux", "position_ids")  # the second is of no use here: the layer has applied it already
# On a CPU, SDPA is faster in fp32 than in bf16, and so is the formula up to this many keys.
_SMALL = 128


class Unpackable(Exception):
    """The model does something that the packed engine does not."""


@dataclass(frozen=True)
class Options:
    """softmax(cap(scale * q k) + mask) v, where cap(x) = softcap * tanh(x / softcap).

    A head's sink is one more score in the softmax, which has no value.
    """

    causal: bool
    scale: float
    window: int | None = None
    dropout: float = 0.0
    softcap: float | None = None
    sinks: Tensor | None = None  # [H]

    @classmethod
    def of(cls, module: nn.Module, query: Tensor, kwargs: dict[str, Any]) -> Options:
        """From what a layer passes to transformers' attention functions."""
        for name, value in kwargs.items():
            if isinstance(value, Tensor) and name not in _KNOWN_TENSORS:
                raise Unpackable(f"its attention uses {name}")
        causal = getattr(module, "is_causal", True) if kwargs.get("is_causal") is None else kwargs["is_causal"]
        scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
        window, dropout = kwargs.get("sliding_window") or None, kwargs.get("dropout") or 0.0
        return cls(causal, scale, window, dropout, kwargs.get("softcap"), kwargs.get("s_aux"))

    @property
    def needs_formula(self) -> bool:
        """torch's fused kernels have neither."""
        return bool(self.softcap) or self.sinks is not None

    @property
    def call(self) -> Call:
        return Call(self.causal, self.scale, self.window, self.dropout)


def attention_patches(model: Any, name: str = PACKED) -> list[Patch]:
    """What `model.set_attn_implementation(name)` does, in a form that is quick enough to apply at every step."""
    found = (getattr(module, "config", None) for module in model.modules())
    configs = {id(config): config for config in found if hasattr(config, _IMPLEMENTATION)}.values()
    return [(config, _IMPLEMENTATION, name) for config in configs]


def packed_attention(
    module: nn.Module,
    query: Tensor,  # [1, H, T, W]
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    packing: Packing | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """[1, T, H, W], as if each path had been given alone."""
    if packing is None or attention_mask is not None:
        raise Unpackable("its layers are not told where the examples begin, or it builds a mask of its own")
    segments, options = packing.for_layer(module), Options.of(module, query, kwargs)
    # Under autocast, rotary embeddings and quantized layers leave some of the three in fp32.
    kind = query.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else value.dtype
    query, key, value = (tensor.squeeze(0).transpose(0, 1).to(dtype) for tensor in (query, key, value))
    key, value = packing.with_earlier(key, value)
    with torch.autocast(kind, enabled=False):
        if kernel := kernel_of(query, value, segments, options):
            key, value = _gathered(key, segments.key_index), _gathered(value, segments.key_index)
            return kernel(query, key, value, segments, options.call).unsqueeze(0), None
        attend = _in_place if segments.in_cache and not options.needs_formula else blockwise
        return attend(query, key, value, segments, options).unsqueeze(0), None


def kernel_of(query: Tensor, value: Tensor, segments: Segments, options: Options) -> Kernel | None:
    """One that takes the whole row at once, if the device has one for this layer."""
    widths = (query.shape[-1], value.shape[-1])
    return None if options.needs_formula else kernel_for(segments.device, query.dtype, widths, options.call)


def _gathered(tokens: Tensor, index: Tensor | None) -> Tensor:
    return tokens if index is None else tokens.index_select(0, index)


def _in_place(query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: Options) -> Tensor:
    """For decoding, where gathering the keys would take longer than reading them.

    All the queries of a tree that read a key head are rows of one product, so each key is read once.
    """
    assert segments.in_cache
    queries, mixed = query.to(key.dtype).unflatten(1, (key.shape[1], -1)), []
    for block in segments.in_cache(options.window, queries.shape[2], key.dtype):
        trees, sequences = block.queries.shape
        keys, values = (
            tokens[block.slots].unflatten(0, (trees, -1))[:, block.visible].transpose(1, 2) for tokens in (key, value)
        )
        rows = queries[block.queries].transpose(1, 2).flatten(2, 3)
        rows = scaled_dot_product_attention(rows, keys, values, block.mask, scale=options.scale)
        mixed.append(rows.unflatten(2, (sequences, -1)).transpose(1, 2).flatten(0, 1)[block.real])
    return torch.cat(mixed).flatten(1, 2).to(query.dtype)


@torch.compiler.disable  # its shapes come from the host
def blockwise(query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: Options) -> Tensor:
    """A few dense blocks, for any device."""
    grid = segments.grid

    def cut(tokens: Tensor, index: Tensor | None, axis: int) -> list[Tensor]:
        """[T, H, W] -> for each block [segments, H, L, W]."""
        parts = _gathered(tokens, index).to(query.dtype).split([b.shape[0] * b.shape[axis] for b in grid.blocks])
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
    mixed = [_attend(*block, options).transpose(1, 2).flatten(0, 1) for block in inputs]
    return _gathered(torch.cat(mixed) if len(mixed) > 1 else mixed[0].contiguous(), grid.restore)


def _attend(block: Block, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
    groups, dtype, on_cpu = query.shape[1] // key.shape[1], value.dtype, block.device.is_cpu
    # With dropout on a CPU, SDPA would fall back to the formula too, always in fp32 and with slower random numbers.
    written_out = options.needs_formula or (bool(options.dropout) and on_cpu)
    shared_heads = groups > 1 and on_cpu and not written_out  # whose kernel needs no copy of them for each query head
    if groups > 1 and not shared_heads:
        key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
    if on_cpu and dtype.itemsize < 4 and (not written_out or block.shape[2] <= _SMALL):
        query, key, value = query.float(), key.float(), value.float()
    if written_out:
        return (_attention_weights(block, query, key, options) @ value).to(dtype)
    causal, window = options.causal, options.window
    triangle = causal and bool((block.queries == block.keys).all()) and (window is None or window >= block.shape[2])
    mask = None if triangle else block.mask(causal, window, query.dtype)
    mixed = scaled_dot_product_attention(
        query, key, value, mask, options.dropout, triangle, scale=options.scale, enable_gqa=shared_heads
    )
    return mixed.to(dtype)


def _attention_weights(block: Block, query: Tensor, key: Tensor, options: Options) -> Tensor:
    scores = (query * options.scale) @ key.mT
    if options.softcap:
        scores = (scores / options.softcap).tanh() * options.softcap
    if (mask := block.mask(options.causal, options.window, scores.dtype)) is not None:
        scores = scores.add_(mask)
    if options.sinks is None:
        weights = scores.softmax(-1)
    else:
        sinks = options.sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:-1], 1)
        weights = torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]
    return (dropout_on_cpu if block.device.is_cpu else nn.functional.dropout)(weights, options.dropout)


AttentionInterface.register(PACKED, packed_attention)
