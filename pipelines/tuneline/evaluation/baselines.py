"""What a model has to beat to be worth its cost."""

from collections.abc import Iterable, Sequence

import numpy as np
lazy from sklearn.feature_extraction.text import TfidfVectorizer
lazy from sklearn.linear_model import LogisticRegression, SGDClassifier

_MOST_FEATURES = 500_000
# In a model's table of features by labels, or of rows by labels. L-BFGS keeps some thirty copies of the first.
_MOST_FOR_LBFGS, _MOST_FOR_SGD = 4_000_000, 50_000_000


def tfidf_predictions(
    texts: Iterable[str], labels: Sequence[int], scored: Iterable[str], weights: Sequence[float] = ()
) -> np.ndarray:
    """Logistic regression on TF-IDF of words and word pairs. With many labels, a linear SVM that is fitted by SGD."""
    classes = len(set(labels))
    # The default pattern would lose one-letter words, which in Vietnamese include "ý" and "ở".
    words = {"ngram_range": (1, 2), "sublinear_tf": True, "token_pattern": r"\w+|[^\w\s]"}
    vectorizer = TfidfVectorizer(**words, max_features=min(_MOST_FEATURES, _MOST_FOR_SGD // classes))
    features = vectorizer.fit_transform(texts)
    if max(features.shape) * classes <= _MOST_FOR_LBFGS:
        classifier = LogisticRegression(alpha=0.1, max_iter=1000)
    else:
        classifier = SGDClassifier(max_iter=5, tol=None, random_state=0)
    classifier.fit(features, labels, sample_weight=np.take(weights, labels) if weights else None)
    tests, rows = vectorizer.transform(scored), _MOST_FOR_LBFGS // classes
    return np.concatenate([classifier.predict(tests[first : first + rows]) for first in range(0, tests.shape[0], rows)])


def unigram_log_probs(token_ids: Iterable[np.ndarray], vocab_size: int) -> np.ndarray:
    """Each token's log-frequency, with one added to every count."""
    counts = np.ones(vocab_size)
    for ids in token_ids:
        np.add.at(counts, ids, 1)
    return np.log(counts / counts.sum())
