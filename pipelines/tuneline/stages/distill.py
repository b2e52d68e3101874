"""Distillation from a teacher: on the rows' replies, or on the student's own samples."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from tuneline.data.encoding.chat import OPTIONS, UNTRAINED
from tuneline.data.encoding.replies import encode_replies
from tuneline.data.encoding.store import Encoded, Examples
from tuneline.data.example import Example
from tuneline.data.formats.cells import Dropped
from tuneline.data.formats.rows import CONVERSATIONS, Row
from tuneline.devices.device import current_device
from tuneline.engine.generation.sampling import Completion
from tuneline.engine.scorer import Scorer
from tuneline.engine.training.steps import Prepare, Prepared, Step
from tuneline.errors import UserError
from tuneline.evaluation.intervals import Scores
from tuneline.evaluation.tokens import token_loss
from tuneline.models.describe import context_length
from tuneline.models.load import load_for_inference
from tuneline.objectives.distill import Divergence
from tuneline.stages.base import Job, Stage
from tuneline.stages.chatting import ChatStage
from tuneline.stages.sampling import SamplingStage, sample_figures


class Distill(ChatStage):
    """What the two ways share."""

    shows_forgetting = False

    @classmethod
    def for_job(cls, job: Job) -> Stage:
        stage = OnPolicy(job) if job.spec.on_policy else OnReplies(job)
        stage.require_fitting_teacher()
        return stage

    @cached_property
    def _teacher_facts(self) -> tuple[Any, Any, str, list[str]]:
        return self.helper(self.spec.teacher)

    @cached_property
    def tokenizer(self) -> Any:
        """A student that has learned no chat template takes the teacher's, in which the teacher is at its best."""
        own, teachers = super().tokenizer, self._teacher_facts[0]
        if self.spec.chat_template == "auto" and _has_template(teachers) and not _has_template(own):
            own.chat_template = teachers.chat_template
            own.init_kwargs.pop(UNTRAINED, None)
            own.init_kwargs |= {key: value for key, value in teachers.init_kwargs.items() if key == OPTIONS}
        return own

    def require_fitting_teacher(self) -> None:
        tokenizer, config, head, _ = self._teacher_facts
        if head != "causal":
            raise UserError("the teacher is not a causal language model")
        known = tokenizer.get_vocab()
        if strangers := sorted(
            (at, token) for token, at in self.tokenizer.get_vocab().items() if known.get(token) != at
        ):
            raise UserError(
                f"the teacher needs the student's vocabulary, but has another token at {len(strangers):,} of its ids, "
                f"such as {strangers[0][0]} ({strangers[0][1]!r})"
            )
        if (limit := context_length(config)) and limit < self.longest_example():
            raise UserError(f"the teacher takes at most {limit} tokens; lower `max_length`")

    def longest_example(self) -> int:
        return self.max_length

    @cached_property
    def teacher(self) -> Scorer:
        precision = current_device().resolve_precision(self.spec.precision, self._teacher_facts[1])
        model = load_for_inference(self.job.helpers.unchanged_model(self.spec.teacher), "causal", precision)
        return Scorer.checked(model, "causal", precision)

    def scorer(self, model: Any) -> Scorer:
        """The teacher is loaded now, since all processes must do that together and outside any step."""
        _ = self.teacher
        return super().scorer(model)

    def objective(self) -> Divergence:
        beta = float(self.spec.on_policy) if self.spec.beta is None else self.spec.beta
        chunk = current_device().softmax_chunk
        return Divergence(lambda batch: self.teacher.logits_alone(batch), beta, self.spec.temperature, chunk)

    def settings_in_force(self) -> dict[str, Any]:
        return super().settings_in_force() | {"on_policy": self.spec.on_policy, "beta": self.objective().beta}

    def divergence(self, scorer: Scorer, examples: Any, rows: Any) -> Scores:
        objective, teacher = self.objective(), self.teacher
        values = scorer.each(
            examples, lambda batch: -objective.by_token(scorer.logits(batch), teacher.logits_alone(batch))
        )
        return token_loss(rows, values, perplexity=False)


class OnReplies(Distill):
    formats = CONVERSATIONS
    branch_label = "the next reply branches off:"

    def encode(self, rows: list[Row]) -> list[Encoded | Dropped]:
        return encode_replies(rows, self.chat, self.max_length, self.strings)

    def measure(self, scorer: Scorer, examples: Examples, start: Scores | None) -> Scores:
        return self.divergence(scorer, examples, examples.rows)

    def score(self, scorer: Scorer, before: Scores | None) -> Scores:
        return self.measure(scorer, self.test_examples, None) | self.replies(scorer)


class OnPolicy(Distill, SamplingStage):
    def longest_example(self) -> int:
        wanted = self.max_length + self.spec.max_completion_length
        return min(wanted, context_length(self.config) or wanted)

    def transform(self, example: Example, epoch: int, index: int) -> Example:
        return Example.group(example.input_ids, [self.longest_completion(example)])

    def prepare(self, scorer: Scorer) -> Prepare:
        def sampled(number: int, step: Step) -> Prepared:
            completions = [completion for (completion,) in self.sample(scorer, step, 1, number)]
            examples = _answered(list(step.values()), completions)
            shown = self.shown(self.text_of(examples[0].prompt_ids.tolist()), completions[0])
            return Prepared(dict(zip(step, examples, strict=True)), sample_figures(completions), [shown])

        return sampled

    def measure(self, scorer: Scorer, examples: Examples, start: Scores | None) -> Scores:
        return self.divergence(scorer, _answered(examples, self.sample_held_out(scorer, examples)), examples.rows)

    def score(self, scorer: Scorer, before: Scores | None) -> Scores:
        examples = self.test_examples
        completions = self.sample_held_out(scorer, examples)
        divergence = self.divergence(scorer, _answered(examples, completions), examples.rows)
        return divergence | self.sampled_replies(scorer, completions)


def _answered(prompts: Any, completions: Sequence[Completion]) -> list[Example]:
    return [Example.group(prompt.prompt_ids, [own.token_ids]) for prompt, own in zip(prompts, completions, strict=True)]


def _has_template(tokenizer: Any) -> bool:
    return bool(tokenizer.chat_template) and not tokenizer.init_kwargs.get(UNTRAINED)
