"""Direct preference optimization. An example is a prompt with two completions, in the order of `REPLIES`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tuneline.data.example import Example
from tuneline.objectives.base import PER_TOKEN, REFERENCE, TOKENS, Needs, Objective, StockLoss, Targets
from tuneline.objectives.pair_losses import LOSSES, NOT_IN_DPO_TRAINER, WITHOUT_REFERENCE, Pairs, Replies

REPLIES = ("chosen", "rejected")
_IN_REPLY = f"{TOKENS}in_reply"


@dataclass(frozen=True)
class Preference(Objective):
    """A weighted sum of `losses`, which are named in `pair_losses`."""

    beta: float
    losses: Mapping[str, float]
    label_smoothing: float = 0.0
    simpo_gamma: float = 0.5
    discopop_tau: float = 0.05

    logged = ("rewards/margins", "rewards/accuracies", "logps/chosen", "logps/rejected")  # TRL's names

    @property
    def needs(self) -> Needs:
        skips_reference = self.losses.keys() & NOT_IN_DPO_TRAINER and self.losses.keys() <= WITHOUT_REFERENCE
        return Needs(reference=not skips_reference, no_dropout=True)  # which would add noise to one side alone

    def for_step(self, examples: Sequence[Example]) -> Sequence[Example]:
        if "orpo" in self.losses:
            examples = list(map(_with_prompt_in_loss, examples))
        per_token = [1 / _mean_chosen_length(examples), 0.0]
        return [example.with_extras(**{PER_TOKEN: per_token}) for example in examples]

    def weight(self, example: Example) -> float:
        return 1.0

    def sums(self, outputs: Tensor, targets: Targets) -> dict[str, Tensor]:
        in_reply = targets.extras.get(_IN_REPLY, torch.ones_like(outputs))
        lengths = targets.sum_by_completion(in_reply).where(targets.is_real, 1)
        policy = targets.sum_by_completion(outputs * in_reply)
        cross_entropy = (-targets.sum_by_completion(outputs) * targets.extras[PER_TOKEN])[::2]
        reference = targets.extras[REFERENCE] if self.needs.reference else torch.zeros_like(policy)
        pairs = self.by_pair(policy, reference, lengths, cross_entropy)
        return {name: (values * targets.is_real[::2]).sum() for name, values in pairs.items()}

    def by_pair(self, policy: Tensor, reference: Tensor, lengths: Tensor, cross_entropy: Tensor) -> dict[str, Tensor]:
        """From each completion's log-probabilities and length [C], the loss and the logged values [N]."""
        chosen, rejected = (Replies(policy[at::2], reference[at::2], lengths[at::2]) for at in (0, 1))
        settings = (self.beta, self.label_smoothing, self.simpo_gamma, self.discopop_tau)
        pairs = Pairs(chosen, rejected, cross_entropy, *settings)
        loss = torch.stack([weight * LOSSES[name](pairs) for name, weight in self.losses.items()]).sum(0)
        margins = pairs.margin if self.needs.reference else self.beta * chosen_minus_rejected(policy / lengths)
        values = (margins, (margins > 0).to(margins.dtype), chosen.log_prob, rejected.log_prob)
        return {"loss": loss} | dict(zip(self.logged, values, strict=True))

    def stock_loss(self) -> StockLoss | None:
        if self.losses.keys() & NOT_IN_DPO_TRAINER:
            return None
        config = {name: getattr(self, name) for name in ("beta", "label_smoothing", "discopop_tau")}
        config |= {"loss_type": list(self.losses), "precompute_ref_log_probs": True}
        return StockLoss("DPO", _dpo_rows, config, self._trl_weights)

    def _trl_weights(self, examples: Sequence[Example]) -> dict[str, Any]:
        """TRL's `sft` is a mean over the micro-batch's tokens. This makes it one over the step's."""
        share = _mean_chosen_length(examples) * float(examples[0].extras[PER_TOKEN][0])
        return {"loss_weights": [weight * (share if name == "sft" else 1) for name, weight in self.losses.items()]}


def _with_prompt_in_loss(example: Example) -> Example:
    """ORPO's cross-entropy covers the prompt too, in TRL as in its authors' code."""
    weights = (np.arange(len(example.weights)) > 0).astype(np.float32)
    return replace(example, weights=weights).with_extras(**{_IN_REPLY: example.weights[1:]})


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
