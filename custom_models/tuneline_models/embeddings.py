"""From tokens and their positions to vectors."""

import torch
from torch import Tensor, nn

from .configuration_tuneline import TunelineConfig


class SinusoidalPositions(nn.Module):
    """Channel 2i of position p is sin(p / 10000^(2i / width)), and channel 2i + 1 is the cosine."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def forward(self, position_ids: Tensor) -> Tensor:
        # Computed on each call: a stored table would limit the length and would need refilling after every load.
        channels = torch.arange(0, self.width, 2, dtype=torch.float32, device=position_ids.device)
        angles = position_ids.unsqueeze(-1) * 10_000 ** (-channels / self.width)
        return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-2)[..., : self.width]


class LearnedPositions(nn.Embedding):
    """One trained vector for each position."""

    def forward(self, position_ids: Tensor) -> Tensor:
        try:
            return super().forward(position_ids)
        except IndexError as error:  # looking at the ids beforehand would make every GPU step wait for the host
            raise ValueError(
                f"position {int(position_ids.max())} is beyond the {self.num_embeddings} that this model has learned: "
                "shorten the text, or train with a larger max_position_embeddings"
            ) from error


class Embeddings(nn.Module):
    """The table of token vectors, and the step that adds their positions."""

    def __init__(self, config: TunelineConfig, vocab_size: int) -> None:
        super().__init__()
        width = config.hidden_size
        # No padding_idx: the pad token is often EOS too, whose vector has to learn.
        self.embed_tokens = nn.Embedding(vocab_size, width)
        self.scale = width**0.5 if config.scale_embeddings else None
        self.positions: nn.Module | None = None
        if config.positions == "sinusoidal":
            self.positions = SinusoidalPositions(width)
        elif config.positions == "learned":
            self.positions = LearnedPositions(config.max_position_embeddings, width)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, vectors: Tensor, position_ids: Tensor) -> Tensor:
        """Token vectors [batch, length, width] and positions [batch or 1, length] -> the first block's input."""
        if self.scale is not None:
            vectors = vectors * self.scale
        if self.positions is not None:
            vectors = vectors + self.positions(position_ids).to(vectors.dtype)
        return self.dropout(vectors)


def count_positions(vectors: Tensor, attention_mask: Tensor | None, past_length: int) -> Tensor:
    """Number the real tokens from 0, so that padding moves none of them, whichever side it is on."""
    length = vectors.shape[1]
    if attention_mask is None or attention_mask.ndim != 2:
        return torch.arange(length, device=vectors.device).unsqueeze(0) + past_length
    return (attention_mask.long().cumsum(-1) - 1).clamp(min=0)[:, -length:]
