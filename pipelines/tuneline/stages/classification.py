"""One label for a text or a pair of texts."""

from importlib.metadata import version
from pathlib import Path

import numpy as np

from tuneline import storage
from tuneline.data.encoding.passages import encode_texts
from tuneline.data.encoding.store import Encoded
from tuneline.data.formats.cells import spelling
from tuneline.data.formats.rows import LABELLED_TEXTS, Row, texts_in
from tuneline.engine.scorer import Scorer
from tuneline.errors import UserError, unknown
from tuneline.evaluation.baselines import tfidf_predictions
from tuneline.evaluation.classes import class_scores
from tuneline.evaluation.intervals import Scores, means
from tuneline.objectives.cross_entropy import CrossEntropy
from tuneline.stages.labelled import LabelledStage

_MISTAKES_SHOWN, _CHARACTERS_SHOWN = 10, 600


class Classification(LabelledStage):
    head = "sequence"
    formats = LABELLED_TEXTS

    def encode(self, rows: list[Row]) -> list[Encoded]:
        return encode_texts(rows, self.tokenizer, self.max_length, self.label_ids)

    def objective(self) -> CrossEntropy:
        counts, weights = self.rows.facts["train"]["labels"], self.spec.class_weights or {}
        if weights == "balanced":
            weights = {label: sum(counts.values()) / (len(counts) * count) for label, count in counts.items()}
        weights, labels = (
            {spelling(label): weight for label, weight in weights.items()},
            list(map(spelling, self.labels)),
        )
        for label in weights.keys() - set(labels):
            raise UserError(f"class_weights: {unknown('label', label, self.labels)}")
        table = tuple(weights.get(label, 1.0) for label in labels) if weights else ()
        return CrossEntropy(self.spec.train.label_smoothing_factor, table)

    def score(self, scorer: Scorer, before: Scores | None) -> Scores:
        log_probs, predicted = map(np.concatenate, self.judge(scorer))
        rows, true = self.test_rows(), self._true()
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
        return (
            means(loss=-log_probs) | class_scores(predicted, true, self.labels) | Scores(details={"mistakes": mistakes})
        )

    def baseline(self) -> tuple[str, Scores]:
        weights = self.objective().class_weights

        def fit(folder: Path) -> None:
            labels = [example.target_ids[0] for example in self.train_examples]
            texts, tests = map(_joined, self.rows.read("train")), map(_joined, self.test_rows())
            np.save(folder / "predicted.npy", tfidf_predictions(texts, labels, tests, weights))

        key = [self.rows.folder.name, self.labels, weights, len(self.test_examples), version("scikit-learn")]
        predicted = np.load(storage.cached("baselines", key, fit) / "predicted.npy")  # stages often share their rows
        return "TF-IDF", class_scores(predicted, self._true(), self.labels)

    def _true(self) -> np.ndarray:
        return np.array([example.target_ids[0] for example in self.test_examples])


def _joined(row: Row) -> str:
    return "\n".join(texts_in(row))
