"""What laying out a model's inputs must know about it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tuneline.data.example import Example
from tuneline.errors import UserError
from tuneline.models.describe import Head, position_offset


@dataclass(frozen=True)
class Layout:
    head: Head
    position_offset: int = 0
    pad_id: int = 0
    decoder_start_id: int = 0
    pooled: str = "first"  # the tokens that a text's label is read from: first, last or all

    @classmethod
    def of(cls, model: Any, head: Head) -> "Layout":
        config = model.config
        pooled = "all" if config.model_type == "tuneline" else "last" if hasattr(model, "score") else "first"
        if head == "seq2seq" and getattr(config, "decoder_start_token_id", None) is None:
            raise UserError("the decoder has no token to start from: set decoder_start_token_id in the model's config")
        pad, start = (getattr(config, name, None) or 0 for name in ("pad_token_id", "decoder_start_token_id"))
        return cls(head, position_offset(config), pad, start, pooled)

    def decoder_input_ids(self, example: Example) -> np.ndarray:
        """A translation's target, one step late."""
        return np.append(self.decoder_start_id, example.input_ids[:-1])
