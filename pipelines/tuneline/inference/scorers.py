"""When a model that is only used, and not trained, is worth packing."""

from dataclasses import dataclass
from typing import Any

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

    def suited_to(self, count: int) -> Scorer:
        """Padded for a few examples, or a model that is spread over devices. The first larger lot brings the check."""
        spread = len(set(getattr(self.model, "hf_device_map", {}).values())) > 1
        if self.checked is None and count > FEW and not spread:
            self.checked = Scorer.checked(self.model, self.head, self.precision)
        return self.checked or Scorer(self.model, Layout.of(self.model, self.head), self.precision, None)
