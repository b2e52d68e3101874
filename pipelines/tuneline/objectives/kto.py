"""KTO, for replies that are each marked good or bad. An example is a prompt with one reply."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tuneline.data.example import Example
from tuneline.objectives.base import REFERENCE, Needs, Objective, Targets

DESIRABLE, KL = "desirable", "kl"  # extras: 1 or 0, and the step's estimate


@dataclass(frozen=True)
class Unpaired(Objective):
    """With r = log policy - log reference over the reply, and kl the policy's estimated distance from the reference:

    desirable      desirable_weight * sigmoid(beta * (kl - r))
    undesirable    undesirable_weight * sigmoid(beta * (r - kl))
    """

    beta: float
    desirable_weight: float = 1.0
    undesirable_weight: float = 1.0

    logged = ("rewards/margins", "kl")

    @property
    def needs(self) -> Needs:
        return Needs(reference=True, no_dropout=True)

    def weight(self, example: Example) -> float:
        return 1.0

    def sums(self, outputs: Tensor, targets: Targets) -> dict[str, Tensor]:
        ratios = targets.sum_by_completion(outputs) - targets.extras[REFERENCE]
        values = self.by_reply(ratios, targets.extras[DESIRABLE] == 1, targets.extras[KL])
        return {name: (each * targets.is_real).sum() for name, each in values.items()}

    def by_reply(self, ratios: Tensor, desirable: Tensor, kl: Tensor) -> dict[str, Tensor]:
        margins = self.beta * torch.where(desirable, ratios - kl, kl - ratios)
        weights = torch.where(desirable, self.desirable_weight, self.undesirable_weight)
        return {"loss": weights * (-margins).sigmoid(), "rewards/margins": margins, "kl": kl}


def mismatched(examples: Sequence[Example], max_length: int) -> list[Example]:
    """Each prompt with the reply of the example before it. KTO estimates its KL term on these."""
    found = []
    for example, other in zip(examples, [examples[-1], *examples[:-1]], strict=True):
        ids = np.append(example.prompt_ids, other.target_ids)[:max_length]
        found.append(Example.path(ids, np.arange(len(ids)) >= len(example.prompt_ids)))
    return found
