"""The losses of `dpo`, under TRL's names. Each gives one number for each pair."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid


class Replies(NamedTuple):
    """The chosen or the rejected reply of each pair: [N]. Log-probabilities are summed over a reply's tokens."""

    log_prob: Tensor
    reference: Tensor
    length: Tensor

    @property
    def ratio(self) -> Tensor:
        return self.log_prob - self.reference

    @property
    def mean_ratio(self) -> Tensor:
        return self.ratio / self.length

    @property
    def mean_log_prob(self) -> Tensor:
        return self.log_prob / self.length


@dataclass(frozen=True)
class Pairs:
    chosen: Replies
    rejected: Replies
    cross_entropy: Tensor  # of the chosen reply; its mean over a step's pairs is the mean over their tokens
    beta: float
    label_smoothing: float  # the chance that a pair is the wrong way round
    simpo_gamma: float
    discopop_tau: float

    @property
    def margin(self) -> Tensor:
        return self.beta * (self.chosen.ratio - self.rejected.ratio)


def sigmoid(p: Pairs) -> Tensor:
    return -logsigmoid(p.margin)


def sigmoid_norm(p: Pairs) -> Tensor:
    return -logsigmoid(p.beta * (p.chosen.mean_ratio - p.rejected.mean_ratio))


def hinge(p: Pairs) -> Tensor:
    return (1 - p.margin).relu()


def ipo(p: Pairs) -> Tensor:
    return (p.chosen.mean_ratio - p.rejected.mean_ratio - 1 / (2 * p.beta)) ** 2


def robust(p: Pairs) -> Tensor:
    """The sigmoid loss, made unbiased for flipped labels."""
    flips = p.label_smoothing
    return (flips * logsigmoid(-p.margin) - (1 - flips) * logsigmoid(p.margin)) / (1 - 2 * flips)


def udpo(p: Pairs) -> Tensor:
    """It levels off for pairs that look flipped, and is scaled so that its steepest slope is 1."""
    odds = p.label_smoothing / (1 - p.label_smoothing)
    flipped = logsigmoid(-p.margin) + (math.log(odds) if odds else -math.inf)
    return -(1 + odds**0.5) / (1 - odds**0.5) * torch.logaddexp(logsigmoid(p.margin), flipped)


def exo_pair(p: Pairs) -> Tensor:
    """KL from the model's preference to the smoothed label."""
    wins, loses, flips = logsigmoid(p.margin), logsigmoid(-p.margin), p.label_smoothing
    return wins.exp() * (wins - math.log1p(-flips)) + loses.exp() * (loses - math.log(flips))


def nca_pair(p: Pairs) -> Tensor:
    chosen, rejected = p.beta * p.chosen.ratio, p.beta * p.rejected.ratio
    return -logsigmoid(chosen) - (logsigmoid(-chosen) + logsigmoid(-rejected)) / 2


def bco_pair(p: Pairs) -> Tensor:
    return -logsigmoid(p.beta * p.chosen.ratio) - logsigmoid(-p.beta * p.rejected.ratio)


def sppo_hard(p: Pairs) -> Tensor:
    return (p.chosen.ratio - 0.5 / p.beta) ** 2 + (p.rejected.ratio + 0.5 / p.beta) ** 2


def apo_zero(p: Pairs) -> Tensor:
    return (-p.beta * p.chosen.ratio).sigmoid() + (p.beta * p.rejected.ratio).sigmoid()


def apo_down(p: Pairs) -> Tensor:
    return (p.beta * p.chosen.ratio).sigmoid() + (-p.margin).sigmoid()


def discopop(p: Pairs) -> Tensor:
    """The sigmoid loss below a margin of 0, and exp(-margin) above. They blend in log space, where none overflows."""
    blend = p.margin / p.discopop_tau
    return -logsigmoid(p.margin) * (-blend).sigmoid() + (logsigmoid(blend) - p.margin).exp()


def sft(p: Pairs) -> Tensor:
    return p.cross_entropy


def simpo(p: Pairs) -> Tensor:
    margin = p.beta * (p.chosen.mean_log_prob - p.rejected.mean_log_prob) - p.simpo_gamma
    return -(1 - p.label_smoothing) * logsigmoid(margin) - p.label_smoothing * logsigmoid(-margin)


def orpo(p: Pairs) -> Tensor:
    return p.cross_entropy - p.beta * logsigmoid(_log_odds(p.chosen) - _log_odds(p.rejected))


def _log_odds(replies: Replies) -> Tensor:
    log_prob = replies.mean_log_prob.clamp(max=-1e-7)  # a reply that is learned by heart rounds to 0
    return log_prob - (-log_prob.expm1()).log()


LOSSES: dict[str, Callable[[Pairs], Tensor]] = {
    loss.__name__: loss
    for loss in (
        *(sigmoid, sigmoid_norm, hinge, ipo, robust, udpo, exo_pair, nca_pair, bco_pair, sppo_hard),
        *(apo_zero, apo_down, discopop, sft, simpo, orpo),
    )
}
NOT_IN_DPO_TRAINER = {"simpo", "orpo"}
WITHOUT_REFERENCE = {"sft", *NOT_IN_DPO_TRAINER}
