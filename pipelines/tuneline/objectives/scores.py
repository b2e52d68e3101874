"""Losses on the numbers that a text has in its extra SCORES, one for each of the head's outputs."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from tuneline.data.example import SCORES, Example
from tuneline.objectives.base import Needs, Objective, StockLoss, Targets


class _OfScores(Objective):
    @property
    def needs(self) -> Needs:
        return Needs(logits=True)

    def weight(self, example: Example) -> float:
        return 1.0

    def sums(self, outputs: Tensor, targets: Targets) -> dict[str, Tensor]:
        losses = self.by_output(outputs.float(), targets.extras[SCORES].view_as(outputs))
        return {"loss": (losses.mean(1) * targets.is_real).sum()}

    @abstractmethod
    def by_output(self, outputs: Tensor, scores: Tensor) -> Tensor:
        """[N, V] twice -> [N, V]."""


@dataclass(frozen=True)
class SquaredError(_OfScores):
    """loss = ((output - score) / unit)^2"""

    unit: float = 1.0

    def by_output(self, outputs: Tensor, scores: Tensor) -> Tensor:
        return ((outputs - scores) / self.unit) ** 2

    def stock_loss(self) -> StockLoss:
        return StockLoss(compute_loss_func=None if self.unit == 1 else self._mean)

    def _mean(self, outputs: Any, labels: Tensor, num_items_in_batch: Any = None) -> Tensor:
        return self.by_output(outputs.logits.float(), labels).mean()


class BinaryCrossEntropy(_OfScores):
    """Each label is a yes or no of its own. The loss is the mean over the labels."""

    def by_output(self, outputs: Tensor, scores: Tensor) -> Tensor:
        return binary_cross_entropy_with_logits(outputs, scores, reduction="none")

    def stock_loss(self) -> StockLoss:
        return StockLoss()
