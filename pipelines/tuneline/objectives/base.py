"""What an objective tells the engine, and what the engine gives it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

from tuneline.data.example import Example

IGNORE = -100  # as in transformers: a label that is not in the loss
REFERENCE = "reference_log_probs"  # the extra that holds, for each completion, its log-probability at step 0
PER_TOKEN = "per_token"  # the extra that holds, for each completion, what turns its sum into its part of a token mean
TOKENS = "tokens/"  # begins the name of an extra with a value for each token in the loss, and not for each completion


@dataclass(frozen=True)
class Targets:
    """A micro-batch's tokens in the loss. Padding, if there is any, has the id IGNORE and the weight 0."""

    ids: Tensor  # [S]
    weights: Tensor  # [S]
    completion_ids: Tensor  # [S]: the completion that each belongs to, counted across the examples
    is_real: Tensor  # [C]: false for the completions that only pad their number, and have no tokens
    extras: Mapping[str, Tensor]  # the examples' extras, end to end: [C], or [S] for those named TOKENS
    teacher_logits: Tensor | None = None  # [S, V]

    def sum_by_completion(self, values: Tensor) -> Tensor:
        """[S] -> [C], weighted. Not with `index_add`, whose order varies on a GPU."""
        completions = torch.arange(len(self.is_real), device=values.device)[:, None]
        return (values * self.weights * (self.completion_ids == completions)).sum(1)


@dataclass(frozen=True)
class Needs:
    logits: bool = False  # the outputs are logits [S, V], and not the targets' log-probabilities [S]
    label_smoothing: float = 0.0  # of those log-probabilities
    temperature: float = 1.0  # likewise
    reference: bool = False  # the extra REFERENCE
    teacher: Callable[[Sequence[Example]], Tensor] | None = None  # gives a micro-batch's `teacher_logits`
    no_dropout: bool = False


@dataclass(frozen=True)
class StockLoss:
    """How the stock trainers compute the same loss."""

    trl_trainer: str = ""  # for causal models: the name before `Trainer` and `Config`
    trl_rows: Callable[[Example], list[dict[str, Any]]] = lambda _: []  # as that trainer's collator takes them
    trl_config: Mapping[str, Any] = field(default_factory=dict)
    trl_attributes: Callable[[Sequence[Example]], dict[str, Any]] = lambda _: {}  # of the trainer, for a micro-batch
    compute_loss_func: Callable[..., Tensor] | None = None  # for the `Trainer` of other models


class Objective(ABC):
    """A step's loss is the sum of its micro-batches' losses over the sum of its examples' weights.

    So its gradient is the same however the step is split across micro-batches and devices.
    """

    logged: ClassVar[tuple[str, ...]] = ()

    @property
    def needs(self) -> Needs:
        return Needs()

    def for_step(self, examples: Sequence[Example]) -> Sequence[Example]:
        """A step's examples, with whatever their loss must know of the whole step."""
        return examples

    @abstractmethod
    def weight(self, example: Example) -> float:
        """The example's part of the step's denominator."""

    @abstractmethod
    def sums(self, outputs: Tensor, targets: Targets) -> dict[str, Tensor]:
        """A micro-batch's `loss` and each of `logged`, summed. All are divided by the step's weight."""

    def stock_loss(self) -> StockLoss | None:
        """None if no stock trainer has this loss. Our own engines then compute it, packed or padded."""
        return None
