"""GRPO: each step samples a group of completions for each prompt, rewards them, and learns from their differences."""

from collections.abc import Iterator, Sequence
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from tuneline.data.encoding.store import Examples
from tuneline.data.example import Example
from tuneline.data.formats.rows import Row
from tuneline.engine.batching import group_packed
from tuneline.engine.generation.sampling import Completion
from tuneline.engine.router import RouterLoss
from tuneline.engine.scorer import Scorer
from tuneline.engine.training.reference import StartingWeights
from tuneline.engine.training.steps import Prepare, Prepared, Step, StepLoader
from tuneline.errors import UserError
from tuneline.evaluation.intervals import Scores
from tuneline.evaluation.tokens import mean_over_rows
from tuneline.objectives.base import PER_TOKEN
from tuneline.objectives.grpo import ADVANTAGES, TOKEN_REFERENCE, PolicyGradient, advantages, token_shares
from tuneline.stages.rewarding import Rewarder
from tuneline.stages.sampling import SamplingStage, sample_figures

_TREE_TOKENS = 4096  # of a tree's completions, unless its prompt is longer: a micro-batch must hold a whole tree


class Grpo(SamplingStage):
    validation_metrics = ("reward",)

    @property
    def samples_per_prompt(self) -> int:  # type: ignore[override]
        return self.spec.num_generations

    @property
    def keeps_starting_weights(self) -> bool:
        return bool(self.spec.beta)

    def step_source(self, smoke: bool = True) -> StepLoader:
        if (batch := self.job.global_batch_size) % self.samples_per_prompt:
            raise UserError(
                f"the batch size counts samples, so `num_generations` ({self.samples_per_prompt}) must divide it "
                f"({batch}); set `global_batch_size`"
            )
        return super().step_source(smoke)

    def settings_in_force(self) -> dict[str, Any]:
        own = ("num_generations", "max_completion_length", "temperature", "beta", "loss_type")
        return super().settings_in_force() | {key: getattr(self.spec, key) for key in own}

    def plan(self) -> dict[str, Any]:
        self.rewarder.check(self._questions("train"))
        return super().plan()

    def objective(self) -> PolicyGradient:
        return PolicyGradient(self.spec.beta, self.spec.temperature)

    def transform(self, example: Example, epoch: int, index: int) -> Example:
        """The largest tree that the prompt can give. In training, its samples take the place of these completions."""
        longest, n = self.longest_completion(example), self.samples_per_prompt
        tree = next(self._trees(example, [longest] * n, np.ones(n), np.ones(n) / (n * len(longest))))
        return tree.with_extras(**{TOKEN_REFERENCE: np.full(len(tree.target_ids), -50.0)}) if self.spec.beta else tree

    def _trees(self, prompt: Example, group: Sequence[Any], gains: np.ndarray, shares: np.ndarray) -> Iterator[Example]:
        ids, budget = prompt.prompt_ids, self.spec.micro_batch_tokens
        room = budget - len(ids) if budget else max(_TREE_TOKENS, len(ids))
        for part in group_packed(range(len(group)), list(map(len, group)), room):
            yield Example.group(ids, [group[at] for at in part], **{ADVANTAGES: gains[part], PER_TOKEN: shares[part]})

    def prepare(self, scorer: Scorer) -> Prepare:
        start = StartingWeights(scorer.model) if self.spec.beta else None
        return partial(self._rollout, scorer, start, self.step_source().total)

    def _rollout(self, scorer: Scorer, start: StartingWeights | None, total: int, number: int, step: Step) -> Prepared:
        spec, prompts = self.spec, list(step.values())
        groups = self.sample(scorer, step, spec.num_generations, number)
        questions = [self._questions("train")[row] for row in self.train_examples.rows[list(step)]]
        each_reward, rewards = self._rewards(questions, prompts, groups, number, total)
        gains = advantages(rewards, spec.scale_rewards)
        lengths = np.array([[len(each.token_ids) for each in group] for group in groups])
        shares = token_shares(lengths, spec.loss_type, spec.max_completion_length)

        # Where all of a group's rewards are equal, only the KL term or a router's loss would have a gradient.
        kept = np.flatnonzero(gains.any(1) | bool(start or RouterLoss.of(scorer.model, self.head)))
        tokens = [[each.token_ids for each in group] for group in groups]
        trees = [tree for at in kept for tree in self._trees(prompts[at], tokens[at], gains[at], shares[at])]
        completions = [each for group in groups for each in group]
        figures = self._reward_figures(each_reward, rewards, gains) | sample_figures(completions)
        if start:
            with start.in_place():
                reference = scorer.log_probs(trees, spec.temperature)
            trees = [tree.with_extras(**{TOKEN_REFERENCE: own}) for tree, own in zip(trees, reference, strict=True)]
            gaps = np.concatenate(reference) - np.concatenate([each.logprobs for each in completions])
            figures["kl"] = float((np.expm1(gaps) - gaps).mean())
        # With nothing to learn the optimizer still steps on its momentum, for which it needs gradients of zero.
        idle = Example.group(prompts[0].input_ids[:1], [tokens[0][0][:1]], **{ADVANTAGES: [0.0], PER_TOKEN: [0.0]})
        return Prepared(dict(enumerate(trees or [idle])), figures, self._best_and_worst(prompts, groups, rewards))

    @cached_property
    def rewarder(self) -> Rewarder:
        return Rewarder(self.spec.rewards, self)

    @cached_property
    def _questions(self) -> Any:
        """By split, with one for each row."""
        return cache(lambda split: [self.questions(row)[0] for row in self.rows.read(split)])

    def _rewards(
        self, questions: Sequence[Row], prompts: Any, groups: Sequence[Sequence[Completion]], step: int, total: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """[samples, rewards], and their weighted sums [groups, n]. A sum is NaN if no reward applies."""
        samples = [
            self.as_sample(question, prompt.prompt_ids.tolist(), completion)
            for question, prompt, group in zip(questions, prompts, groups, strict=True)
            for completion in group
        ]
        values = self.rewarder(samples, len(groups[0]), step, total)
        sums = np.nansum(values * (self.spec.reward_weights or 1), axis=1)
        return values, np.where(np.isnan(values).all(1), np.nan, sums).reshape(len(groups), -1)

    def _reward_figures(self, each_reward: np.ndarray, rewards: np.ndarray, gains: np.ndarray) -> dict[str, float]:
        named = {"reward": rewards} | {name: each_reward[:, at] for name, at in self._parts().items()}
        figures = {name: float(np.nanmean(values)) for name, values in named.items() if np.isfinite(values).any()}
        return figures | {"frac_reward_zero_std": float(np.mean(~gains.any(1)))} | self.rewarder.logged

    def _parts(self) -> dict[str, int]:
        """Each reward's name among the results, if there are several, and its place."""
        names = list(self.rewarder.rewards)
        return {f"rewards/{name}": at for at, name in enumerate(names)} if len(names) > 1 else {}

    def _best_and_worst(self, prompts: Any, groups: Any, rewards: np.ndarray) -> list[dict[str, Any]]:
        """Of the group whose rewards are furthest apart."""
        known = np.nan_to_num(rewards)
        row = int(np.ptp(known, axis=1).argmax())
        prompt, order = self.text_of(prompts[row].prompt_ids.tolist()), known[row].argsort(kind="stable")
        return [self.shown(prompt, groups[row][at]) | {"reward": float(known[row, at])} for at in order[[-1, 0]]]

    def _held_out(self, scorer: Scorer, examples: Examples, split: str) -> tuple[Scores, list[Completion], np.ndarray]:
        completions, questions = self.sample_held_out(scorer, examples), self._questions(split)
        groups = [[completion] for completion in completions]
        each_reward, rewards = self._rewards([questions[row] for row in examples.rows], examples, groups, 0, 1)
        scores = mean_over_rows("reward", rewards.flatten(), examples.rows)
        for name, at in self._parts().items():
            scores |= mean_over_rows(name, each_reward[:, at], examples.rows)
        return scores, completions, rewards.flatten()

    def measure(self, scorer: Scorer, examples: Examples, start: Scores | None) -> Scores:
        return self._held_out(scorer, examples, "validation")[0]

    def score(self, scorer: Scorer, before: Scores | None) -> Scores:
        scores, completions, rewards = self._held_out(scorer, self.test_examples, "eval")
        if before is None and np.isnan(rewards).all():
            raise UserError("no reward gives a number for any of the test rows")
        return scores | self.sampled_replies(scorer, completions, reward=np.nan_to_num(rewards).tolist())
