"""From one vector a token to one prediction a text."""

import torch
from torch import Tensor, nn

from .configuration_tuneline import TunelineConfig


class PooledClassifier(nn.Module):
    """Pool the real tokens of each text, then classify. A row of nothing but padding pools to zeros."""

    def __init__(self, config: TunelineConfig) -> None:
        super().__init__()
        self.pooling = config.pooling
        if self.pooling == "attention":
            self.query = nn.Linear(config.hidden_size, 1, bias=False)  # the softmax would cancel a bias
        self.dropout = nn.Dropout(config.dropout)
        self.output = nn.Linear(config.hidden_size, config.num_labels)

    def forward(self, hidden: Tensor, mask: Tensor | None = None) -> Tensor:
        """[batch, length, width] and a mask [batch, length] -> logits [batch, labels]."""
        return self.output(self.dropout(self.pool(hidden, mask)))

    def pool(self, hidden: Tensor, mask: Tensor | None = None) -> Tensor:
        """[batch, length, width] and a mask [batch, length] -> [batch, width]."""
        real = torch.ones_like(hidden[..., :1], dtype=torch.bool) if mask is None else mask.bool().unsqueeze(-1)
        if self.pooling == "cls":
            first = real.int().argmax(1, keepdim=True)  # not 0 when the padding is on the left
            pooled = hidden.take_along_dim(first, dim=1).squeeze(1)
        elif self.pooling == "mean":
            pooled = hidden.masked_fill(~real, 0).sum(1) / real.sum(1).clamp(min=1)
        elif self.pooling == "max":
            pooled = hidden.masked_fill(~real, -torch.inf).amax(1)
        else:
            scores = self.query(hidden)  # [batch, length, 1]
            weights = scores.masked_fill(~real, torch.finfo(scores.dtype).min).softmax(1)
            pooled = (weights * hidden).sum(1)
        return pooled.masked_fill(~real.any(1), 0)
