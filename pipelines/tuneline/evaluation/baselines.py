"""What a model has to beat to be worth its cost."""

from collections.abc import Iterable, Sequence

import numpy as np
lazy from sklearn.feature_extraction.text import TfidfVectorizer
lazy from sklearn.linear_model import LogisticRegression


def tfidf_predictions(
    texts: Iterable[str], labels: Sequence[int], scored: Iterable[str], weights: Sequence[float] = ()
) -> np.ndarray:
    """Logistic regression on TF-IDF of words and word pairs."""
    # The default pattern would lose one-letter words, which in Vietnamese include "ý" and "ở".
    vectorizer = TfidfVectorizer(
        ngram_range=(1, 2), sublinear_tf=True, token_pattern=r"\w+|[^\w\s]", max_features=500_000
    )
    features = vectorizer.fit_transform(texts)
    row_weights = np.take(weights, labels) if weights else None
    regression = LogisticRegression(alpha=0.1, max_iter=1000).fit(features, labels, row_weights)
    return regression.predict(vectorizer.transform(scored))


def unigram_log_probs(token_ids: Iterable[np.ndarray], vocab_size: int) -> np.ndarray:
    """Each token's log-frequency, with one added to every count."""
    counts = np.ones(vocab_size)
    for ids in token_ids:
        np.add.at(counts, ids, 1)
    return np.log(counts / counts.sum())
