"""The start-up check, behind `packing.recognition`: on a few tokens, a packed row must equal the plain model."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from tuneline.data.example import Example, Node
from tuneline.devices.device import DTYPES, current_device, is_out_of_memory
from tuneline.engine.generation.cache import KVCache
from tuneline.engine.generation.packed import next_logits
from tuneline.engine.packing import attention, recurrent
from tuneline.engine.packing.attention import Unpackable
from tuneline.engine.packing.batch import pack
from tuneline.engine.packing.model import PackedModel
from tuneline.engine.packing.segments import Segments
from tuneline.engine.padded import padded_logits
from tuneline.engine.probing import FP32_TOLERANCE, MODEL_ERRORS, in_fp32, probe_tokens, relative_gap
from tuneline.errors import UserError
from tuneline.models.describe import Head
from tuneline.models.load import without_adapter
from tuneline.patching import patch_attrs

_CHECKING = "tuneline_checking_"  # and the precision
_LENGTH, _PROMPT = 7, 5
_ONE_KERNEL_TOLERANCE = 0.03  # one layer in half precision, on the same inputs, so no error builds up
_SEEING_AHEAD = 1e-3  # above FP32_TOLERANCE, since this refuses a model, where the other checks only slow it
_TRIES = 3  # rounding can tip a router's choice between two experts; a fault shows on any tokens


def checked_packing(model: Any, head: Head, precision: str) -> PackedModel:
    """Raises Unpackable, with the reason."""
    try:
        packed = PackedModel(model, head)
        for seed in range(_TRIES):
            if not (problem := _packing_problem(packed, precision, seed)):
                break
        else:
            raise Unpackable(problem)
    except MODEL_ERRORS as error:
        if is_out_of_memory(error):
            raise
        raise Unpackable(f"it fails on a packed row ({error})") from error
    packed.decodes = packed.decodes and any(_cache_agrees(packed, seed) for seed in range(_TRIES))
    if _kernels_keep_boundaries(packed.inner, precision):
        packed.run_recurrent_layers(recurrent.with_boundaries)
    return packed


def require_causal(model: Any) -> None:
    """For a model that is not packed: a token's scores must not change with the tokens after it."""
    ids = current_device().tensor(probe_tokens(model, (1, _LENGTH)))
    try:
        with in_fp32(without_adapter(model)):
            whole, start = (model(input_ids=part, use_cache=False).logits[0] for part in (ids, ids[:, :_PROMPT]))
    except MODEL_ERRORS:  # some of its weights cannot be widened, and in half precision nothing could be told
        return
    if whole.isfinite().all() and relative_gap(whole[: len(start)], start) > _SEEING_AHEAD:
        raise UserError(f"this {model.config.model_type} model is not causal: it sees what it is to predict")


def _examples(packed: PackedModel, seed: int) -> list[Example]:
    """Three, whose paths are all of one length, so that the plain model needs no padding."""
    head, (first, second, other, branch) = packed.layout.head, probe_tokens(packed.inner, (4, _LENGTH), seed)
    at = np.arange(_LENGTH)
    if head == "causal":
        tree = [Node(second[:_PROMPT]), Node(second[_PROMPT:], 1, 0), Node(branch[_PROMPT:], 1, 0)]
        return [Example.path(first, at > 0), Example.tree(tree), Example.path(other, at > 0)]
    if packed.layout.pooled == "last" and head == "sequence" and packed.inner.config.num_labels == 1:  # a reward model
        last = at[_PROMPT:] == at[-1]
        tree = [Node(second[:_PROMPT]), Node(second[_PROMPT:], last, 0), Node(branch[_PROMPT:], last, 0)]
        return [Example.path(first, at == 0), Example.tree(tree), Example.path(other, at == 0)]
    source = {"source_ids": branch} if head == "seq2seq" else {}
    return [
        Example.path(ids, at == 0 if head == "sequence" else at % 2 == 0, **source) for ids in (first, second, other)
    ]


