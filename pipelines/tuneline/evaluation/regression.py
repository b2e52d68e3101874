"""How near predicted numbers are to the true ones."""

import numpy as np
from scipy.stats import rankdata

from tuneline.evaluation.intervals import Scores, bootstrap


def errors(predicted: np.ndarray, true: np.ndarray, unit: float) -> Scores:
    """`loss` is the mean squared error, in the `unit` of training."""
    squares = (predicted.astype(float) - true)[:, None] ** 2
    return bootstrap(
        squares, lambda sums: {"loss": sums[0] / len(true) / unit**2, "rmse": (sums[0] / len(true)) ** 0.5}
    )


def correlations(predicted: np.ndarray, true: np.ndarray) -> Scores:
    """Spearman's interval keeps each row's rank among all the rows."""
    return _correlation("spearman", rankdata(predicted), rankdata(true)) | _correlation("pearson", predicted, true)


def _correlation(name: str, first: np.ndarray, second: np.ndarray) -> Scores:
    """0 where either side is constant."""
    x, y = (values - np.median(values) for values in (first.astype(float), second.astype(float)))

    def formula(sums: np.ndarray) -> dict[str, float]:
        mean_x, mean_y, xx, yy, xy = sums / len(x)
        varies = xx - mean_x**2 > 1e-12 * xx and yy - mean_y**2 > 1e-12 * yy
        return {name: (xy - mean_x * mean_y) / ((xx - mean_x**2) * (yy - mean_y**2)) ** 0.5 if varies else 0.0}

    return bootstrap(np.column_stack([x, y, x * x, y * y, x * y]), formula)
