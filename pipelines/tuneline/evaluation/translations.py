"""BLEU and chrF, with sacrebleu's defaults."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sacrebleu.metrics import BLEU, CHRF

from tuneline.evaluation.intervals import Scores, bootstrap


def translation_scores(hypotheses: Sequence[str], references: Sequence[str], suffix: str = "") -> Scores:
    def scores(name: str, metric: Any) -> Scores:
        # The two halves of `corpus_score`, which sacrebleu's own significance tests also call apart.
        table = np.array(metric._extract_corpus_statistics(list(hypotheses), [list(references)]))
        return bootstrap(table, lambda sums: {name + suffix: metric._compute_score_from_stats(sums.tolist()).score})

    return scores("bleu", BLEU(force=True)) | scores("chrf", CHRF())
