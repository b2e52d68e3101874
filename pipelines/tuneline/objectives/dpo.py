"""Direct preference optimization. An example is a prompt with two completions, in the order of `REPLIES`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from tuneline.data.example import Example
from tuneline.objectives.base import PER_TOKEN, REFERENCE, Needs, Objective, StockLoss, Targets

REPLIES = ("chosen", "rejected")


@dataclass(frozen=True)
class Preference(Objective):
    """A weighted sum of `losses`. With r = log policy - log reference, each summed over a reply's tokens:

    sigmoid    -log sigmoid(beta * (r_chosen - r_rejected))
    ipo        (r_chosen / length_chosen - r_rejected / length_rejected - 1 / (2 beta))^2
    sft        -log policy of the chosen reply / the mean length of the step's chosen replies
    """

    beta: float
    losses: Mapping[str, float]

    logged = ("rewards/margins", "rewards/accuracies", "logps/chosen", "logps/rejected")  # TRL's names

    @property
    def needs(self) -> Needs:
        return Needs(reference=True, no_dropout=True)  # dropout would add noise to the policy's side alone

    def for_step(self, examples: Sequence[Example]) -> Sequence[Example]:
        per_token = [1 / _mean_chosen_length(examples), 0.0]
        return [example.with_extras(**{PER_TOKEN: per_token}) for example in examples]

    def weight(self, example: Example) -> float:
        return 1.0

    def sums(self, outputs: Tensor, targets: Targets) -> dict[str, Tensor]:
        lengths = targets.sum_by_completion(torch.ones_like(outputs)).where(targets.is_real, 1)
        policy, per_token = targets.sum_by_completion(outputs), targets.extras[PER_TOKEN][::2]
        pairs = self.by_pair(policy, targets.extras[REFERENCE], lengths, per_token)
        return {name: (values * targets.is_real[::2]).sum() for name, values in pairs.items()}

    def by_pair(self, policy: Tensor, reference: Tensor, lengths: Tensor, per_token: Tensor) -> dict[str, Tensor]:
        """From each completion's log-probabilities and length [C], the loss and the logged values [N]."""
        ratios = policy - reference
        margins = self.beta * chosen_minus_rejected(ratios)
        chosen, rejected = policy.view(-1, 2).unbind(1)
        terms = {
            "sigmoid": lambda: -logsigmoid(margins),
            "ipo": lambda: (chosen_minus_rejected(ratios / lengths) - 1 / (2 * self.beta)) ** 2,
            "sft": lambda: -chosen * per_token,
        }
        loss = torch.stack([weight * terms[name]() for name, weight in self.losses.items()]).sum(0)
        values = (margins, (margins > 0).to(margins.dtype), chosen, rejected)
        return {"loss": loss} | dict(zip(self.logged, values, strict=True))

    def stock_loss(self) -> StockLoss:
        config = {"beta": self.beta, "loss_type": list(self.losses), "precompute_ref_log_probs": True}
        return StockLoss("DPO", _dpo_rows, config, self._trl_weights)

    def _trl_weights(self, examples: Sequence[Example]) -> dict[str, Any]:
        """TRL's `sft` is a mean over the micro-batch's tokens. This makes it one over the step's."""
        share = _mean_chosen_length(examples) * float(examples[0].extras[PER_TOKEN][0])
        return {"loss_weights": [weight * (share if name == "sft" else 1) for name, weight in self.losses.items()]}


def _mean_chosen_length(examples: Sequence[Example]) -> float:
    return fmean(example.completion_lengths()[0] for example in examples)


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
