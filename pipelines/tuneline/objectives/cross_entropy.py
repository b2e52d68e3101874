"""Cross-entropy, for language models, classifiers, taggers and translators."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tuneline.data.example import Example
from tuneline.objectives.base import IGNORE, Needs, Objective, StockLoss, Targets


@dataclass(frozen=True)
class CrossEntropy(Objective):
    """loss = -sum(w * log p(target)) / sum(w), where w is a token's weight times its class's."""

    label_smoothing: float = 0.0
    class_weights: tuple[float, ...] = ()
    weighs_tokens: bool = False  # whether some count other than once or not at all

    @property
    def needs(self) -> Needs:
        return Needs(label_smoothing=self.label_smoothing)

    def weight(self, example: Example) -> float:
        weights = example.weights[example.weights != 0]
        if self.class_weights:
            weights = weights * np.take(self.class_weights, example.target_ids)
        return float(weights.sum(dtype=float))

    def sums(self, outputs: Tensor, targets: Targets) -> dict[str, Tensor]:
        weights = targets.weights
        if self.class_weights:
            weights = weights * _on_device(self.class_weights, weights.device)[targets.ids.clamp(min=0)]
        return {"loss": -(outputs * weights).sum()}

    def stock_loss(self) -> StockLoss | None:
        if self.weighs_tokens:
            return None
        return StockLoss("SFT", _sft_rows, compute_loss_func=self._weighted_mean if self.class_weights else None)

    def _weighted_mean(self, outputs: Any, labels: Tensor, num_items_in_batch: Any = None) -> Tensor:
        class_weights = _on_device(self.class_weights, labels.device)
        return torch.nn.functional.cross_entropy(outputs.logits.float(), labels, class_weights)


def _sft_rows(example: Example) -> list[dict[str, Any]]:
    return [
        {"input_ids": path.input_ids.tolist(), "labels": np.where(path.weights, path.input_ids, IGNORE).tolist()}
        for path in example.paths()
    ]


@cache
def _on_device(values: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, device=device)
