"""What is fitted on the validation rows once a classifier is trained. Logits are [rows, labels]."""

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import expit, log_expit, log_softmax

_FEWEST_FOR_A_THRESHOLD = 5  # rows with a label; one with fewer takes the threshold that is best for all together


def fit_temperature(logits: np.ndarray, true: np.ndarray, independent: bool) -> float:
    """What to divide the logits by, so that the `true` labels, as 0s and 1s, are likeliest.

    As in Platt's method, n rows are taken to show no more certainty than (n + 1) / (n + 2). Otherwise a few rows that
    are all right would make every probability 1.
    """
    doubt = 1 / (true.size + 2 if independent else len(true) + 2)
    targets = np.where(true, 1 - doubt, doubt if independent else doubt / (true.shape[1] - 1))

    def loss(log_temperature: float) -> float:
        scaled = logits.astype(float) / np.exp(log_temperature)
        if independent:
            return -(targets * log_expit(scaled) + (1 - targets) * log_expit(-scaled)).sum()
        return -(targets * log_softmax(scaled, axis=1)).sum()

    return float(np.exp(minimize_scalar(loss, bounds=(-3, 3)).x))


def fit_thresholds(logits: np.ndarray, true: np.ndarray) -> np.ndarray:
    """For each label, the probability from which predicting it gives the best F1."""
    shared = _best_cut(logits.ravel(), true.ravel()) if true.sum() >= _FEWEST_FOR_A_THRESHOLD else 0.0
    columns = zip(logits.T, true.T, strict=True)
    return expit([_best_cut(own, has) if has.sum() >= _FEWEST_FOR_A_THRESHOLD else shared for own, has in columns])


def _best_cut(logits: np.ndarray, true: np.ndarray) -> float:
    """Halfway between the last row that it lets in and the next."""
    order = np.argsort(-logits, kind="stable")
    ranked = np.append(logits[order], logits.min() - 2).astype(float)
    f1 = 2 * true[order].cumsum() / (np.arange(1, len(true) + 1) + true.sum())
    best = np.argmax(f1 * (ranked[:-1] > ranked[1:]))  # no cut can part equal logits
    return float(ranked[best : best + 2].mean())
