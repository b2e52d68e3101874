"""How well a score tells good replies from bad ones, where they do not come in pairs."""

import numpy as np
from scipy.sparse import csr_array

from tuneline.evaluation.intervals import Scores, bootstrap


def ranking_accuracy(name: str, scores: np.ndarray, is_good: np.ndarray, rows: np.ndarray) -> Scores:
    """The chance that a good reply scores above a bad one, with a tie as half: the area under the ROC curve."""
    levels, level_of = np.unique(scores, return_inverse=True)
    row_of = np.unique(rows, return_inverse=True)[1]
    places = (row_of, level_of + len(levels) * is_good)
    counts = csr_array((np.ones(len(scores)), places), shape=(row_of.max() + 1, 2 * len(levels)))

    def formula(sums: np.ndarray) -> dict[str, float]:
        bad, good = np.split(sums, 2)
        pairs = good.sum() * bad.sum()
        return {name: good @ (bad.cumsum() - bad / 2) / pairs if pairs else 0.5}

    return bootstrap(counts, formula)
