"""Direct preference optimization. An example is a prompt with two completions, in the order of `REPLIES`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from tuneline.data.example import Example
from tuneline.objectives.base import REFERENCE, Needs, Objective, StockLoss, Targets

REPLIES = ("chosen", "rejected")


@dataclass(frozen=True)
class Preference(Objective):
    """With r = log policy - log reference, each summed over a reply's tokens:

    sigmoid    -log sigmoid(beta * (r_chosen - r_rejected))
    ipo        (r_chosen / length_chosen - r_rejected / length_rejected - 1 / (2 beta))^2
    """

    beta: float
    loss_type: str = "sigmoid"

    logged = ("rewards/margins", "rewards/accuracies", "logps/chosen", "logps/rejected")  # TRL's names

    @property
    def needs(self) -> Needs:
        return Needs(reference=True, no_dropout=True)  # dropout would add noise to the policy's side alone

    def weight(self, example: Example) -> float:
        return 1.0

    def sums(self, outputs: Tensor, targets: Targets) -> dict[str, Tensor]:
        lengths = targets.sum_by_completion(torch.ones_like(outputs)).where(targets.is_real, 1)
        pairs = self.by_pair(targets.sum_by_completion(outputs), targets.extras[REFERENCE], lengths)
        return {name: (values * targets.is_real[::2]).sum() for name, values in pairs.items()}

    def by_pair(self, policy: Tensor, reference: Tensor, lengths: Tensor) -> dict[str, Tensor]:
        """From each completion's log-probabilities and length [C], the loss and the logged values [N]."""
        ratios = policy - reference
        margins = self.beta * chosen_minus_rejected(ratios)
        if self.loss_type == "ipo":
            loss = (chosen_minus_rejected(ratios / lengths) - 1 / (2 * self.beta)) ** 2
        else:
            loss = -logsigmoid(margins)
        chosen, rejected = policy.view(-1, 2).unbind(1)
        values = (margins, (margins > 0).to(margins.dtype), chosen, rejected)
        return {"loss": loss} | dict(zip(self.logged, values, strict=True))

    def stock_loss(self) -> StockLoss:
        config = {"beta": self.beta, "loss_type": [self.loss_type], "precompute_ref_log_probs": True}
        return StockLoss("DPO", _dpo_rows, config)


def chosen_minus_rejected(values: Tensor) -> Tensor:
    """[C] -> [N]."""
    chosen, rejected = values.view(-1, 2).unbind(1)
    return chosen - rejected


def _dpo_rows(example: Example) -> list[dict[str, Any]]:
    row: dict[str, Any] = {"prompt_ids": example.prompt_ids.tolist()}
    for number, (reply, path) in enumerate(zip(REPLIES, example.paths(), strict=True)):
        row[f"{reply}_ids"] = path.target_ids.tolist()
        if REFERENCE in example.extras:  # the reference itself is scored without it, and TRL's loss raises without it
            row[f"ref_{reply}_logps"] = float(example.extras[REFERENCE][number])
    return [row]
