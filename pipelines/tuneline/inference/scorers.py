"""When a model that is only used, and not trained, is worth packing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tuneline.data.example import Example
from tuneline.engine.layout import Layout
from tuneline.engine.scorer import Scorer
from tuneline.models.describe import Head

FEW = 3  # the start-up check takes longer than so many texts do without it


@dataclass
class Scorers:
    model: Any
    head: Head
    precision: str
    checked: Scorer | None = None

    def suited_to(self, examples: Sequence[Example]) -> Scorer:
        """Padded for a few examples, or a model that is spread over devices. The first larger lot brings the check."""
        spread = len(set(getattr(self.model, "hf_device_map", {}).values())) > 1
        if self.checked is None and len(examples) > FEW and not spread:
            longest = max(examples, key=lambda example: len(example.input_ids))
            self.checked = Scorer.checked(self.model, self.head, self.precision, [examples[0], longest])
        return self.checked or Scorer(self.model, Layout.of(self.model, self.head), self.precision, None)
