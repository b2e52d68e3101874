"""How many validation rows are scored, and how often. It follows from token counts, so it is the same on any device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tuneline.data.encoding.store import Examples
from tuneline.devices import launch
from tuneline.engine.training.steps import StepLoader, in_steps
from tuneline.errors import UserError, unknown
from tuneline.evaluation.verdicts import FEWEST_ROWS
from tuneline.recipe.trained import Trained

_SHARE = 0.1  # of the tokens trained on; scoring a token takes less than half as long as training on it
_WANTED_TIMES, _MOST_TIMES = 5, 10
_WANTED_ROWS, _ROWS_TO_STEER = 50, 200


@dataclass(frozen=True)
class Schedule:
    examples: Examples
    times: int
    metric: str  # that decides

    def steps(self, spec: Trained, total: int) -> int:
        """Between two validations."""
        return in_steps(spec.train.eval_steps, total) or math.ceil(total / self.times)

    def describe(self, spec: Trained, total: int) -> dict[str, Any]:
        return {"rows": len(set(self.examples.rows)), "eval_steps": self.steps(spec, total), "metric": self.metric}


def schedule(
    spec: Trained, source: StepLoader, examples: Examples, metrics: Sequence[str], repeats: int
) -> Schedule | None:
    """None if there is no validation. What the recipe asks for may take more than the usual share.

    Training goes `repeats` times through each example of a step, as GRPO does with its samples.
    """
    asked, patience = spec.keys_that_need_validation, spec.train.early_stopping_patience
    metric = (spec.train.metric_for_best_model or metrics[0]).removeprefix("eval_")  # as transformers allows
    if metric not in metrics:
        raise UserError(f"train.metric_for_best_model: {unknown('metric', metric, metrics)}")
    if launch.is_sharded() and not launch.uses_fsdp2():
        if asked:
            raise UserError(f"`{asked[0]}` needs validation, which of the sharded launches only `fsdp2` has")
        return None
    if not examples:
        if asked:
            raise UserError(
                f"`{asked[0]}` needs validation rows, and there are none. Give `data.validation_source`, "
                "or `data.validation_limit` to cut that many from train."
            )
        return None
    allowed = _SHARE * repeats * source.dataset.num_tokens.sum() * source.total / source.steps_per_epoch
    if not any(data.asks_for_validation for data in spec.data):
        affordable = allowed * examples.counts["kept"] / examples.num_tokens.sum()  # rows, over all validations
        rows = max(affordable / _WANTED_TIMES, min(affordable, _WANTED_ROWS), _ROWS_TO_STEER * bool(asked))
        if rows < FEWEST_ROWS:
            return None
        examples = examples.sample(int(rows))
    times = min(int(allowed // examples.num_tokens.sum()), _MOST_TIMES)
    return Schedule(examples, max(times, 1, 4 * bool(spec.sweep), 4 * (patience or 0)), metric)
