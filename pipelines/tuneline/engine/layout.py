"""What laying out a model's inputs must know about it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tuneline.data.example import Example
from tuneline.errors import UserError
from tuneline.models.describe import Head, decoder_start_id, position_offset


@dataclass(frozen=True)
class Layout:
    head: Head
    position_offset: int = 0
    pad_id: int = 0
    decoder_start_id: int = 0
    pooled: str = "first"  # the tokens that a text's label is read from: first, last, mean or all

    @classmethod
    def of(cls, model: Any, head: Head) -> Layout:
        config, pooled = model.config.get_text_config(), "first"
        if config.model_type == "tuneline":
            pooled = "all"
        elif hasattr(model, "score"):
            pooled = "last"
        elif getattr(config, "classifier_pooling", None) == "mean":
            pooled = "mean"
        start = decoder_start_id(model) if head == "seq2seq" else 0
        if start is None:
            raise UserError("the decoder has no token to start from: set decoder_start_token_id in the model's config")
        return cls(head, position_offset(config), getattr(config, "pad_token_id", None) or 0, start, pooled)

    def decoder_input_ids(self, example: Example) -> np.ndarray:
        """A translation's target, one step late."""
        return np.concatenate([[self.decoder_start_id], example.input_ids[:-1]])
