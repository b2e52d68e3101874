"""One label for a text or a pair of texts."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from tuneline import storage
from tuneline.data.encoding.passages import encode_texts
from tuneline.data.encoding.store import Encoded, Examples
from tuneline.data.formats.cells import spelling
from tuneline.data.formats.rows import LABELLED_TEXTS, Row, texts_in
from tuneline.engine.scorer import Scorer
from tuneline.errors import UserError, unknown
from tuneline.evaluation.baselines import tfidf_predictions
from tuneline.evaluation.classes import class_report, class_scores
from tuneline.evaluation.intervals import Scores, means
from tuneline.objectives.cross_entropy import CrossEntropy
from tuneline.stages.labelled import LabelledStage

_MISTAKES_SHOWN, _CHARACTERS_SHOWN = 10, 600
_SKEWED, _MOST_WEIGHT = 4, 10  # times as many rows in the largest class as in another


class Classification(LabelledStage):
    head = "sequence"
    formats = LABELLED_TEXTS
    validation_metrics = ("macro_f1", "accuracy", "loss")  # the loss rises with confidence, while the others improve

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
        return self.scores_of(self.test_examples, *judged) | details

    def baseline(self) -> tuple[str, Scores]:
        weights = self.objective().class_weights

        def fit(folder: Path) -> None:
            labels = [example.target_ids[0] for example in self.train_examples]
            texts, tests = map(_joined, self.rows.read("train")), map(_joined, self.test_rows())
            np.save(folder / "predicted.npy", tfidf_predictions(texts, labels, tests, weights))

        key = [self.rows.folder.name, self.labels, weights, len(self.test_examples), version("scikit-learn")]
        predicted = np.load(storage.cached("baselines", key, fit) / "predicted.npy")  # stages often share their rows
        return "TF-IDF", class_scores(predicted, _true(self.test_examples), len(self.labels))


def _true(examples: Examples) -> np.ndarray:
    return np.array([example.target_ids[0] for example in examples])


def _joined(row: Row) -> str:
    return "\n".join(texts_in(row))
