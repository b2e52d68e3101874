"""Pretraining, and continued pretraining, of a causal model on documents."""

import math
from typing import Any

import numpy as np

from tuneline.data.encoding.documents import document_text, encode_documents
from tuneline.data.encoding.store import Encoded
from tuneline.data.formats.rows import ANY_TEXT, Row
from tuneline.engine.scorer import Scorer
from tuneline.evaluation.intervals import Scores, bootstrap
from tuneline.evaluation.tokens import by_row, token_loss
from tuneline.models.save import align_special_ids
from tuneline.stages.trained import TrainedStage


class Clm(TrainedStage):
    head = "causal"
    formats = ANY_TEXT

    def adapt(self, model: Any) -> None:
        align_special_ids(model, self.tokenizer)

    def encode(self, rows: list[Row]) -> list[Encoded]:
        return encode_documents(rows, self.tokenizer, self.max_length)

    def score(self, scorer: Scorer, before: Scores | None) -> Scores:
        """Bits per byte leave out each document's EOS, which has no bytes."""
        rows, log_probs = self.test_examples.rows, scorer.log_probs(self.test_examples)
        sizes = [len(document_text(row, self.tokenizer).encode()) for row in self.test_rows()]
        is_last = [*(rows[1:] != rows[:-1]).tolist(), True]
        bits = [
            -part[: len(part) - last].sum(dtype=float) / math.log(2)
            for part, last in zip(log_probs, is_last, strict=True)
        ]
        table = np.column_stack([by_row(rows, bits), sizes])
        return token_loss(rows, log_probs) | bootstrap(table, lambda sums: {"bits_per_byte": sums[0] / sums[1]})
