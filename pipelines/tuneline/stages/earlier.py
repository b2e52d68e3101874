"""A model on the test rows of the stages that it descends from, so that forgetting shows."""

from collections.abc import Iterator
from typing import Any

from tuneline import stages
from tuneline.data.encoding.store import Examples
from tuneline.engine.scorer import Scorer
from tuneline.evaluation.intervals import Scores
from tuneline.recipe.trained import Trained
from tuneline.stages.base import Job

_MOST_TOKENS = 20_000  # for each stage; a paired change needs far fewer rows than a score does


def earlier_stages(job: Job, most_tokens: int = _MOST_TOKENS) -> Iterator[tuple[str, Any, Examples]]:
    """Those that trained, the nearest first, each with a sample of its test examples."""
    for name, earlier in job.earlier.items():
        if isinstance(earlier.spec, Trained):
            stage: Any = stages.create(earlier)
            examples = stage.test_examples
            yield name, stage, examples.sample(examples.counts["kept"] * most_tokens // examples.num_tokens.sum())


def earlier_scores(stage: Any, scorer: Scorer) -> dict[str, Scores]:
    """For those with this stage's head and labels and with other test rows, by metrics that need no reference."""
    return {
        name: earlier.measure(scorer, examples, None).without(*earlier.relative_metrics)
        for name, earlier, examples in earlier_stages(stage.job)
        if earlier.shows_forgetting
        if (earlier.head, earlier.labels) == (stage.head, stage.labels) and earlier.test_digest() != stage.test_digest()
    }
