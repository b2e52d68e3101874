"""Whether every part of a model is of a kind that is known to work on a packed row. This needs no weights."""

import re
from collections.abc import Iterator
from inspect import isfunction, unwrap
from typing import Any

from torch import nn

from tuneline.engine.packing.attention import Unpackable
from tuneline.engine.packing.recurrent import is_recurrent
from tuneline.models.describe import Head
from tuneline.models.towers import tower_names

# By the end of their class's name: parts that treat each token alone, and those that only hold other parts.
_TOKENWISE = re.compile(
    r"""(
        Linear(4bit|8bitLt)? | Conv1D | Embeddings? | Norm(Gated|1P)? | Dropout | Identity | Loss
        | Activation | [A-Za-z]*(ELU|eLU|iLU) | Tanh | Sigmoid
        | MLP | FFN | FeedForward | Intermediate | Output | Pooler | Head | Transform | Predictions | GLU | AltUp
        | M[oO][eE] | Experts? | Router | Gate | Gating | Statics
        | Model | Encoder | Decoder | Transformer | Stack | Layer | Block | ModuleList | ModuleDict | Sequential
    )$""",
    re.VERBOSE,
)
_OUR_OWN_AND_PEFTS = ("tuneline_models.", "peft.")


def require_recognised(model: Any, head: Head) -> None:
    """`model` is the one inside any adapter."""
    config = model.config.get_text_config()
    if head == "seq2seq" and config.model_type != "tuneline":
        raise Unpackable("of the encoder-decoders, only tuneline's own is packed")
    if getattr(config, "attn_temperature_tuning", False):
        raise Unpackable("its attention is scaled by a token's place in the row")
    if strangers := list(_unrecognised(model, set(tower_names(model)))):
        raise Unpackable(f"{strangers[0]} is not a kind of layer that is known to keep packed examples apart")


def _unrecognised(module: nn.Module, towers: set[str], prefix: str = "") -> Iterator[str]:
    for name, child in module.named_children():
        if prefix + name in towers or is_recurrent(child) or isinstance(child, nn.ParameterDict):
            continue
        kind = type(child)
        if "Attention" in kind.__name__ and not _TOKENWISE.search(kind.__name__):
            known = any(map(_uses_attention_interface, child.modules()))
        else:
            known = bool(_TOKENWISE.search(kind.__name__))
        if known or kind.__module__.startswith(_OUR_OWN_AND_PEFTS):
            yield from _unrecognised(child, towers, f"{prefix}{name}.")
        else:
            yield kind.__name__


def _uses_attention_interface(module: nn.Module) -> bool:
    methods = (unwrap(method) for kind in type(module).__mro__ for method in vars(kind).values() if isfunction(method))
    return any("ALL_ATTENTION_FUNCTIONS" in method.__code__.co_names for method in methods if isfunction(method))
