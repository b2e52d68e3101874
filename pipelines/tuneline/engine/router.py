"""The load-balancing loss of a mixture of experts, which TRL's trainers add for causal models.

It is a statistic of the micro-batch, so it is the one part of a step's gradient that depends on how the step is split.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
lazy from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func


@dataclass(frozen=True)
class RouterLoss:
    coefficient: float
    experts_per_token: int

    @classmethod
    def of(cls, model: Any, head: str) -> RouterLoss | None:
        config = model.config.get_text_config()
        coefficient = getattr(config, "router_aux_loss_coef", 0) if hasattr(config, "output_router_logits") else 0
        top_k = getattr(config, "num_experts_per_tok", None)
        return cls(coefficient, top_k) if head == "causal" and coefficient and top_k else None

    def __call__(self, output: Any, token_counts: Tensor) -> Tensor:
        """`token_counts` is how often each token counts: never if it is padding, else once for each of its paths."""
        if not (logits := getattr(output, "router_logits", None)):  # a dense member of a family that has experts
            return token_counts.new_zeros(()).float()
        return load_balancing_loss_func(logits, logits[0].shape[-1], self.experts_per_token, token_counts)
