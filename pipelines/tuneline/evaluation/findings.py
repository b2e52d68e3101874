"""What went wrong in a stage that ran to its end, said plainly, with the setting to try."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any

from tuneline.evaluation.verdicts import judged, number, scored_rows

_MOST_NAMED, _MOSTLY_EQUAL = 5, 0.9
_REPEATING = 0.2  # the share of replies from which it is worth saying
_RUN, _FEWEST_RUNS = 4, 16  # a reply repeats itself if most of its runs of so many words have come before


def findings(stage: dict[str, Any], spec: Any) -> list[str]:
    """`stage` is its metrics.json."""
    return [
        line
        for find in (_classes, _replies, _equal_rewards, _overfitting, _baselines, _forgetting)
        for line in find(stage, spec)
    ]


def _classes(stage: dict[str, Any], spec: Any) -> Iterator[str]:
    classes = stage["details"]["after"].get("classes", {})
    if unused := [f"'{label}'" for label, figures in classes.items() if figures["rows"] and not figures["predicted"]]:
        named = ", ".join(unused[:_MOST_NAMED]) + f" and {len(unused) - _MOST_NAMED} more" * (len(unused) > _MOST_NAMED)
        advice = "`class_weights: balanced`, or " * (
            spec.class_weights != "balanced" and "micro_f1" not in stage["after"]
        )
        yield f"The model never predicts {named}. Try {advice}a higher `train.num_train_epochs`."


def _replies(stage: dict[str, Any], spec: Any) -> Iterator[str]:
    if "stop_rate" not in stage["after"]:
        return
    replies = [answer["reply"] for answer in stage["details"]["after"]["replies"]]
    is_dpo, loss_types = spec.kind == "dpo", getattr(spec, "losses", ())
    if is_dpo:
        advice = (
            "Try " + "`loss_type: [sigmoid, sft]`, or " * ("sft" not in loss_types) + "a lower `train.learning_rate`."
        )
    elif spec.kind in ("kto", "grpo"):
        advice = "Try a higher `beta`, or a lower `train.learning_rate`."
    else:
        advice = "Try a higher `train.learning_rate` or `train.num_train_epochs`."
    if empty := replies.count(""):
        yield f"{empty} of {len(replies)} replies are empty. Try a lower `train.learning_rate`."
    if (repeating := sum(map(repeats_itself, replies))) >= _REPEATING * len(replies):
        earlier = sum(repeats_itself(answer["reply"]) for answer in stage["details"]["before"]["replies"])
        inherited = f"{earlier} did before this stage. Try more SFT first." if is_dpo and earlier >= repeating else ""
        yield f"{repeating} of {len(replies)} replies repeat themselves. {inherited or advice}"
    if "stop_rate" in stage["before"] and _is_worse("stop_rate", stage["change_intervals"], stage):
        before, after = (stage[moment]["stop_rate"] for moment in ("before", "after"))
        yield f"The stop rate fell from {before:.2f} to {after:.2f}. {advice}"


def _equal_rewards(stage: dict[str, Any], spec: Any) -> Iterator[str]:
    shares = [entry["frac_reward_zero_std"] for entry in stage.get("history", ()) if "frac_reward_zero_std" in entry]
    if shares and fmean(shares[: len(shares) // 2 + 1]) >= _MOSTLY_EQUAL <= fmean(shares):
        yield (
            f"In {fmean(shares):.0%} of the groups all samples had the same reward, which teaches nothing. "
            "Try a reward that gives partial credit, a higher `num_generations`, or SFT first."
        )


def repeats_itself(text: str) -> bool:
    """In a script without spaces, characters stand for words."""
    words = text.split() if len(text) < 15 * len(text.split()) else list(text)
    runs = [tuple(words[at : at + _RUN]) for at in range(len(words) - _RUN + 1)]
    return len(runs) >= _FEWEST_RUNS and len(set(runs)) < len(runs) / 2


def _overfitting(stage: dict[str, Any], spec: Any) -> Iterator[str]:
    if step := stage.get("overfitted_after"):
        kept = "That step was kept" if stage["best_step"] == step else "The last step was kept all the same"
        yield (
            f"The model overfitted: validation {stage['metric_for_best_model']} was best at step {step:,} of "
            f"{stage['steps']:,}. {kept}. Try a lower `train.num_train_epochs`, or more data."
        )


def _baselines(stage: dict[str, Any], spec: Any) -> Iterator[str]:
    for rival in filter(None, map(stage.get, ("majority", "baseline"))):
        if lost := [metric for metric in rival["metrics"] if _is_worse(metric, rival["lead_intervals"], stage)]:
            figures = ", ".join(f"{m} {number(stage['after'][m])} against {number(rival['metrics'][m])}" for m in lost)
            advice = "Try a higher `train.num_train_epochs`, a `sweep` of `train.learning_rate`, or more data."
            yield f"The model is worse than {rival['name']}: {figures}. {advice}"


def _forgetting(stage: dict[str, Any], spec: Any) -> Iterator[str]:
    for name, scores in stage.get("earlier", {}).items():
        for metric, after in scores["after"].items():
            before = scores["before"][metric]
            if _is_worse(metric, scores["change_intervals"], scores) and abs(after - before) > 0.02 * abs(before):
                yield (
                    f"On the test rows of {name}, {metric} went from {number(before)} to {number(after)}. "
                    "Try a lower `train.learning_rate`, or mix some of that data in."
                )


def _is_worse(metric: str, intervals: dict[str, list[float]], stage: dict[str, Any]) -> bool:
    return judged(metric, intervals[metric], scored_rows(metric, stage)) == "worse"
