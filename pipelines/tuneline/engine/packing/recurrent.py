"""Causal convolutions and recurrent layers on a packed row.

Such a layer carries a state from each token to the next, so it cannot share a prompt's keys as attention does. It is
run on each root-to-leaf path instead, and every token takes its output from the first path through it.
"""

import re
import sys
from collections.abc import Callable
from functools import partial
from inspect import unwrap
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tuneline.engine.packing.attention import Unpackable
from tuneline.engine.packing.segments import Packing, Segments, ranges
from tuneline.patching import Patch

# Each takes hidden states [batch, L, D], gives the same shape, and looks only backwards.
_RECURRENT = re.compile(r"(ShortConv|GatedDeltaNet|DeltaAttention|Mamba2?(Mixer|Layer)|(Bamba|FalconH1)Mixer)$")
# The functions that transformers hands to causal-conv1d, fla and mamba-ssm where those are installed.
_KERNEL = re.compile(r"causal_conv1d_fn|torch_(chunk|recurrent)_\w+|mamba2?_\w*(scan|scan_combined|_fn)")

Forward = Callable[..., Tensor]


def is_recurrent(module: nn.Module) -> bool:
    return type(module).__module__.startswith("transformers.") and bool(_RECURRENT.search(type(module).__name__))


def recurrent_layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if is_recurrent(module)]


def recurrent_patches(model: nn.Module, run: Callable[[Forward, Tensor, Segments], Tensor]) -> list[Patch]:
    return [(layer, "forward", partial(_packed_forward, run, layer.forward)) for layer in recurrent_layers(model)]


@torch.compiler.disable
def _packed_forward(
    run: Any, forward: Forward, hidden_states: Tensor, *_: Any, packing: Packing | None = None, **__: Any
) -> Tensor:
    if packing is None:
        raise Unpackable("its recurrent layers are not told where the examples begin")
    packing.used = True
    return run(forward, hidden_states, packing.own)


def on_padded_paths(forward: Forward, hidden: Tensor, segments: Segments) -> Tensor:
    """With no special kernel. Padding comes after a path's last token, where it cannot reach back."""
    paths = segments.padded_paths
    parts = hidden.squeeze(0).index_select(0, paths.index).split([count * length for count, length in paths.shapes])
    outputs = [forward(part.unflatten(0, shape)).flatten(0, 1) for part, shape in zip(parts, paths.shapes, strict=True)]
    return torch.cat(outputs).index_select(0, paths.restore)[None]


def with_boundaries(forward: Forward, hidden: Tensor, segments: Segments) -> Tensor:
    """All paths in one row, for kernels that start anew at each boundary. Without those, transformers raises."""
    device, lengths = segments.device, segments.keys
    seq_idx = device.tensor(np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)[None])
    boundaries = {"seq_idx": seq_idx, "cu_seq_lens_q": segments.cu_seqlens_k}
    if segments.key_index is None:
        return forward(hidden, **boundaries)
    own = device.tensor(ranges(lengths.cumsum() - segments.queries, segments.queries))
    return forward(hidden.index_select(1, segments.key_index), **boundaries).index_select(1, own)


def reference_kernels(model: nn.Module) -> list[Patch]:
    """Patches that bring back transformers' own forms of those kernels, which compute in fp32 on any device."""
    sources = {sys.modules[type(layer).__module__] for layer in recurrent_layers(model)}
    return [
        (source, name, unwrap(function))
        for source in sources
        for name, function in vars(source).items()
        if _KERNEL.fullmatch(name)
    ]
