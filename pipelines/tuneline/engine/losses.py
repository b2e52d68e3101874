"""What is minimised, as pure functions of log-probabilities.

An objective gives a micro-batch's loss as a sum, and each example's weight. A step's loss is the sum of its sums
over the sum of its weights, so the gradient is the same however the step is split across passes and devices.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from tuneline.data.examples import IGNORE, Example
from tuneline.engine.batch import Batch, targets_of


def dpo_loss(policy: Tensor, reference: Tensor, lengths: Tensor, beta: float, loss_type: str = "sigmoid") -> Tensor:
    """One loss a pair, from [N, 2] summed log-probabilities and token counts of the chosen and the rejected reply.

    With r = log policy - log reference:
        sigmoid    -log sigmoid(beta * (r_chosen - r_rejected))
        ipo        (r_chosen / length_chosen - r_rejected / length_rejected - 1 / (2 beta))^2
    """
    ratios = policy - reference
    if loss_type == "ipo":
        chosen, rejected = (ratios / lengths).unbind(1)
        return (chosen - rejected - 1 / (2 * beta)) ** 2
    chosen, rejected = ratios.unbind(1)
    return -logsigmoid(beta * (chosen - rejected))


def by_reply(values: Tensor, batch: Batch) -> Tensor:
    """[S] -> [N, 2]: the sums over each chosen and each rejected reply."""
    replies = torch.arange(batch.reference.numel(), device=values.device)[:, None]
    return (values * (batch.owners == replies)).sum(1).view(-1, 2)  # not index_add, whose order varies on a GPU


@dataclass(frozen=True)
class Preference:
    beta: float
    loss_type: str
    smoothing = 0.0

    def weight(self, example: Example) -> float:
        return 1.0

    def total(self, log_probs: Tensor, batch: Batch) -> Tensor:
        lengths = by_reply(batch.targets != IGNORE, batch)
        return dpo_loss(by_reply(log_probs, batch), batch.reference, lengths, self.beta, self.loss_type).sum()


@dataclass(frozen=True)
class CrossEntropy:
    smoothing: float = 0.0
    class_weights: tuple[float, ...] = ()

    def weight(self, example: Example) -> float:
        if self.class_weights:
            return sum(self.class_weights[target] for target in targets_of(example))
        return float(np.count_nonzero(np.asarray(example.labels) != IGNORE))

    def total(self, log_probs: Tensor, batch: Batch) -> Tensor:
        if self.class_weights:
            log_probs = log_probs * on_device(self.class_weights, log_probs.device)[batch.targets]
        return -log_probs.sum()


@cache
def on_device(values: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, device=device)


Objective = CrossEntropy | Preference
