"""`classification` where a text has any number of labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy.special import expit, log_expit, logit

from tuneline.data.encoding.passages import encode_texts
from tuneline.data.encoding.store import Encoded, Examples
from tuneline.data.example import SCORES
from tuneline.data.formats.rows import Row, RowFormat, labelled_texts, texts_in
from tuneline.data.sources.selection import labels_of
from tuneline.engine.scorer import Scorer
from tuneline.errors import UserError
from tuneline.evaluation.baselines import tfidf_logits
from tuneline.evaluation.calibration import fit_temperature, fit_thresholds
from tuneline.evaluation.classes import by_class, multi_label_scores
from tuneline.evaluation.intervals import Scores, means
from tuneline.models.load import output_layer, without_adapter
from tuneline.objectives.scores import BinaryCrossEntropy
from tuneline.stages.base import Job
from tuneline.stages.labelled import LabelledStage
from tuneline.stages.preview import Piece

MULTI_LABEL = "multi_label_classification"


class MultiLabel(LabelledStage):
    head = "sequence"
    validation_metrics = ("macro_f1", "micro_f1", "accuracy", "loss")
    shows_forgetting = False

    def __init__(self, job: Job, separator: str) -> None:
        self.separator = separator
        super().__init__(job)
        if self.spec.class_weights not in ("auto", None, {}) or self.spec.train.label_smoothing_factor:
            raise UserError("rows with several labels take neither `class_weights` nor `train.label_smoothing_factor`")
        saved = job.model_ref.metadata.get("calibration", {}).get("thresholds", {}) if job.model_ref else {}
        self.thresholds = np.array(
            [saved.get(label, 0.5) if list(saved) == self.labels else 0.5 for label in self.labels]
        )

    def row_formats(self) -> Sequence[RowFormat]:
        return labelled_texts(self.separator)

    def encode(self, rows: list[Row]) -> list[Encoded]:
        encoded = []
        for row, each in zip(rows, encode_texts(rows, self.tokenizer, self.max_length), strict=True):
            scores = np.zeros(len(self.labels))
            scores[[self.label_ids[label] for label in labels_of(row)]] = 1
            encoded.append(Encoded([each.examples[0].with_extras(**{SCORES: scores})], each.lost_tokens))
        return encoded

    def preview(self) -> list[Piece]:
        *text, label = super().preview()
        return [*text, label | {"text": "; ".join(self._named(_true([self.train_examples[0]]))[0]) or "(none)"}]

    def settings_in_force(self) -> dict[str, Any]:
        return super().settings_in_force() | {"problem_type": MULTI_LABEL}

    def adapt(self, model: Any) -> None:
        """A new head starts at each label's share of the rows. From a half, it would spend long on getting there."""
        super().adapt(model)
        without_adapter(model).config.problem_type = MULTI_LABEL
        if not self.job.scoring_only and self.starts_at_random:
            counts, bias = _true(self.train_examples).sum(0), output_layer(model, len(self.labels))[1].bias
            if bias is not None:
                bias.data.copy_(torch.tensor(logit((counts + 0.5) / (len(self.train_examples) + 1))))

    def objective(self) -> BinaryCrossEntropy:
        return BinaryCrossEntropy()

    def measure(self, scorer: Scorer, examples: Examples, start: Scores | None) -> Scores:
        """With the thresholds that are best for these rows, as those of the saved model will be."""
        logits, true = self.logits(scorer, examples), _true(examples)
        return _loss(logits, true) | multi_label_scores(expit(logits) >= fit_thresholds(logits, true), true)

    def calibrate(self, scorer: Scorer) -> dict[str, Any]:
        self.thresholds, found = np.full(len(self.labels), 0.5), {}
        if examples := self.validation_examples:
            logits, true = self.logits(scorer, examples), _true(examples)
            self.thresholds = fit_thresholds(logits, true)
            found["temperature"] = fit_temperature(logits, true, independent=True)
        return found | {"thresholds": dict(zip(self.labels, self.thresholds.tolist(), strict=True))}

    def score(self, scorer: Scorer, before: Scores | None) -> Scores:
        logits, true = self.logits(scorer, self.test_examples), _true(self.test_examples)
        predicted = expit(logits) >= self.thresholds
        details = Scores(details={"labels": self.labels, "classes": by_class(predicted, true, self.labels)})
        scores = _loss(logits, true) | multi_label_scores(predicted, true) | details
        return self.with_own_metrics(scores, self._named(true), self._named(predicted))

    def _named(self, table: np.ndarray) -> list[list[str]]:
        return [[self.labels[at] for at in np.flatnonzero(row)] for row in table]

    def majority(self) -> tuple[str, Scores]:
        shares, true = _true(self.train_examples).mean(0), _true(self.test_examples)
        predicted = np.broadcast_to(shares >= min(0.5, shares.max()), true.shape)
        return "the majority class", _loss(logit(shares.clip(1e-6, 1 - 1e-6)), true) | multi_label_scores(
            predicted, true
        )

    def baseline(self) -> tuple[str, Scores]:
        """Its thresholds are chosen as the model's are."""
        held_out = [*self.rows.read("validation"), *self.test_rows()]
        texts, tests = (("\n".join(texts_in(row)) for row in rows) for rows in (self.rows.read("train"), held_out))
        validation, test = np.split(
            tfidf_logits(texts, _true(self.train_examples), tests), [len(self.validation_examples)]
        )
        thresholds = fit_thresholds(validation, _true(self.validation_examples)) if len(validation) else 0.5
        return "TF-IDF", multi_label_scores(expit(test) >= thresholds, _true(self.test_examples))


def _true(examples: Any) -> np.ndarray:
    return np.stack([example.extras[SCORES] == 1 for example in examples])


def _loss(logits: np.ndarray, true: np.ndarray) -> Scores:
    return means(loss=-log_expit(np.where(true, logits, -logits)).mean(1))
