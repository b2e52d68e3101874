"""GRPO. An example is a prompt with the completions that the model has just sampled for it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from tuneline.data.example import Example
from tuneline.objectives.base import PER_TOKEN, TOKENS, Needs, Objective, Targets

ADVANTAGES, TOKEN_REFERENCE = "advantages", f"{TOKENS}reference"  # extras


@dataclass(frozen=True)
class PolicyGradient(Objective):
    """For a token, with d = log reference - log policy:   ratio * (-advantage + beta * (exp(d) - d - 1)).

    The ratio is the policy's probability over the one that the token was sampled with. Samples are used for one update,
    so it is 1, and nothing is ever clipped; only its gradient counts. The tokens' shares of the step are in PER_TOKEN.
    """

    beta: float = 0.0
    temperature: float = 1.0

    @property
    def needs(self) -> Needs:
        return Needs(temperature=self.temperature, no_dropout=True)  # the samples were drawn without

    def for_step(self, examples: Sequence[Example]) -> Sequence[Example]:
        """The shares add up to the step's loss as they are, and the engine divides by the number of examples."""
        return [each.with_extras(**{PER_TOKEN: each.extras[PER_TOKEN] * len(examples)}) for each in examples]

    def weight(self, example: Example) -> float:
        return 1.0

    def sums(self, outputs: Tensor, targets: Targets) -> dict[str, Tensor]:
        losses = -targets.extras[ADVANTAGES][targets.completion_ids]
        if self.beta:
            gaps = targets.extras[TOKEN_REFERENCE] - outputs
            losses = losses + self.beta * (gaps.expm1() - gaps)
        shares = targets.extras[PER_TOKEN][targets.completion_ids] * targets.weights
        return {"loss": ((outputs - outputs.detach()).exp() * losses * shares).sum()}


def advantages(rewards: np.ndarray, scale: str = "group") -> np.ndarray:
    """[groups, n]: each reward less its group's mean, over a standard deviation. NaN is no reward, and gives 0."""
    known = np.ma.masked_invalid(rewards)
    varies = (known.max(1, keepdims=True) > known.min(1, keepdims=True)).filled(False)
    centred = (known - known.mean(1, keepdims=True)).filled(0) * varies  # a mean of equal numbers can round
    if scale == "none" or not varies.any():
        return centred
    deviation = known.std(1, ddof=1, keepdims=True).filled(0) if scale == "group" else known.std(ddof=1)
    return centred / (deviation + 1e-4)


def token_shares(lengths: np.ndarray, loss_type: str, max_completion_length: int) -> np.ndarray:
    """From the lengths of all of a step's completions, the weight of one token of each."""
    denominators = {
        "dapo": lengths.sum(),  # every token counts alike
        "grpo": lengths.size * lengths,  # every completion does
        "dr_grpo": lengths.size * max_completion_length,  # tokens count alike across steps too
    }
    return np.ones(lengths.shape) / denominators[loss_type]
