"""Direct preference optimization, against the model that the stage starts from."""

import torch

from tuneline.data.encoding.replies import encode_alternatives
from tuneline.data.encoding.store import Encoded
from tuneline.data.formats.cells import Dropped
from tuneline.data.formats.rows import PREFERENCES, Row
from tuneline.engine.scorer import Scorer
from tuneline.evaluation.intervals import Scores, means
from tuneline.objectives.dpo import REPLIES, Preference, chosen_minus_rejected
from tuneline.stages.chatting import ChatStage


class Dpo(ChatStage):
    formats = PREFERENCES
    relative_metrics = ("loss", "preference_accuracy")
    branch_label = "rather than:"

    def encode(self, rows: list[Row]) -> list[Encoded | Dropped]:
        return encode_alternatives(rows, REPLIES, self.chat, self.max_length, self.strings)

    def objective(self) -> Preference:
        return Preference(self.spec.beta, self.spec.loss_type)

    def score(self, scorer: Scorer, before: Scores | None) -> Scores:
        own = self.completion_scores(scorer)
        policy, reference, lengths = (
            torch.tensor(scores.details[name], dtype=torch.float64).flatten()
            for scores, name in ((own, "log_probs"), (before or own, "log_probs"), (own, "lengths"))
        )
        pairs = self.objective().by_pair(policy, reference, lengths)
        metrics = means(
            loss=pairs["loss"],
            preference_accuracy=_wins(pairs["rewards/margins"]),
            likelihood_accuracy=_wins(chosen_minus_rejected(policy / lengths)),
        )
        return metrics | own | Scores(details={"margins": pairs["rewards/margins"].tolist()}) | self.replies(scorer)


def _wins(margins: torch.Tensor) -> torch.Tensor:
    """A tie counts as half, so a model that equals its reference scores 0.5."""
    return (margins.sign() + 1) / 2
