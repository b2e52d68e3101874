"""What SFT and DPO share: the chat format, and looking at what the model says."""

from collections.abc import Sequence
from typing import Any

from tuneline.data.chat import ChatFormat
from tuneline.data.text import tokenize
from tuneline.engine.scorer import Scorer
from tuneline.evaluation.intervals import Scores, means
from tuneline.inference.decoding import continue_all, room_after, stop_ids_of
from tuneline.stages.base import Job
from tuneline.stages.trained import TrainedStage

_PROMPTS, _REPLY_TOKENS, _SMOKE_TOKENS = 32, 128, 8


class ChatStage(TrainedStage):
    head = "causal"
    stock_engine = "trl"

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.chat = ChatFormat(self.tokenizer)

    def adapt(self, model: Any) -> None:
        """So that stock `generate` stops where the replies end."""
        model.generation_config.eos_token_id = stop_ids_of(model, *self.chat.stop_ids())
        model.generation_config.pad_token_id = self.tokenizer.pad_token_id

    def replies(self, scorer: Scorer) -> Scores:
        """The stop rate, with the greedy replies to the held-out prompts and to the recipe's own."""
        prompts = dict.fromkeys(
            tuple(example.input_ids[: example.prompt_length].tolist()) for example in self.eval_examples
        )
        roomy = sorted(prompts, key=lambda ids: -room_after(self.config, len(ids), _REPLY_TOKENS))
        held_out = [ids for ids in roomy if len(ids) > 1][:_PROMPTS]  # a `text` row has no prompt
        own = [self.chat.prompt([{"role": "user", "content": text}]) for text in self.spec.prompts]
        everything = [*held_out, *tokenize(self.tokenizer, own)]
        stops = stop_ids_of(scorer.model, *self.chat.stop_ids())
        limits = [_SMOKE_TOKENS if self.job.smoke else _REPLY_TOKENS] * len(everything)
        outputs = continue_all(scorer.model, everything, limits, stops, scorer.precision, packed=scorer.packed)
        shown = [
            {"prompt": prompt, "reply": self._text(ids), "tokens": len(ids), "stopped": bool(ids) and ids[-1] in stops}
            for prompt, ids in zip([*map(self._text, held_out), *self.spec.prompts], outputs, strict=True)
        ]
        replies, answers = shown[: len(held_out)], shown[len(held_out) :]
        details = Scores(details={"replies": replies, "answers": answers})
        return details | means(stop_rate=[reply["stopped"] for reply in replies]) if replies else details

    def _text(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True).strip()
