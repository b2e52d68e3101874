"""Metrics of a classifier."""

from collections.abc import Sequence
from typing import Any

import datasets
import evaluate
import numpy as np
from scipy import sparse
from sklearn import metrics

from tuneline.evaluation.intervals import Scores, bootstrap


class ClassMetrics(evaluate.Metric):
    """Defined here because `evaluate.load` fetches its metrics from the Hub."""

    def _info(self) -> evaluate.MetricInfo:
        columns = datasets.Features(predictions=datasets.Value("int64"), references=datasets.Value("int64"))
        return evaluate.MetricInfo(description="Accuracy and macro-F1", citation="", features=columns)

    def _compute(self, predictions: list[int], references: list[int]) -> dict[str, float]:
        return {
            "accuracy": float(metrics.accuracy_score(references, predictions)),
            "macro_f1": float(metrics.f1_score(references, predictions, average="macro", zero_division=0)),
        }


def class_scores(predicted: np.ndarray, true: np.ndarray, classes: int) -> Scores:
    """Macro-F1 is the mean over the labels that occur among the true or the predicted ones."""

    def formula(sums: np.ndarray) -> dict[str, float]:
        right, claimed_or_true = sums.reshape(2, -1)
        occurs = claimed_or_true > 0
        return {"accuracy": right.sum() / len(true), "macro_f1": np.mean(2 * right[occurs] / claimed_or_true[occurs])}

    one_hot = sparse.eye_array(classes, format="csr")
    return bootstrap(sparse.hstack([one_hot[true] * one_hot[predicted], one_hot[true] + one_hot[predicted]]), formula)


def class_report(predicted: np.ndarray, true: np.ndarray, labels: Sequence[str]) -> Scores:
    """The same values as `evaluate` computes them, with the confusion matrix and each class's figures."""
    details = {
        "labels": list(labels),
        "confusion": metrics.confusion_matrix(true, predicted, labels=np.arange(len(labels))).tolist(),
        "classes": by_class(predicted, true, labels),
    }
    return Scores(ClassMetrics(keep_in_memory=True).compute(predictions=predicted, references=true), details=details)


def by_class(predicted: np.ndarray, true: np.ndarray, labels: Sequence[str]) -> dict[str, dict[str, Any]]:
    """From each row's label, or from [rows, labels] of booleans."""
    every = np.arange(len(labels))
    columns = metrics.precision_recall_fscore_support(true, predicted, labels=every, average=None, zero_division=0)
    claimed = predicted.sum(0) if predicted.ndim == 2 else np.bincount(predicted, minlength=len(labels))
    names = ("precision", "recall", "f1", "rows", "predicted")
    return {
        label: {name: column[at].item() for name, column in zip(names, [*columns, claimed], strict=True)}
        for at, label in enumerate(labels)
    }


def multi_label_scores(predicted: np.ndarray, true: np.ndarray) -> Scores:
    """From [rows, labels] of booleans. `accuracy` is the share of rows whose labels are all right."""

    def formula(sums: np.ndarray) -> dict[str, float]:
        right, claimed_or_true = sums[1:].reshape(2, -1)
        occurs = claimed_or_true > 0
        return {
            "macro_f1": np.mean(2 * right[occurs] / claimed_or_true[occurs]) if occurs.any() else 0.0,
            "micro_f1": 2 * right.sum() / max(1, claimed_or_true.sum()),
            "accuracy": sums[0] / len(true),
        }

    parts = [(predicted == true).all(1, keepdims=True), predicted & true, predicted.astype(np.int8) + true]
    return bootstrap(sparse.csr_array(np.hstack(parts, dtype=np.int8)).astype(np.int64), formula)
