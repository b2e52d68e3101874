"""The losses of the heads.

Under gradient accumulation the Trainer passes `num_items_in_batch`, the number of labels in the whole step, and adds
up the losses of its micro-batches as they are. So each loss is a sum divided by that number, and otherwise a mean.
"""

from torch import Tensor
from torch.nn import functional

from .configuration_tuneline import TunelineConfig

IGNORE = -100  # the label of a position that is not scored


def cross_entropy(logits: Tensor, labels: Tensor, num_items: Tensor | int | None) -> Tensor:
    """Logits [..., vocab or labels] against the labels [...] at the same positions."""
    labels = labels.to(logits.device).flatten()
    total = functional.cross_entropy(logits.flatten(0, -2).float(), labels, ignore_index=IGNORE, reduction="sum")
    return total / ((labels != IGNORE).sum() if num_items is None else num_items)


def sequence_loss(logits: Tensor, labels: Tensor, config: TunelineConfig, num_items: Tensor | int | None) -> Tensor:
    """The loss for `config.problem_type`, which is inferred as in transformers when it is not set."""
    problem = config.problem_type
    if problem is None and config.num_labels == 1:
        problem = "regression"
    if problem == "single_label_classification" or (problem is None and not labels.is_floating_point()):
        return cross_entropy(logits, labels, num_items)
    loss = functional.mse_loss if problem == "regression" else functional.binary_cross_entropy_with_logits
    total = loss(logits.float(), labels.to(logits.device).float().view_as(logits), reduction="sum")
    return total / (labels.numel() if num_items is None else num_items)
