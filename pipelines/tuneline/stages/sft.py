"""Supervised fine-tuning: cross-entropy on the replies."""

from tuneline.data.encoding.replies import encode_replies
from tuneline.data.encoding.store import Encoded
from tuneline.data.formats.cells import Dropped
from tuneline.data.formats.rows import CONVERSATIONS, Row
from tuneline.engine.scorer import Scorer
from tuneline.evaluation.intervals import Scores
from tuneline.evaluation.tokens import token_loss
from tuneline.objectives.cross_entropy import CrossEntropy
from tuneline.stages.chatting import ChatStage


class Sft(ChatStage):
    formats = CONVERSATIONS
    branch_label = "the next reply branches off:"

    def encode(self, rows: list[Row]) -> list[Encoded | Dropped]:
        return encode_replies(rows, self.chat, self.max_length, self.strings)

    def objective(self) -> CrossEntropy:
        return CrossEntropy(self.spec.train.label_smoothing_factor, weighs_tokens=self.train_examples.weighs_tokens())

    def score(self, scorer: Scorer, before: Scores | None) -> Scores:
        return token_loss(self.test_examples.rows, scorer.log_probs(self.test_examples)) | self.replies(scorer)
