"""A number for a text or a pair of texts."""

from functools import cached_property
from typing import Any

import numpy as np

from tuneline.data.encoding.passages import encode_texts
from tuneline.data.encoding.store import Encoded, Examples
from tuneline.data.example import SCORES
from tuneline.data.formats.rows import SCORED_TEXTS, Row, texts_in
from tuneline.engine.scorer import Scorer
from tuneline.errors import UserError
from tuneline.evaluation.baselines import tfidf_values
from tuneline.evaluation.intervals import Scores
from tuneline.evaluation.regression import correlations, errors
from tuneline.models.describe import model_labels
from tuneline.models.load import output_layer, skeleton
from tuneline.objectives.scores import SquaredError
from tuneline.stages.base import Job
from tuneline.stages.labelled import NewHead
from tuneline.stages.predicting import PredictingStage
from tuneline.stages.preview import Piece


class Regression(NewHead, PredictingStage):
    """An optimizer moves each weight by about its rate, which suits outputs near 1, and not prices or years.

    So the last layer is trained as  unit * layer(x) + offset,  and saved as the one plain layer that this is.
    """

    head = "sequence"
    formats = SCORED_TEXTS
    validation_metrics = ("loss", "rmse", "spearman", "pearson")
    shows_forgetting = False

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        known = model_labels(self.config)
        self.labels = known if len(known) == 1 else ["score"]

    def encode(self, rows: list[Row]) -> list[Encoded]:
        encoded = zip(rows, encode_texts(rows, self.tokenizer, self.max_length), strict=True)
        return [
            Encoded([each.examples[0].with_extras(**{SCORES: row["score"]})], each.lost_tokens) for row, each in encoded
        ]

    def plan(self) -> dict[str, Any]:
        values = set(_true(self.train_examples).tolist())
        if len(values) == 1:
            raise UserError(f"every training row has the score {values.pop():g}")
        if values == {0, 1}:
            raise UserError("the scores are all 0 or 1, which are two classes: use `kind: classification`")
        return super().plan()

    def preview(self) -> list[Piece]:
        *text, label = super().preview()
        return [*text, label | {"text": f"{self.train_examples[0].extras[SCORES][0]:g}"}]

    @cached_property
    def unit_and_offset(self) -> tuple[float, float]:
        """The power of ten nearest to the scores' spread, and their mean if the layer has a bias to hold that."""
        if self.job.scoring_only:
            assert self.job.model_ref
            return self.job.model_ref.metadata.get("calibration", {}).get("unit", 1.0), 0.0
        model, values = (
            skeleton(self.config, self.head, self.labels, self.job.trust_remote_code),
            _true(self.train_examples),
        )
        offset = 0.0 if output_layer(model, 1)[1].bias is None else float(values.mean())
        return float(10 ** np.round(np.log10(np.sqrt(np.mean((values - offset) ** 2)) or 1))), offset

    def adapt(self, model: Any) -> None:
        super().adapt(model)
        if self.job.scoring_only:
            return
        (unit, offset), (_, layer) = self.unit_and_offset, output_layer(model, 1)
        if not self.starts_at_random:  # it goes on from what it predicts now
            layer.weight.data /= unit
            if layer.bias is not None:
                layer.bias.data = (layer.bias.data - offset) / unit
        layer.register_forward_hook(lambda _, inputs, outputs: outputs.float() * unit + offset)

    def weights_to_save(self, model: Any, weights: dict[str, Any]) -> dict[str, Any]:
        (unit, offset), (name, _) = self.unit_and_offset, output_layer(model, 1)
        added = {f"{name}.weight": 0.0, f"{name}.bias": offset}
        plain = {key: weights[key] * unit + added[key] for key in added.keys() & weights.keys()}
        return weights | plain

    def calibrate(self, scorer: Scorer) -> dict[str, Any]:
        """For `evaluate`, whose loss is then the stage's."""
        return {"unit": self.unit_and_offset[0]}

    def objective(self) -> SquaredError:
        return SquaredError(self.unit_and_offset[0])

    def _scores(self, predicted: np.ndarray, true: np.ndarray) -> Scores:
        return errors(predicted, true, self.unit_and_offset[0]) | correlations(predicted, true)

    def measure(self, scorer: Scorer, examples: Examples, start: Scores | None) -> Scores:
        return self._scores(self.logits(scorer, examples)[:, 0], _true(examples))

    def score(self, scorer: Scorer, before: Scores | None) -> Scores:
        predicted, true = self.logits(scorer, self.test_examples)[:, 0], _true(self.test_examples)
        return self.with_own_metrics(self._scores(predicted, true), true.tolist(), predicted.tolist())

    def majority(self) -> tuple[str, Scores]:
        true = _true(self.test_examples)
        return "the mean", self._scores(np.full(len(true), _true(self.train_examples).mean()), true)

    def baseline(self) -> tuple[str, Scores]:
        texts, tests = (list(map(texts_in, rows)) for rows in (self.rows.read("train"), self.test_rows()))
        return "TF-IDF", self._scores(tfidf_values(texts, _true(self.train_examples), tests), _true(self.test_examples))


def _true(examples: Examples) -> np.ndarray:
    return np.array([example.extras[SCORES][0] for example in examples], float)
