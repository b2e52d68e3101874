"""KTO: learning from thumbs up and down, against the model that the stage starts from."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tuneline.data.encoding.replies import encode_alternatives
from tuneline.data.encoding.store import Encoded, Examples
from tuneline.data.formats.cells import Dropped
from tuneline.data.formats.rows import RATED_REPLIES, Row
from tuneline.engine.scorer import Scorer
from tuneline.engine.training.reference import StartingWeights
from tuneline.engine.training.steps import Prepare, Prepared, Step
from tuneline.errors import UserError
from tuneline.evaluation.intervals import Scores
from tuneline.evaluation.ranking import ranking_accuracy
from tuneline.evaluation.tokens import mean_over_rows
from tuneline.objectives.dpo import REPLIES
from tuneline.objectives.kto import DESIRABLE, KL, Unpaired, mismatched
from tuneline.stages.chatting import ChatStage

_OF_THE_LOSS = {"beta", "loss_type", "desirable_weight", "undesirable_weight"}


class Kto(ChatStage):
    formats = RATED_REPLIES
    relative_metrics = ("loss", "preference_accuracy")
    shows_forgetting = False

    def encode(self, rows: list[Row]) -> list[Encoded | Dropped]:
        """A pair gives two examples."""
        encoded = encode_alternatives(rows, [*REPLIES, "completion"], self.chat, self.max_length, self.strings)
        return [
            each if isinstance(each, Dropped) else _rated(row, each) for row, each in zip(rows, encoded, strict=True)
        ]

    def objective(self) -> Unpaired:
        facts = self.rows.facts["train"]
        labels = Counter(facts["labels"])
        pairs = facts["rows"] - sum(facts["dropped"].values()) - labels.total()
        good, bad = labels["true"] + pairs, labels["false"] + pairs
        if not (good and bad):  # nothing to even out
            good = bad = 1
        weights = self.spec.desirable_weight or max(1, bad / good), self.spec.undesirable_weight or max(1, good / bad)
        return Unpaired(self.spec.beta, *map(float, weights))

    def settings_in_force(self) -> dict[str, Any]:
        own = {name: round(value, 3) for name, value in vars(self.objective()).items()}
        return super().settings_in_force() | own

    def scoring_settings(self) -> dict[str, Any]:
        return super().scoring_settings() | vars(self.objective())

    @property
    def keeps_starting_weights(self) -> bool:
        return self.spec.loss_type == "kto"

    def plan(self) -> dict[str, Any]:
        if self.spec.loss_type == "kto" and self.job.global_batch_size < 2:
            raise UserError("KTO estimates its KL term from the other replies of a step, so its batch needs at least 2")
        return super().plan()

    def prepare(self, scorer: Scorer) -> Prepare | None:
        """The KL term is estimated from the whole step, so it is known before any micro-batch runs."""
        if self.spec.loss_type != "kto":
            return None
        start = StartingWeights(scorer.model)

        def with_kl(number: int, step: Step) -> Prepared:
            unrelated = mismatched(list(step.values()), self.max_length)
            policy = np.concatenate(scorer.log_probs(unrelated))
            with start.in_place():
                reference = np.concatenate(scorer.log_probs(unrelated))
            kl = max(0.0, (policy - reference).sum(dtype=float) / len(step))
            return Prepared({index: example.with_extras(**{KL: kl}) for index, example in step.items()}, {})

        return with_kl

    @property
    def validation_metrics(self) -> Sequence[str]:  # type: ignore[override]
        """Trials with different objectives cannot be compared by their losses."""
        return ["loss"] * _OF_THE_LOSS.isdisjoint(self.spec.sweep) + ["preference_accuracy"]

    def measure(self, scorer: Scorer, examples: Examples, start: Scores | None) -> Scores:
        """The held-out loss has no KL term, which would tie a row's score to the others."""
        own = self.completion_scores(scorer, examples)
        ratios = np.subtract(own.details["log_probs"], (start or own).details["log_probs"]).flatten()
        desirable = np.concatenate([example.extras[DESIRABLE] for example in examples]) == 1
        losses = self.objective().by_reply(torch.tensor(ratios), torch.tensor(desirable), torch.zeros(()))["loss"]
        accuracy = ranking_accuracy("preference_accuracy", ratios, desirable, examples.rows)
        return mean_over_rows("loss", losses.numpy(), examples.rows) | accuracy | own

    def score(self, scorer: Scorer, before: Scores | None) -> Scores:
        return self.measure(scorer, self.test_examples, before) | self.replies(scorer)


def _rated(row: Row, encoded: Encoded) -> Encoded:
    verdicts = [row["label"] == "true"] if "label" in row else [True, False]
    paths = zip(encoded.examples[0].paths(), verdicts, strict=True)
    return Encoded([path.with_extras(**{DESIRABLE: good, KL: 0.0}) for path, good in paths], encoded.lost_tokens)
