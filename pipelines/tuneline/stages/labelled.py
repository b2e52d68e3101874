"""Stages that put a new head on a model; and one numbering of its labels, saved with the model."""

from abc import abstractmethod
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from tuneline import storage
from tuneline.data.encoding.store import Examples
from tuneline.data.formats.cells import spelling
from tuneline.data.formats.labels import match_labels
from tuneline.engine.packing.head import selective_log_softmax
from tuneline.engine.scorer import Scorer
from tuneline.errors import UserError
from tuneline.evaluation.baselines import unigram_log_probs
from tuneline.evaluation.intervals import Scores
from tuneline.models.describe import head_of, model_labels
from tuneline.stages.base import Job
from tuneline.stages.predicting import PredictingStage
from tuneline.stages.trained import TrainedStage

_ROWS_GUESSED = 250


class NewHead(TrainedStage):
    """A stage that puts a head with `labels` on its model, unless that has it already."""

    def adapt(self, model: Any) -> None:
        config = model.config.get_text_config()
        if getattr(config, "pad_token_id", None) is None or hasattr(model, "score"):  # which finds a text's end by it
            config.pad_token_id = self.tokenizer.pad_token_id

    @property
    def starts_at_random(self) -> bool:
        start = self.factory.model_ref
        return not (start and head_of(start) == self.head and self.labels == model_labels(self.config))

    def test_digest(self) -> str:
        """Of the rows, since these metrics do not depend on the tokenizer."""
        return storage.digest(self.test_rows())

    def logits(self, scorer: Scorer, examples: Examples) -> np.ndarray:
        """[examples, labels], for a head that reads whole texts."""
        return np.concatenate(scorer.outputs(examples, lambda logits, _: logits))

    def score_start(self, scorer: Scorer) -> Scores:
        """A head that has just been drawn can only guess, and a sample of the rows shows that as well as all do."""
        stage = copy(self)
        if self.starts_at_random:
            stride = max(1, self.test_examples.counts["kept"] // _ROWS_GUESSED)
            stage.test_examples = replace(self.test_examples, stride=stride)
        return stage.score(scorer, None)


class LabelledStage(NewHead, PredictingStage):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        facts, known = self.rows.facts, model_labels(self.config)
        if not job.scoring_only:
            _require_learnable(facts)
        # A model that already has these labels keeps its numbering, and with it what its head has learned.
        self.labels = (
            known if job.scoring_only or set(facts["labels"]) <= set(map(spelling, known)) else facts["labels"]
        )

    @cached_property
    def label_ids(self) -> dict[str, int]:
        return match_labels(self.rows.facts["labels"], self.rows.facts["class_names"], self.labels)


class OneLabelStage(LabelledStage):
    """Each text or word has exactly one of the labels."""

    def judge(self, scorer: Scorer, examples: Examples) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """For each example, the true labels' log-probabilities and the predicted labels."""
        outputs = scorer.outputs(
            examples, lambda logits, true: torch.stack([selective_log_softmax(logits, true), logits.argmax(-1)], 1)
        )
        return [part[:, 0] for part in outputs], [part[:, 1].astype(int) for part in outputs]

    @abstractmethod
    def scores_of(self, examples: Examples, log_probs: list[np.ndarray], predicted: list[np.ndarray]) -> Scores:
        """From what `judge` gives."""

    def measure(self, scorer: Scorer, examples: Examples, start: Scores | None) -> Scores:
        return self.scores_of(examples, *self.judge(scorer, examples))

    def majority(self) -> tuple[str, Scores]:
        prior = unigram_log_probs((example.target_ids for example in self.train_examples), len(self.labels))
        true = [example.target_ids for example in self.test_examples]
        predicted = [np.full(len(ids), prior.argmax()) for ids in true]
        return "the majority class", self.scores_of(self.test_examples, [prior[ids] for ids in true], predicted)


def _require_learnable(facts: dict[str, Any]) -> None:
    trained = facts["train"]["labels"]
    if len(trained) == 1:
        raise UserError(f"every training row has the label '{next(iter(trained))}'; at least two are needed")
    if trained and (strangers := [label for label in facts["eval"]["labels"] if label not in trained]):
        raise UserError(
            f"the test rows have the label {', '.join(map(repr, strangers[:10]))}, which no training row has; "
            f"those have: {', '.join(list(trained)[:20])}"
        )
