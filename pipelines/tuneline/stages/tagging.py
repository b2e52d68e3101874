"""One label for each word or position."""

import numpy as np

from tuneline.data.encoding.passages import encode_words
from tuneline.data.encoding.store import Encoded
from tuneline.data.formats.rows import TAGGED_WORDS, Row
from tuneline.engine.scorer import Scorer
from tuneline.evaluation.entities import are_bio, entity_f1
from tuneline.evaluation.intervals import Scores, means
from tuneline.evaluation.tokens import by_row, token_accuracy, token_loss
from tuneline.stages.labelled import LabelledStage


class Tagging(LabelledStage):
    head = "token"
    formats = TAGGED_WORDS

    def encode(self, rows: list[Row]) -> list[Encoded]:
        return encode_words(rows, self.tokenizer, self.max_length, self.label_ids)

    def score(self, scorer: Scorer, before: Scores | None) -> Scores:
        log_probs, predicted = self.judge(scorer)
        rows, true = self.test_examples.rows, [example.target_ids for example in self.test_examples]
        right = list(map(np.equal, predicted, true, strict=True))
        whole = by_row(rows, [not part.all() for part in right])[:, 0] == 0
        scores = (
            token_loss(rows, log_probs, perplexity=False) | token_accuracy(rows, right) | means(sequence_accuracy=whole)
        )
        return scores | entity_f1(self._tags(predicted), self._tags(true)) if are_bio(self.labels) else scores

    def _tags(self, numbers: list[np.ndarray]) -> list[list[str]]:
        """By name and by row, with the pieces of a long row joined again."""
        rows: dict[int, list[str]] = {}
        for row, piece in zip(self.test_examples.rows.tolist(), numbers, strict=True):
            rows.setdefault(row, []).extend(self.labels[number] for number in piece)
        return list(rows.values())
