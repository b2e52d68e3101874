"""What a model has to beat to be worth its cost."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
lazy from scipy import sparse
lazy from sklearn.feature_extraction.text import TfidfVectorizer
lazy from sklearn.linear_model import LogisticRegression, Ridge, SGDClassifier

_MOST_FEATURES = 500_000
# In a model's table of features by labels, or of rows by labels. L-BFGS keeps some thirty copies of the first.
_MOST_FOR_LBFGS, _MOST_FOR_SGD = 4_000_000, 50_000_000


def tfidf_predictions(
    texts: Iterable[str], labels: Sequence[int], scored: Iterable[str], weights: Sequence[float] = ()
) -> np.ndarray:
    """Logistic regression on TF-IDF of words and word pairs. With many labels, a linear SVM that is fitted by SGD."""
    classes = len(set(labels))
    vectorizer = _vectorizer(min(_MOST_FEATURES, _MOST_FOR_SGD // classes))
    features = vectorizer.fit_transform(texts)
    if max(features.shape) * classes <= _MOST_FOR_LBFGS:
        classifier = LogisticRegression(alpha=0.1, max_iter=1000)
    else:
        classifier = SGDClassifier(max_iter=5, tol=None, random_state=0)
    classifier.fit(features, labels, sample_weight=np.take(weights, labels) if weights else None)
    tests, rows = vectorizer.transform(scored), _MOST_FOR_LBFGS // classes
    return np.concatenate([classifier.predict(tests[first : first + rows]) for first in range(0, tests.shape[0], rows)])


def _vectorizer(most_features: int = _MOST_FEATURES) -> Any:
    """The default pattern would lose one-letter words, which in Vietnamese include "ý" and "ở"."""
    return TfidfVectorizer(
        ngram_range=(1, 2), sublinear_tf=True, token_pattern=r"\w+|[^\w\s]", max_features=most_features
    )


def tfidf_logits(texts: Iterable[str], true: np.ndarray, scored: Iterable[str]) -> np.ndarray:
    """[scored, labels], from a logistic regression for each label. `true` is [rows, labels] of booleans."""
    vectorizer = _vectorizer()
    features, tests = vectorizer.fit_transform(texts), vectorizer.transform(scored)

    def logits(has: np.ndarray) -> np.ndarray:
        if has.all() or not has.any():
            return np.full(tests.shape[0], 10.0 if has.all() else -10.0)
        return LogisticRegression(alpha=0.1, solver="newton-cg").fit(features, has).decision_function(tests)

    return np.column_stack(list(map(logits, true.T)))


def tfidf_values(rows: Sequence[Sequence[str]], values: np.ndarray, scored: Sequence[Sequence[str]]) -> np.ndarray:
    """Ridge regression. A row is one text or two, and the cosine of two is a feature as well."""
    vectorizer = _vectorizer().fit(map("\n".join, rows))

    def features(part: Sequence[Sequence[str]]) -> Any:
        first, last = (vectorizer.transform(texts[at] for texts in part) for at in (0, -1))
        cosines = np.asarray(first.multiply(last).sum(1)).reshape(-1, 1) * (len(part[0]) > 1)
        return sparse.hstack([(first + last) / 2, cosines], format="csr")

    return Ridge().fit(features(rows), values).predict(features(scored))


def unigram_log_probs(token_ids: Iterable[np.ndarray], vocab_size: int) -> np.ndarray:
    """Each token's log-frequency, with one added to every count."""
    counts = np.ones(vocab_size)
    for ids in token_ids:
        np.add.at(counts, ids, 1)
    return np.log(counts / counts.sum())
