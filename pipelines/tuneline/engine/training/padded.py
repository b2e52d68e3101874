"""The last resort: padded batches through the model's own forward pass, with our own objective."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from transformers import Trainer

from tuneline.data.example import Example
from tuneline.devices.device import current_device
from tuneline.engine.layout import Layout
from tuneline.engine.packing.head import selective_log_softmax
from tuneline.engine.padded import padded_forward, padded_logits
from tuneline.engine.router import RouterLoss
from tuneline.engine.targets import targets_of
from tuneline.engine.training.engine import Engine
from tuneline.objectives.base import Objective


class PaddedEngine(Engine):
    name = "padded"

    def __init__(self, model: Any, layout: Layout, objective: Objective, arguments: Callable[..., Any]) -> None:
        super().__init__(model, objective, Trainer(model, arguments()), RouterLoss.of(model, layout.head))
        self.layout, self.device = layout, current_device()

    def sums(self, wrapped: Any, examples: Sequence[Example]) -> Tensor:
        options = {"output_router_logits": True} if self.router_loss else {}
        outputs, output, mask = padded_forward(wrapped, examples, self.layout, self.device.torch_device, **options)
        targets, needs = targets_of(examples, self.device), self.objective.needs
        if not needs.logits:
            outputs = selective_log_softmax(outputs, targets.ids, needs.label_smoothing, needs.temperature)
        return self.objective_sums(
            outputs, targets, self.router_loss(output, mask) if self.router_loss else None, examples
        )

    def completion_log_probs(self, wrapped: Any, examples: Sequence[Example]) -> Tensor:
        logits = padded_logits(wrapped, examples, self.layout, self.device.torch_device)
        targets = targets_of(examples, self.device)
        return targets.sum_by_completion(selective_log_softmax(logits, targets.ids))
