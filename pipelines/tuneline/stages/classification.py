"""One label for a text or a pair of texts."""

from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from tuneline import storage
from tuneline.data.encoding.passages import encode_texts
from tuneline.data.encoding.store import Encoded, Examples
from tuneline.data.formats.cells import spelling
from tuneline.data.formats.labels import look_like_scores, separator_of
from tuneline.data.formats.rows import Row, RowFormat, labelled_texts, texts_in
from tuneline.engine.scorer import Scorer
from tuneline.errors import UserError, unknown
from tuneline.evaluation.baselines import tfidf_predictions
from tuneline.evaluation.calibration import fit_temperature
from tuneline.evaluation.classes import class_report, class_scores
from tuneline.evaluation.intervals import Scores, means
from tuneline.evaluation.verdicts import FEWEST_ROWS
from tuneline.models.describe import load_config, model_labels
from tuneline.objectives.cross_entropy import CrossEntropy
from tuneline.stages.base import Job, Stage
from tuneline.stages.labelled import OneLabelStage
from tuneline.stages.multi_label import MULTI_LABEL, MultiLabel

_MISTAKES_SHOWN, _CHARACTERS_SHOWN = 10, 600
_SINGLE_LABEL = "single_label_classification"
_ROWS_TO_CALIBRATE = 300  # plenty for one number
_SKEWED, _MOST_WEIGHT = 4, 10  # times as many rows in the largest class as in another


class Classification(OneLabelStage):
    head = "sequence"
    validation_metrics = ("macro_f1", "accuracy", "loss")  # the loss rises with confidence, while the others improve

    @classmethod
    def for_job(cls, job: Job) -> Stage:
        """This, or the stage for several labels to a text, as the rows and `problem_type` say."""
        facts, chosen, known = cls.rows_of(job, _formats(job)).facts, job.spec.problem_type, []
        if job.scoring_only and job.model_ref:
            config = load_config(job.model_ref)
            chosen, known = MULTI_LABEL if config.problem_type == MULTI_LABEL else _SINGLE_LABEL, model_labels(config)
        has_lists = any(facts[split]["label_lists"] for split in ("train", "eval"))
        if chosen == _SINGLE_LABEL:
            if has_lists:
                raise UserError(
                    "some rows have several labels or none, which needs `problem_type: multi_label_classification`"
                )
            return cls(job)
        separator = "" if has_lists else separator_of(facts["labels"], known, surely=chosen != "auto")
        if has_lists or separator or chosen != "auto":
            return MultiLabel(job, separator)
        if look_like_scores(facts["train"]["labels"]):
            raise UserError(
                f"the labels are {len(facts['labels']):,} different numbers, such as {', '.join(facts['labels'][:4])}. "
                "To predict a number, use `kind: regression`. If they are names of classes, set "
                "`problem_type: single_label_classification`."
            )
        return cls(job)

    def row_formats(self) -> Sequence[RowFormat]:
        return _formats(self.job)

    def encode(self, rows: list[Row]) -> list[Encoded]:
        return encode_texts(rows, self.tokenizer, self.max_length, self.label_ids)

    def class_weights(self) -> dict[str, float]:
        counts, chosen = self.rows.facts["train"]["labels"], self.spec.class_weights or {}
        if chosen == "balanced":
            return {label: sum(counts.values()) / (len(counts) * count) for label, count in counts.items()}
        if chosen != "auto":
            return chosen
        weights = {label: min(max(counts.values()) / count, _MOST_WEIGHT) for label, count in counts.items()}
        is_skewed = max(weights.values(), default=1) >= _SKEWED
        return weights if is_skewed and not self.spec.train.label_smoothing_factor else {}

    def settings_in_force(self) -> dict[str, Any]:
        weights = {label: round(weight, 2) for label, weight in self.class_weights().items()}
        return super().settings_in_force() | {"class_weights": weights or None}

    def objective(self) -> CrossEntropy:
        weights = {spelling(label): weight for label, weight in self.class_weights().items()}
        labels = list(map(spelling, self.labels))
        for label in weights.keys() - set(labels):
            raise UserError(f"class_weights: {unknown('label', label, self.labels)}")
        table = tuple(weights.get(label, 1.0) for label in labels) if weights else ()
        return CrossEntropy(self.spec.train.label_smoothing_factor, table)

    def scores_of(self, examples: Examples, log_probs: list[np.ndarray], predicted: list[np.ndarray]) -> Scores:
        classes = class_scores(np.concatenate(predicted), _true(examples), len(self.labels))
        return means(loss=-np.concatenate(log_probs)) | classes

    def score(self, scorer: Scorer, before: Scores | None) -> Scores:
        judged = self.judge(scorer, self.test_examples)
        log_probs, predicted = map(np.concatenate, judged)
        rows, true = self.test_rows(), _true(self.test_examples)
        worst = [at for at in np.argsort(log_probs, kind="stable") if predicted[at] != true[at]][:_MISTAKES_SHOWN]
        mistakes = [
            {
                "text": _joined(rows[at])[:_CHARACTERS_SHOWN],
                "label": self.labels[true[at]],
                "prediction": self.labels[predicted[at]],
                "label_probability": float(np.exp(log_probs[at])),
            }
            for at in worst
        ]
        details = class_report(predicted, true, self.labels) | Scores(details={"mistakes": mistakes})
        names = ([self.labels[at] for at in each] for each in (true, predicted))
        return self.with_own_metrics(self.scores_of(self.test_examples, *judged) | details, *names)

    def calibrate(self, scorer: Scorer) -> dict[str, Any]:
        examples = self.validation_examples.sample(_ROWS_TO_CALIBRATE)
        if len(examples) < FEWEST_ROWS:
            return {}
        true = _true(examples)[:, None] == np.arange(len(self.labels))
        return {"temperature": fit_temperature(self.logits(scorer, examples), true, independent=False)}

    def baseline(self) -> tuple[str, Scores]:
        weights = self.objective().class_weights

        def fit(folder: Path) -> None:
            labels = [example.target_ids[0] for example in self.train_examples]
            texts, tests = map(_joined, self.rows.read("train")), map(_joined, self.test_rows())
            np.save(folder / "predicted.npy", tfidf_predictions(texts, labels, tests, weights))

        key = [self.rows.folder.name, self.labels, weights, len(self.test_examples), version("scikit-learn")]
        predicted = np.load(storage.cached("baselines", key, fit) / "predicted.npy")  # stages often share their rows
        return "TF-IDF", class_scores(predicted, _true(self.test_examples), len(self.labels))


def _formats(job: Job) -> Sequence[RowFormat]:
    return labelled_texts(None if job.spec.problem_type == _SINGLE_LABEL else "")


def _true(examples: Examples) -> np.ndarray:
    return np.array([example.target_ids[0] for example in examples])


def _joined(row: Row) -> str:
    return "\n".join(texts_in(row))
