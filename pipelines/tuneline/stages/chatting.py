"""What the stages of causal models share: the chat format, and looking at what the model says."""

from collections.abc import Sequence
from datetime import date
from pathlib import Path
from typing import Any

from tuneline.data.encoding.builtin_templates import CHATML, CHATML_TOKENS
from tuneline.data.encoding.chat import OPTIONS, UNTRAINED, ChatFormat, with_bos
from tuneline.data.encoding.replies import Strings
from tuneline.data.encoding.text import tokenize
from tuneline.engine.generation.generator import Generator, room_after, stop_ids_of
from tuneline.engine.generation.sampling import Request, SamplingParams
from tuneline.engine.scorer import Scorer
from tuneline.engine.training.checkpoints import Checkpoints
from tuneline.evaluation.intervals import Scores, means
from tuneline.models.locate import ModelRef
from tuneline.models.save import align_special_ids
from tuneline.models.tokens import NewTokens
from tuneline.recipe.sections import as_list
from tuneline.stages import vocabulary
from tuneline.stages.base import Job, Paths
from tuneline.stages.trained import TrainedStage

_PROMPTS, _REPLY_TOKENS, _SMOKE_TOKENS = 32, 128, 8


class ChatStage(TrainedStage):
    head = "causal"

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        settings, self.today = self.tokenizer.init_kwargs, self.spec.chat_template_date or date.today()
        if job.template or self.spec.chat_template == "chatml":
            self.tokenizer.chat_template = job.template.text if job.template else with_bos(CHATML, self.tokenizer)
            settings.pop(UNTRAINED, None)
            settings.pop(OPTIONS, None)
        if self.spec.chat_template_kwargs:
            settings[OPTIONS] = settings.get(OPTIONS, {}) | self.spec.chat_template_kwargs
        self.chat = ChatFormat(self.tokenizer, lambda: self.today)
        self.strings: Strings = "with system" if self.chat.is_untrained else "turns"
        if self.spec.chat_template == "none":
            self.strings = "unchanged"
        if self.rows.facts["train"]["conversations"]:
            settings.pop(UNTRAINED, None)

    def tokens_to_add(self) -> dict[str, bool]:
        """Marks that the model's own template has as plain text stay so."""
        own = str(self.tokenizer.chat_template)
        if self.job.template:
            source, needed = str(self.job.template.text), self.job.template.tokens
        elif self.spec.chat_template == "chatml":
            source, needed = CHATML, dict.fromkeys(CHATML_TOKENS, True)
        else:
            source, needed = own, {}
        named = {token: token in source for token in self.spec.added_tokens}
        return named | {token: special for token, special in needed.items() if token not in own}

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

    def encoding_key(self) -> Any:
        return [self.strings, self._date]

    @property
    def _date(self) -> dict[str, str]:
        return {"chat_template_date": self.today.isoformat()} if self.chat.template.has_date else {}

    def scoring_settings(self) -> dict[str, Any]:
        """The saved tokenizer has the template, which this stage may have been the first to train on."""
        were_plain = self.strings == "with system" and self.rows.facts["eval"]["plain_prompts"]
        template = "none" if were_plain or self.strings == "unchanged" else "auto"
        return super().scoring_settings() | self._date | {"chat_template": template}

    def run(self, paths: Paths) -> dict[str, Any]:
        """A stage that is resumed on another day keeps the date that it began with."""
        self.today = date.fromisoformat(Checkpoints(paths.checkpoints).remember("date", self.today.isoformat))
        return super().run(paths) | self._date

    def adapt(self, model: Any) -> None:
        """So that stock `generate` stops where the replies end."""
        model.generation_config.eos_token_id = stop_ids_of(model, *self.chat.stop_ids())
        align_special_ids(model, self.tokenizer)

    def replies(self, scorer: Scorer) -> Scores:
        """The stop rate, with the greedy replies to the test prompts and to the recipe's own."""
        prompts = dict.fromkeys(tuple(example.prompt_ids.tolist()) for example in self.test_examples)
        roomy = sorted(prompts, key=lambda ids: -room_after(self.config, len(ids), _REPLY_TOKENS))
        held_out = [ids for ids in roomy if len(ids) > 1][:_PROMPTS]  # a `text` row has no prompt
        generator = Generator(scorer.model, scorer.precision, scorer.packed)
        shown = self._greedy(generator, [(self._text(ids), ids) for ids in held_out] + self._own_prompts())
        replies, answers = shown[: len(held_out)], shown[len(held_out) :]
        details = Scores(details={"replies": replies, "answers": answers})
        stops = [reply["stopped"] and bool(reply["reply"]) for reply in replies]  # saying nothing does not count
        return details | means(stop_rate=stops) if replies else details

    def answer_prompts(self, model_folder: Path) -> dict[str, list[dict[str, Any]]]:
        if not (prompts := self._own_prompts()):
            return {"before": [], "after": []}
        return {
            "before": self._greedy(Generator(self.starting_model(), self.precision), prompts),
            "after": self._greedy(Generator(self.saved_model(model_folder), self.precision), prompts),
        }

    def _own_prompts(self) -> list[tuple[str, Sequence[int]]]:
        texts = [self.chat.prompt([{"role": "user", "content": text}]) for text in self.spec.prompts]
        return list(zip(self.spec.prompts, tokenize(self.tokenizer, texts), strict=True))

    def _greedy(self, generator: Generator, prompts: Sequence[tuple[str, Sequence[int]]]) -> list[dict[str, Any]]:
        stop_ids = stop_ids_of(generator.model, *self.chat.stop_ids())
        params = SamplingParams(_SMOKE_TOKENS if self.job.smoke else _REPLY_TOKENS, stop_token_ids=stop_ids)
        results = generator.generate_batch([Request(ids) for _, ids in prompts], params)
        return [
            {
                "prompt": text,
                "reply": self._text(reply.token_ids),
                "tokens": len(reply.token_ids),
                "stopped": reply.finish_reason == "stop",
            }
            for (text, _), (reply,) in zip(prompts, results, strict=True)
        ]

    def _text(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True).strip()


def _stop_ids(model_ref: ModelRef, config: Any) -> list[int]:
    """Those at which the model stops as it comes."""
    generation = model_ref.read("generation_config.json") or {}
    named = [generation.get("eos_token_id"), getattr(config.get_text_config(), "eos_token_id", None)]
    return [token for tokens in named for token in as_list(tokens) if token is not None]
