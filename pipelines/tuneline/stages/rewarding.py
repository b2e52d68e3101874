"""A list of rewards of any form, applied to samples: GRPO's `rewards`, and every chat stage's `metrics`."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial
from statistics import fmean
from typing import Any

import numpy as np
from transformers import TrainerState

from tuneline.data.formats.rows import Row
from tuneline.devices import processes
from tuneline.errors import UserError, blame
from tuneline.inference.reward_models import RewardModel, output_for
from tuneline.objectives.rewards import REWARDS, tool_call
from tuneline.recipe.rewards import ModelReward, RegexReward, RewardSpec, is_users_code, names_of
from tuneline.stages.templated import TemplatedStage
from tuneline.stages.user_functions import Sample, call_function, load_function


class Rewarder:
    def __init__(self, rewards: Sequence[RewardSpec], stage: TemplatedStage) -> None:
        self.rewards, self.stage, self.job = dict(zip(names_of(rewards), rewards, strict=True)), stage, stage.job
        self.models: dict[str, RewardModel] = {}
        self.function = cache(partial(load_function, job=self.job))  # so that a later edit of its file stops no run
        self.logged: dict[str, float] = {}  # what the functions gave to `log_metric` in the last call

    def check(self, questions: Sequence[Row]) -> None:
        """Find what can be found without weights."""
        answers = [answer for question in questions if (answer := question["columns"].get("answer")) is not None]
        for name, reward in self.rewards.items():
            with blame(f"the reward {name}"):
                if isinstance(reward, ModelReward):
                    *_, head, labels = self.stage.helper(reward.model)
                    output_for(reward.label, head, labels)
                elif is_users_code(reward):
                    self.function(str(reward))
                elif isinstance(reward, str) and all(REWARDS[reward]("", each) is None for each in [None, *answers]):
                    raise UserError(
                        "no row has an answer that it can compare with. Name the column with `columns: {answer: NAME}`."
                    )

    def __call__(self, samples: Sequence[Sample], group: int = 1, step: int = 0, total: int = 0) -> np.ndarray:
        """[samples, rewards], with NaN where a reward does not apply. Each `group` goes to one process."""
        values, self.logged = [], {}
        for name, reward in self.rewards.items():
            with blame(f"the reward {name}"):
                if isinstance(reward, ModelReward):
                    values.append(self._by_model(name, reward, samples))
                elif is_users_code(reward):
                    state = TrainerState(global_step=step, max_steps=total)
                    values.append(self._by_function(self.function(str(reward)), samples, group, state))
                else:
                    values.append([self._built_in(reward, sample) for sample in samples])
        return np.array(values, float).T

    def _by_model(self, name: str, reward: ModelReward, samples: Sequence[Sample]) -> Any:
        if name not in self.models:
            model_ref = self.job.helpers.unchanged_model(reward.model)
            self.models[name] = RewardModel(model_ref, reward.label, self.job.spec.precision)
        values = self.models[name]([sample.question | {"completion": sample.text} for sample in samples])
        for at in np.flatnonzero(~np.isfinite(values)).tolist():
            raise UserError(f"it gave {values[at]} for {samples[at].place}")
        return values

    def _by_function(self, function: Any, samples: Sequence[Sample], group: int, state: TrainerState) -> list[float]:
        shares = np.array_split(np.arange(len(samples)).reshape(-1, group), processes.count())
        mine, logged = [samples[at] for at in shares[processes.rank()].flatten().tolist()], defaultdict(list)
        extras = {
            "trainer_state": state,
            "log_metric": lambda name, value: logged[f"rewards/{name}"].append(float(value)),
            "log_extra": lambda column, values: None,  # TRL's table of completions has no counterpart here
        }
        parts = processes.everywhere(lambda: (call_function(function, mine, extras) if mine else [], logged))
        for name in dict.fromkeys(name for _, each in parts for name in each):
            self.logged[name] = fmean(value for _, each in parts for value in each[name])
        return [value for values, _ in parts for value in values]

    def _built_in(self, reward: RewardSpec, sample: Sample) -> float | None:
        answer = sample.question["columns"].get("answer")
        if isinstance(reward, RegexReward):
            return float(bool(re.search(reward.regex, sample.text)))
        if reward == "tool_call":
            return tool_call(
                sample.answer, answer, partial(self.stage.chat.written_calls, tools=sample.question.get("tools"))
            )
        return REWARDS[str(reward)](sample.answer, answer)
