"""What the stages share that train on the model's own samples. Their examples are prompts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tuneline.data.encoding.replies import encode_prompts
from tuneline.data.encoding.store import Encoded, Examples
from tuneline.data.example import Example
from tuneline.data.formats.cells import Dropped
from tuneline.data.formats.rows import PROMPTS, Row
from tuneline.engine.generation.generator import room_after
from tuneline.engine.generation.sampling import Completion, Request
from tuneline.engine.scorer import Scorer
from tuneline.engine.training.steps import Step
from tuneline.errors import UserError
from tuneline.evaluation.intervals import Scores, means
from tuneline.models.describe import context_length
from tuneline.stages.base import Job
from tuneline.stages.chatting import SMOKE_TOKENS, ChatStage, generator_of
from tuneline.stages.preview import Piece, preview

_REPLIES_KEPT = 32


class SamplingStage(ChatStage):
    formats = PROMPTS
    shows_forgetting = False

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        if context := context_length(self.config):  # a prompt leaves room for its samples
            self.max_length = min(self.max_length, context - min(self.spec.max_completion_length, context // 2))

    def questions(self, row: Row) -> list[Row]:
        (question,) = super().questions(row)
        if not (words := self.spec.max_prompt_words):
            return [question]
        if not isinstance(question["prompt"], str):
            raise UserError("`max_prompt_words` is for prompts that are plain text, and these are conversations")
        return [question | {"prompt": " ".join(question["prompt"].split()[:words])}]

    def encode(self, rows: list[Row]) -> list[Encoded | Dropped]:
        return encode_prompts([self.questions(row)[0] for row in rows], self.chat, self.max_length, self.strings)

    def preview(self) -> list[Piece]:
        prompt = preview(self.train_examples[0], self.head, self.tokenizer, (), "")
        return [*prompt, {"text": "the model's own samples", "scored": True}]

    def held_out(self, examples: Examples) -> list[Example]:
        """For a merge, which needs some tokens to score."""
        return [Example.path(each.input_ids, np.arange(len(each.input_ids)) > 0) for each in examples]

    def most_reply_tokens(self) -> int:
        return min(self.spec.max_completion_length, SMOKE_TOKENS) if self.job.smoke else self.spec.max_completion_length

    def longest_completion(self, prompt: Example) -> np.ndarray:
        """A stand-in for a sample, to size memory by."""
        return np.resize(prompt.input_ids, room_after(self.config, prompt.num_tokens, self.most_reply_tokens()))

    def sample(self, scorer: Scorer, prompts: Step, n: int, step: int | None = None) -> list[list[Completion]]:
        """A prompt's random numbers follow from its index and the step, so no resume or device count changes them."""
        occasion = [self.job.seed, 0 if step is None else step + 1]
        requests = [
            Request(prompt.prompt_ids.tolist(), int(np.random.SeedSequence([*occasion, index]).generate_state(1)[0]))
            for index, prompt in prompts.items()
        ]
        options = {"temperature": self.spec.temperature, "n": n, "logprobs": step is not None}
        params = self.sampling_params(scorer.model, self.most_reply_tokens(), **options)
        return generator_of(scorer).generate_batch(requests, params)

    def sample_held_out(self, scorer: Scorer, examples: Examples) -> list[Completion]:
        """One for each prompt, with the same random numbers each time."""
        return [completion for (completion,) in self.sample(scorer, dict(enumerate(examples)), 1)]

    def sampled_replies(self, scorer: Scorer, completions: Sequence[Completion], **columns: Any) -> Scores:
        """What `replies` gives, with the test prompts' samples in place of greedy replies."""
        replies = [
            self.shown(self.text_of(example.input_ids.tolist()), completion)
            | {name: values[at] for name, values in columns.items()}
            for at, (example, completion) in enumerate(zip(self.test_examples, completions, strict=True))
        ]
        answers = self.greedy(generator_of(scorer), self.own_prompts())
        details = Scores(details={"replies": replies[:_REPLIES_KEPT], "answers": answers})
        stops = means(stop_rate=[reply["stopped"] and bool(reply["reply"]) for reply in replies])
        return stops | details | self.greedy_metrics(scorer)


def sample_figures(completions: Sequence[Completion]) -> dict[str, float]:
    """Under TRL's names. A sampled token's negative log-probability is, on average, the entropy."""
    return {
        "completions/mean_length": float(np.mean([len(each.token_ids) for each in completions])),
        "completions/clipped_ratio": float(np.mean([each.finish_reason == "length" for each in completions])),
        "entropy": -float(np.concatenate([each.logprobs for each in completions]).mean()),
    }
