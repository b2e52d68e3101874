"""What the stages of chat models share: where a reply ends, and looking at what the model says."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
lazy from trl.chat_template_utils import parse_response

from tuneline.data.encoding.replies import encode_prompts
from tuneline.data.encoding.text import tokenize
from tuneline.data.formats.cells import Dropped
from tuneline.data.formats.questions import questions_in
from tuneline.data.formats.rows import Row, RowFormat, for_rewards
from tuneline.engine.generation.generator import Generator, room_after, stop_ids_of
from tuneline.engine.generation.sampling import Completion, Request, SamplingParams
from tuneline.engine.scorer import Scorer
from tuneline.errors import UserError
from tuneline.evaluation.intervals import Scores, means
from tuneline.evaluation.tokens import mean_over_rows
from tuneline.models.locate import ModelRef
from tuneline.models.save import align_special_ids
from tuneline.models.tokens import NewTokens
from tuneline.recipe.rewards import is_users_code
from tuneline.recipe.sections import as_list
from tuneline.stages import vocabulary
from tuneline.stages.rewarding import Rewarder
from tuneline.stages.templated import TemplatedStage
from tuneline.stages.user_functions import Sample

_PROMPTS, _REPLY_TOKENS, SMOKE_TOKENS = 32, 128, 8
_TAG_TOKENS = 10  # that `<think>` and a line break take at most
_OWN_METRICS = {"loss", "perplexity", "stop_rate", "preference_accuracy", "likelihood_accuracy"}


class ChatStage(TemplatedStage):
    head = "causal"

    def row_formats(self) -> Sequence[RowFormat]:
        rewards = self.spec.all_rewards
        return for_rewards(self.formats, any(map(is_users_code, rewards))) if rewards else self.formats

    def plan(self) -> dict[str, Any]:
        planned = super().plan()
        if self.spec.metrics:
            self.metrics.check([question for _, question, _ in self._test_questions])
        return planned

    def new_tokens(self) -> NewTokens:
        """A template's tokens are learned if the base does not stop at its end token, or has never trained that."""
        tokens, model_ref, ids = super().new_tokens(), self.job.model_ref, self.tokenizer.convert_tokens_to_ids
        uses_template = self.strings == "turns" or self.rows.facts["train"]["conversations"]
        if not (self.spec.learn_template_tokens and uses_template and model_ref):
            return tokens
        end, stops = ids(self.chat.turns.end), _stop_ids(model_ref, self.config)
        marks = set(ids(self.chat.template_tokens)) - {self.tokenizer.bos_token_id, *stops, *tokens.added}
        doubtful = vocabulary.spellings(self.tokenizer, sorted(marks | {end} - tokens.added.keys()), self.embedded)
        added = dict(tokens.added)
        if own_ends := [token for token in stops if token != end and token < self.embedded]:
            (added if end in added else doubtful)[end] = own_ends[:1]  # so that it ends a text from the first step
        is_known = end in stops and not tokens.doubtful
        return NewTokens(tokens.size, added, {**doubtful, **tokens.doubtful}, end if is_known else None)

    def adapt(self, model: Any) -> None:
        """So that stock `generate` stops where the replies end."""
        model.generation_config.eos_token_id = stop_ids_of(model, *self.chat.stop_ids())
        align_special_ids(model, self.tokenizer)

    def replies(self, scorer: Scorer) -> Scores:
        """The stop rate and the `metrics`, with the greedy replies to the test prompts and to the recipe's own."""
        prompts = dict.fromkeys(tuple(example.prompt_ids.tolist()) for example in self.test_examples)
        roomy = sorted(prompts, key=lambda ids: -room_after(self.config, len(ids), _REPLY_TOKENS))
        held_out = [ids for ids in roomy if len(ids) > 1][:_PROMPTS]  # a `text` row has no prompt
        shown = self.greedy(generator_of(scorer), [(self.text_of(ids), ids) for ids in held_out] + self.own_prompts())
        replies, answers = shown[: len(held_out)], shown[len(held_out) :]
        details = Scores(details={"replies": replies, "answers": answers}) | self.greedy_metrics(scorer)
        stops = [reply["stopped"] and bool(reply["reply"]) for reply in replies]  # saying nothing does not count
        return details | means(stop_rate=stops) if replies else details

    @cached_property
    def metrics(self) -> Rewarder:
        rewarder = Rewarder(self.spec.metrics, self)
        for name in rewarder.rewards.keys() & {*_OWN_METRICS, *self.validation_metrics}:
            raise UserError(f"metrics: the stage reports a `{name}` of its own; give yours another name")
        return rewarder

    def questions(self, row: Row) -> list[Row]:
        return list(questions_in(row))

    @cached_property
    def _test_questions(self) -> list[tuple[int, Row, list[int]]]:
        """Each with its row's number and its prompt's tokens."""
        asked = [(at, question) for at, row in enumerate(self.test_rows()) for question in self.questions(row)]
        encoded = encode_prompts([question for _, question in asked], self.chat, self.max_length, self.strings)
        kept = [(*one, each) for one, each in zip(asked, encoded, strict=True) if not isinstance(each, Dropped)]
        if not kept:
            raise UserError("`metrics` need test rows with a prompt, and these have none")
        return [(at, question, each.examples[0].input_ids.tolist()) for at, question, each in kept]

    def greedy_metrics(self, scorer: Scorer) -> Scores:
        scores = Scores()
        if not self.spec.metrics:
            return scores
        rows, questions, prompts = zip(*self._test_questions, strict=True)
        params = self.sampling_params(scorer.model, self.most_reply_tokens())
        results = generator_of(scorer).generate_batch(list(map(Request, prompts)), params)
        samples = list(map(self.as_sample, questions, prompts, (reply for (reply,) in results), strict=True))
        for name, values in zip(self.metrics.rewards, self.metrics(samples).T, strict=True):
            scores |= mean_over_rows(name, values, np.array(rows))
        return scores

    def most_reply_tokens(self) -> int:
        """Room for twice the longest of the test rows' own replies."""
        longest = max(int(example.completion_lengths().max()) for example in self.test_examples)
        return max(_REPLY_TOKENS, min(2 * longest, self.max_length))

    def sampling_params(self, model: Any, tokens: int, **options: Any) -> SamplingParams:
        tokens = min(tokens, SMOKE_TOKENS) if self.job.smoke else tokens
        return SamplingParams(tokens, stop_token_ids=stop_ids_of(model, *self.chat.stop_ids()), **options)

    def as_sample(self, question: Row, prompt_ids: list[int], completion: Completion) -> Sample:
        """As in TRL, the reply to a conversation is a message, which a tokenizer that knows how takes apart."""
        ids = completion.token_ids
        text = self.tokenizer.decode(ids[:-1] if completion.finish_reason == "stop" else ids, skip_special_tokens=True)
        message = None if isinstance(question["prompt"], str) else {"role": "assistant", "content": text}
        if message and getattr(self.tokenizer, "response_template", None):
            message = parse_response(self.tokenizer, ids, prompt_ids)
        return Sample(question, text, ids, message, self._after_thought(prompt_ids, ids, text))

    def _after_thought(self, prompt_ids: list[int], ids: list[int], text: str) -> str:
        """A template may open the thought in the prompt, and its tags may be special tokens, which `text` lacks."""
        opening, written = self.tokenizer.decode(prompt_ids[-_TAG_TOKENS:]), self.tokenizer.decode(ids)
        if "</think>" not in written:
            return "" if opening.rstrip().endswith("<think>") or "<think>" in written else text
        if "</think>" in text:
            return text
        end = len(ids) - ids[::-1].index(self.tokenizer.convert_tokens_to_ids("</think>"))
        return self.tokenizer.decode(ids[end:], skip_special_tokens=True)

    def answer_prompts(self, model_folder: Path) -> dict[str, list[dict[str, Any]]]:
        if not (prompts := self.own_prompts()):
            return {"before": [], "after": []}
        return {
            "before": self.greedy(Generator(self.starting_model(), self.precision), prompts),
            "after": self.greedy(Generator(self.saved_model(model_folder), self.precision), prompts),
        }

    def own_prompts(self) -> list[tuple[str, Sequence[int]]]:
        texts = [self.chat.prompt([{"role": "user", "content": text}]) for text in self.spec.prompts]
        return list(zip(self.spec.prompts, tokenize(self.tokenizer, texts), strict=True))

    def greedy(self, generator: Generator, prompts: Sequence[tuple[str, Sequence[int]]]) -> list[dict[str, Any]]:
        params = self.sampling_params(generator.model, _REPLY_TOKENS)
        results = generator.generate_batch([Request(ids) for _, ids in prompts], params)
        return [self.shown(text, reply) for (text, _), (reply,) in zip(prompts, results, strict=True)]

    def shown(self, prompt: str, reply: Completion) -> dict[str, Any]:
        """As metrics.json has a reply."""
        ids, stopped = reply.token_ids, reply.finish_reason == "stop"
        return {"prompt": prompt, "reply": self.text_of(ids), "tokens": len(ids), "stopped": stopped}

    def text_of(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True).strip()


def generator_of(scorer: Scorer) -> Generator:
    return Generator(scorer.model, scorer.precision, scorer.packed)


def _stop_ids(model_ref: ModelRef, config: Any) -> list[int]:
    """Those at which the model stops as it comes."""
    generation = model_ref.read("generation_config.json") or {}
    named = [generation.get("eos_token_id"), getattr(config.get_text_config(), "eos_token_id", None)]
    return [token for tokens in named for token in as_list(tokens) if token is not None]
