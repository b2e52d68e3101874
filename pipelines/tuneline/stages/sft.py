"""Supervised fine-tuning: cross-entropy on the replies."""

from tuneline.data.cells import Dropped
from tuneline.data.examples import Encoded
from tuneline.data.replies import encode_replies
from tuneline.data.shapes import Row
from tuneline.engine.scorer import Scorer
from tuneline.evaluation.intervals import Scores
from tuneline.evaluation.tokens import token_loss
from tuneline.stages.chatting import ChatStage


class Sft(ChatStage):
    def encode(self, rows: list[Row]) -> list[Encoded | Dropped]:
        return encode_replies(rows, self.chat, self.max_length)

    def score(self, scorer: Scorer, before: Scores | None) -> Scores:
        return token_loss(self.eval_examples.rows, scorer.log_probs(self.eval_examples)) | self.replies(scorer)
