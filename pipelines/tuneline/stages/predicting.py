"""What the stages share whose model gives an answer for each text: the user's own metrics of those answers."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from tuneline.errors import UserError, blame
from tuneline.evaluation.intervals import Scores
from tuneline.recipe.rewards import names_of
from tuneline.stages.trained import TrainedStage
from tuneline.stages.user_functions import load_function, metric_scores


class PredictingStage(TrainedStage):
    @cached_property
    def metric_functions(self) -> dict[str, Callable[..., Any]]:
        with blame("metrics"):
            functions = [load_function(name, self.job) for name in self.spec.metrics]
        return dict(zip(names_of(self.spec.metrics), functions, strict=True))

    def plan(self) -> dict[str, Any]:
        return super().plan() | ({"metrics": list(self.metric_functions)} if self.spec.metrics else {})

    def with_own_metrics(self, scores: Scores, true: Sequence[Any], predicted: Sequence[Any]) -> Scores:
        """The answers are as `predict` gives them."""
        for name, function in self.metric_functions.items() if self.spec.metrics else ():
            if name in scores.values:
                raise UserError(f"metrics: the stage reports a `{name}` of its own; give yours another name")
            scores |= metric_scores(name, function, true, predicted)
        return scores
