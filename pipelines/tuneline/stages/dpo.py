"""Direct preference optimization, against the model that the stage starts from."""

import numpy as np
import torch

from tuneline.data.cells import Dropped
from tuneline.data.examples import Encoded
from tuneline.data.replies import encode_pairs
from tuneline.data.shapes import Row
from tuneline.engine.losses import Preference, dpo_loss
from tuneline.engine.scorer import Scorer
from tuneline.evaluation.intervals import Scores, means
from tuneline.stages.chatting import ChatStage


class Dpo(ChatStage):
    def encode(self, rows: list[Row]) -> list[Encoded | Dropped]:
        return encode_pairs(rows, self.chat, self.max_length)

    def objective(self) -> Preference:
        return Preference(self.spec.beta, self.spec.loss_type)

    def reference_scores(self, scorer: Scorer) -> Scores:
        """The summed log-probabilities [pairs, 2] and the lengths of the held-out replies."""
        tokens = zip(scorer.log_probs(self.eval_examples), self.eval_examples, strict=True)
        replies = [np.split(log_probs, [-len(example.rejected_ids)]) for log_probs, example in tokens]
        sums = [[reply.sum(dtype=float) for reply in pair] for pair in replies]
        return Scores(details={"log_probs": sums, "lengths": [list(map(len, pair)) for pair in replies]})

    def score(self, scorer: Scorer, before: Scores | None) -> Scores:
        own = self.reference_scores(scorer)
        policy, lengths = (torch.tensor(own.details[name], dtype=torch.float64) for name in ("log_probs", "lengths"))
        reference = torch.tensor((before or own).details["log_probs"], dtype=torch.float64)
        margins = self.spec.beta * -(policy - reference).diff()[:, 0]
        metrics = means(
            loss=dpo_loss(policy, reference, lengths, self.spec.beta, self.spec.loss_type),
            preference_accuracy=_wins(margins),
            likelihood_accuracy=_wins(-(policy / lengths).diff()[:, 0]),
        )
        return metrics | own | Scores(details={"margins": margins.tolist()}) | self.replies(scorer)


def _wins(margins: torch.Tensor) -> torch.Tensor:
    """A tie counts as half, so a model that equals its reference scores 0.5."""
    return (margins.sign() + 1) / 2
