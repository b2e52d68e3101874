"""A reward model's loss. An example is a prompt with a chosen and a rejected reply, and each gets one number."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import logsigmoid

from tuneline.data.example import Example
from tuneline.objectives.base import Needs, Objective, Targets

MARGIN = "margin"  # the extra that holds, under the chosen reply, by how much it should win


@dataclass(frozen=True)
class BradleyTerry(Objective):
    """loss = -log sigmoid(chosen - rejected - margin) + centering * (chosen + rejected)^2"""

    centering: float = 0.0

    logged = ("accuracy", "margin")  # TRL's names

    @property
    def needs(self) -> Needs:
        return Needs(logits=True, no_dropout=True)

    def weight(self, example: Example) -> float:
        return 1.0

    def sums(self, outputs: Tensor, targets: Targets) -> dict[str, Tensor]:
        pairs = self.by_pair(outputs.float().view(-1, 2), targets.extras[MARGIN][::2])
        return {name: (values * targets.is_real[::2]).sum() for name, values in pairs.items()}

    def by_pair(self, rewards: Tensor, wanted: Tensor) -> dict[str, Tensor]:
        """[N, 2] and the margins [N] -> [N]. A tie is half right."""
        chosen, rejected = rewards.unbind(1)
        loss = -logsigmoid(chosen - rejected - wanted) + self.centering * (chosen + rejected) ** 2
        return {"loss": loss, "accuracy": ((chosen - rejected).sign() + 1) / 2, "margin": chosen - rejected}
