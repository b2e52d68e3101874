"""One label for each word or position."""

from collections.abc import Sequence

import numpy as np

from tuneline.data.encoding.passages import encode_words
from tuneline.data.encoding.store import Encoded, Examples
from tuneline.data.formats.rows import TAGGED_WORDS, Row
from tuneline.engine.scorer import Scorer
from tuneline.evaluation.entities import are_bio, entity_f1
from tuneline.evaluation.intervals import Scores, means
from tuneline.evaluation.tokens import by_row, token_accuracy, token_loss
from tuneline.stages.labelled import OneLabelStage


class Tagging(OneLabelStage):
    head = "token"
    formats = TAGGED_WORDS

    def encode(self, rows: list[Row]) -> list[Encoded]:
        return encode_words(rows, self.tokenizer, self.max_length, self.label_ids)

    @property
    def validation_metrics(self) -> Sequence[str]:  # type: ignore[override]
        return ["entity_f1"] * are_bio(self.labels) + ["accuracy", "sequence_accuracy", "loss"]

    def score(self, scorer: Scorer, before: Scores | None) -> Scores:
        examples = self.test_examples
        log_probs, predicted = self.judge(scorer, examples)
        tags = (self._tags(examples.rows, each) for each in ([example.target_ids for example in examples], predicted))
        return self.with_own_metrics(self.scores_of(examples, log_probs, predicted), *tags)

    def scores_of(self, examples: Examples, log_probs: list[np.ndarray], predicted: list[np.ndarray]) -> Scores:
        rows, true = examples.rows, [example.target_ids for example in examples]
        right = list(map(np.equal, predicted, true, strict=True))
        whole = by_row(rows, [not part.all() for part in right])[:, 0] == 0
        scores = (
            token_loss(rows, log_probs, perplexity=False) | token_accuracy(rows, right) | means(sequence_accuracy=whole)
        )
        if not are_bio(self.labels):
            return scores
        return scores | entity_f1(self._tags(rows, predicted), self._tags(rows, true))

    def _tags(self, rows: np.ndarray, numbers: list[np.ndarray]) -> list[list[str]]:
        """By name and by row, with the pieces of a long row joined again."""
        tags: dict[int, list[str]] = {}
        for row, piece in zip(rows.tolist(), numbers, strict=True):
            tags.setdefault(row, []).extend(self.labels[number] for number in piece)
        return list(tags.values())
