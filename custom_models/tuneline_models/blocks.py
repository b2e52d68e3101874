"""One layer of an encoder or a decoder."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers.cache_utils import Cache
from transformers.modeling_layers import GradientCheckpointingLayer

from .attention import CrossAttention, SelfAttention
from .configuration_tuneline import TunelineConfig


def layer_norm(config: TunelineConfig) -> nn.LayerNorm:
    return nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)


class FeedForward(nn.Module):
    """The same two-layer network, applied to each position on its own."""

    def __init__(self, config: TunelineConfig) -> None:
        super().__init__()
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size)
        self.activation = nn.ReLU() if config.activation == "relu" else nn.GELU()
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.down_proj(self.activation(self.up_proj(hidden)))


class Block(GradientCheckpointingLayer):
    """Self-attention, then cross-attention if there is an encoder to read, then feed-forward."""

    def __init__(self, config: TunelineConfig, layer_idx: int, is_causal: bool, reads_encoder: bool) -> None:
        super().__init__()
        self.pre_norm = config.norm == "pre"
        self.self_attention = SelfAttention(config, layer_idx, is_causal)
        self.self_attention_norm = layer_norm(config)
        if reads_encoder:
            self.cross_attention = CrossAttention(config, layer_idx)
            self.cross_attention_norm = layer_norm(config)
        self.feed_forward = FeedForward(config)
        self.feed_forward_norm = layer_norm(config)
        self.dropout = nn.Dropout(config.dropout)

    def residual(self, hidden: Tensor, sublayer: Callable[[Tensor], Tensor], norm: nn.Module) -> Tensor:
        if self.pre_norm:
            return hidden + self.dropout(sublayer(norm(hidden)))
        return norm(hidden + self.dropout(sublayer(hidden)))

    def forward(
        self,
        hidden: Tensor,  # [batch, length, width]
        mask: Tensor | None = None,  # [batch, 1, length, keys]
        memory: Tensor | None = None,  # [batch, source, width]
        memory_mask: Tensor | None = None,  # [batch, 1, length, source]
        cache: Cache | None = None,
        **kwargs: Any,
    ) -> Tensor:
        def attend_to_self(x: Tensor) -> Tensor:
            return self.self_attention(x, mask, cache, **kwargs)[0]

        def attend_to_source(x: Tensor) -> Tensor:
            return self.cross_attention(x, memory, memory_mask, cache, **kwargs)[0]

        hidden = self.residual(hidden, attend_to_self, self.self_attention_norm)
        if memory is not None:
            hidden = self.residual(hidden, attend_to_source, self.cross_attention_norm)
        return self.residual(hidden, self.feed_forward, self.feed_forward_norm)
