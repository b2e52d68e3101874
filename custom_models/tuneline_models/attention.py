"""Multi-head attention: the formula, and the two modules that feed it."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, EncoderDecoderCache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .configuration_tuneline import TunelineConfig


def eager_attention(
    module: nn.Module,
    query: Tensor,  # [batch, heads, length, head_width]
    key: Tensor,  # [batch, heads, keys, head_width]
    value: Tensor,  # [batch, heads, keys, head_width]
    attention_mask: Tensor | None,  # [batch, 1, length, keys]: True where visible, or numbers to add to the scores
    scaling: float,
    dropout: float = 0.0,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    """softmax(Q K^T / sqrt(head_width)) V, as [batch, length, heads, head_width], and the weights of that sum."""
    scores = query @ key.transpose(-1, -2) * scaling  # [batch, heads, length, keys]
    if attention_mask is None:
        weights = scores.softmax(-1, dtype=torch.float32)
    else:
        visible = attention_mask
        if attention_mask.is_floating_point():
            scores = scores + attention_mask
            visible = attention_mask > torch.finfo(attention_mask.dtype).min
        # With -inf, a query that may see nothing would get NaN. It gets even weights, and then zeros, as in SDPA.
        scores = scores.masked_fill(~visible, torch.finfo(scores.dtype).min)
        weights = scores.softmax(-1, dtype=torch.float32) * visible
    weights = nn.functional.dropout(weights.to(value.dtype), dropout)
    return (weights @ value).transpose(1, 2), weights


class Attention(nn.Module):
    """What self- and cross-attention share: splitting into heads, attending, and joining the heads again."""

    is_cross_attention = False

    def __init__(self, config: TunelineConfig, layer_idx: int, is_causal: bool = False) -> None:
        super().__init__()
        self.config = config
        self.layer_idx = layer_idx
        self.is_causal = is_causal  # attention functions read this where they are given no mask
        self.heads = config.num_attention_heads
        self.head_width = config.hidden_size // self.heads
        self.scaling = self.head_width**-0.5
        self.out_proj = nn.Linear(config.hidden_size, config.hidden_size)

    def split_heads(self, projected: Tensor) -> list[Tensor]:
        """[batch, length, n * width] -> n views of [batch, heads, length, head_width]."""
        parts = projected.unflatten(-1, (-1, self.heads, self.head_width)).unbind(2)
        return [part.transpose(1, 2) for part in parts]

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        """The output [batch, length, width], and the weights if the chosen attention function computes them."""
        attention = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager_attention)
        dropout = self.config.attention_dropout if self.training else 0.0
        mixed, weights = attention(self, query, key, value, mask, scaling=self.scaling, dropout=dropout, **kwargs)
        return self.out_proj(mixed.flatten(2)), weights


class SelfAttention(Attention):
    """A row attends to itself."""

    def __init__(self, config: TunelineConfig, layer_idx: int, is_causal: bool = False) -> None:
        super().__init__(config, layer_idx, is_causal)
        # One matrix for all three: one product, and under autocast one cast of the input.
        self.qkv_proj = nn.Linear(config.hidden_size, 3 * config.hidden_size)

    def forward(
        self, hidden: Tensor, mask: Tensor | None = None, cache: Cache | None = None, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        query, key, value = self.split_heads(self.qkv_proj(hidden))
        if cache is not None:
            past = cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache
            key, value = past.update(key, value, self.layer_idx)
        return self.attend(query, key, value, mask, **kwargs)


class CrossAttention(Attention):
    """The decoder's row attends to the encoder's output, `memory` [batch, source, width]."""

    is_cross_attention = True

    def __init__(self, config: TunelineConfig, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        self.q_proj = nn.Linear(config.hidden_size, config.hidden_size)
        self.kv_proj = nn.Linear(config.hidden_size, 2 * config.hidden_size)

    def forward(
        self,
        hidden: Tensor,
        memory: Tensor,
        mask: Tensor | None = None,
        cache: EncoderDecoderCache | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        (query,) = self.split_heads(self.q_proj(hidden))
        if cache is not None and cache.is_updated.get(self.layer_idx):
            # The source does not change during generation, so the first step's keys and values serve every step.
            stored = cache.cross_attention_cache.layers[self.layer_idx]
            key, value = stored.keys, stored.values
        else:
            key, value = self.split_heads(self.kv_proj(memory))
            if cache is not None:
                key, value = cache.cross_attention_cache.update(key, value, self.layer_idx)
                cache.is_updated[self.layer_idx] = True
        return self.attend(query, key, value, mask, **kwargs)