def _packing_problem(packed: PackedModel, precision: str, seed: int) -> str | None:
    first, second, other = _examples(packed, seed)
    device, examples = current_device(), [first, second, other, second]
    row = pack(examples, packed.layout, device).row
    with in_fp32(packed.inner):
        expected = padded_logits(packed.model, [first, second], packed.layout, device.torch_device)
        if not expected.isfinite().all():
            raise UserError("the model's scores are not finite: its weights are damaged")
        with packed.active(), patch_attrs(attention.attention_patches(packed.inner, _CHECKING + precision)):
            outputs = packed.logits(row).split([np.count_nonzero(example.weights) for example in examples])
    if (gap := relative_gap(outputs[3], outputs[1])) > FP32_TOLERANCE:
        return f"an example's outputs change with its neighbour or its place in the row, by {gap:.1g} of their size"
    if (gap := relative_gap(torch.cat(outputs[:2]), expected)) > FP32_TOLERANCE:
        return f"its packed and plain scores are not the same: they differ by {gap:.1g} of their size"
    return None


def _cache_agrees(packed: PackedModel, seed: int) -> bool:
    """Two prompts, then two more tokens each through the KV cache."""
    ids, device = probe_tokens(packed.inner, (2, _PROMPT + 2), seed), current_device()
    cache = KVCache(np.full(2, _PROMPT), np.full(2, 2), device)
    try:
        with in_fp32(packed.inner):
            expected = packed.model(input_ids=device.tensor(ids), use_cache=False).logits[:, -3:]
            with packed.active():
                actual = [next_logits(packed, cache, [0, 1], part) for part in np.split(ids, [_PROMPT, _PROMPT + 1], 1)]
    except (Unpackable, *MODEL_ERRORS):
        return False
    return relative_gap(torch.stack(actual, 1), expected) <= FP32_TOLERANCE


def _kernels_keep_boundaries(model: Any, precision: str) -> bool:
    """Whether each kind of recurrent layer, given the boundaries, equals its padded form and ignores its neighbour."""
    layers = {type(layer): layer for layer in recurrent.recurrent_layers(model)}.values()
    device, lengths = current_device(), np.array([3, 4, 2])
    segments, rng = Segments(lengths, lengths, device), torch.Generator().manual_seed(0)
    hidden = torch.randn(1, 9, model.config.get_text_config().hidden_size, generator=rng)
    hidden = hidden.to(device.torch_device, model.get_input_embeddings().weight.dtype)
    changed = torch.cat([-hidden[:, :3], hidden[:, 3:]], 1)

    def agrees(layer: nn.Module, training: bool) -> bool:
        modes = [(layer, "training", training)]  # Mamba has another kernel for training
        with torch.no_grad(), device.autocast(precision), patch_attrs(modes):
            actual, other = (recurrent.with_boundaries(layer.forward, each, segments) for each in (hidden, changed))
            expected = recurrent.on_padded_paths(layer.forward, hidden, segments)
        return torch.equal(actual[:, 3:], other[:, 3:]) and relative_gap(actual, expected) <= _ONE_KERNEL_TOLERANCE

    try:
        return bool(layers) and all(agrees(layer, training) for layer in layers for training in (False, True))
    except MODEL_ERRORS:  # as where the kernels are not installed
        return False


@dataclass(frozen=True)
class _Mask:
    """What the model would have built for a layer. A few tokens reach no window's edge, so this is compared instead."""

    local_size: int | None
    has_overlay: bool

    def __getitem__(self, _: Any) -> _Mask:  # Gemma 4 cuts its masks to the queries that it keeps
        return self


def _describe_mask(local_size: int | None = None, use_vmap: bool = False, **_: Any) -> _Mask:
    return _Mask(local_size, use_vmap)


def _checking_attention(
    dtype: torch.dtype, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    """Packed attention, once the layer's mask is compared with its arguments and the kernels are tried in `dtype`."""
    mask, options = attention_mask, attention.Options.of(module, query, kwargs)
    if isinstance(mask, _Mask):
        window = mask.local_size and mask.local_size + (not options.causal)
        if mask.has_overlay or window != options.window:
            raise Unpackable("its attention mask is not a plain window, or not the window that its layers name")
        mask = None
    attention.kernel_of(query.to(dtype), value, kwargs["packing"].own, options)
    return attention.packed_attention(module, query, key, value, mask, **kwargs)


for _precision, _dtype in DTYPES.items():
    AttentionInterface.register(_CHECKING + _precision, partial(_checking_attention, _dtype))
    AttentionMaskInterface.register(_CHECKING + _precision, _describe_mask)
