"""What the stages of causal models share: the chat format, and looking at what the model says."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tuneline.data.encoding.chat import ChatFormat
from tuneline.data.encoding.text import tokenize
from tuneline.engine.generation.generator import Generator, room_after, stop_ids_of
from tuneline.engine.generation.sampling import Request, SamplingParams
from tuneline.engine.scorer import Scorer
from tuneline.evaluation.intervals import Scores, means
from tuneline.models.save import align_special_ids
from tuneline.stages.base import Job
from tuneline.stages.trained import TrainedStage

_PROMPTS, _REPLY_TOKENS, _SMOKE_TOKENS = 32, 128, 8


class ChatStage(TrainedStage):
    head = "causal"

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.chat = ChatFormat(self.tokenizer)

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
        return details | means(stop_rate=[reply["stopped"] for reply in replies]) if replies else details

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
