"""Direct preference optimization, against the model that the stage starts from."""

from collections.abc import Sequence
from typing import Any

import torch

from tuneline.data.encoding.replies import encode_alternatives
from tuneline.data.encoding.store import Encoded, Examples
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
        spec = self.spec
        return Preference(spec.beta, spec.losses, spec.label_smoothing, spec.simpo_gamma, spec.discopop_tau)

    @property
    def validation_metrics(self) -> Sequence[str]:  # type: ignore[override]
        """Trials with different objectives cannot be compared by their losses."""
        differ = self.spec.sweep.keys() & {
            "beta",
            "loss_type",
            "loss_weights",
            "label_smoothing",
            "simpo_gamma",
            "discopop_tau",
        }
        return ["loss"] * (not differ) + ["preference_accuracy", "likelihood_accuracy"]

    def settings_in_force(self) -> dict[str, Any]:
        losses = {"loss_type": list(self.spec.losses), "loss_weights": list(self.spec.losses.values())}
        return super().settings_in_force() | {"beta": self.spec.beta} | losses

    def measure(self, scorer: Scorer, examples: Examples, start: Scores | None) -> Scores:
        own = self.completion_scores(scorer, examples)
        policy, reference, lengths = (
            torch.tensor(scores.details[name], dtype=torch.float64).flatten()
            for scores, name in ((own, "log_probs"), (start or own, "log_probs"), (own, "lengths"))
        )
        pairs = self.objective().by_pair(policy, reference, lengths, -policy[::2] / lengths[::2].mean())
        margins = self.spec.beta * chosen_minus_rejected(policy - reference)  # also where the loss has no reference
        metrics = means(
            loss=pairs["loss"],
            preference_accuracy=_wins(margins),
            likelihood_accuracy=_wins(chosen_minus_rejected(policy / lengths)),
        )
        return metrics | own | Scores(details={"margins": margins.tolist()})

    def score(self, scorer: Scorer, before: Scores | None) -> Scores:
        return self.measure(scorer, self.test_examples, before) | self.replies(scorer)


def _wins(margins: torch.Tensor) -> torch.Tensor:
    """A tie counts as half, so a model that equals its reference scores 0.5."""
    return (margins.sign() + 1) / 2
