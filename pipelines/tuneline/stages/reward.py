"""A reward model: one number for a conversation, higher for the chosen reply."""

from functools import cached_property
from typing import Any

import numpy as np
import torch

from tuneline.data.encoding.replies import encode_alternatives
from tuneline.data.encoding.store import Encoded, Examples
from tuneline.data.encoding.whole import WholeChatFormat, scored_as_wholes
from tuneline.data.formats.cells import Dropped
from tuneline.data.formats.rows import PAIRS_WITH_MARGINS, Row, texts_in
from tuneline.engine.layout import Layout
from tuneline.engine.scorer import Scorer
from tuneline.evaluation.intervals import Scores, means
from tuneline.models.describe import model_labels
from tuneline.models.load import skeleton
from tuneline.objectives.bradley_terry import MARGIN, BradleyTerry
from tuneline.objectives.dpo import REPLIES
from tuneline.stages.base import Job
from tuneline.stages.labelled import NewHead
from tuneline.stages.preview import Piece, preview
from tuneline.stages.templated import TemplatedStage


class Reward(TemplatedStage, NewHead):
    head = "sequence"
    formats = PAIRS_WITH_MARGINS
    chat_format = WholeChatFormat
    validation_metrics = ("loss", "accuracy")

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        known = model_labels(self.config)
        self.labels = known if len(known) == 1 else ["reward"]  # a reward model keeps its head

    @cached_property
    def tokenizer(self) -> Any:
        """An encoder's has no start and end tokens by those names."""
        tokenizer = super().tokenizer
        if tokenizer.eos_token is None and tokenizer.sep_token:
            tokenizer.bos_token, tokenizer.eos_token = tokenizer.cls_token, tokenizer.sep_token
        return tokenizer

    @cached_property
    def _is_causal(self) -> bool:
        return Layout.of(skeleton(self.config, self.head, (), self.job.trust_remote_code), self.head).pooled == "last"

    def encode(self, rows: list[Row]) -> list[Encoded | Dropped]:
        def scored(row: Row, pair: Encoded) -> Encoded:
            sequences = [path.input_ids.tolist() for path in pair.examples[0].paths()]
            example = scored_as_wholes(sequences, self._is_causal, **{MARGIN: [row["margin"], 0.0]})
            return Encoded([example], pair.lost_tokens)

        pairs = encode_alternatives(rows, REPLIES, self.chat, self.max_length, self.strings)
        return [pair if isinstance(pair, Dropped) else scored(row, pair) for row, pair in zip(rows, pairs, strict=True)]

    def preview(self) -> list[Piece]:
        pieces = preview(self.train_examples[0], "causal", self.tokenizer, (), "rather than:")
        return [piece | {"scored": False} for piece in pieces]

    def objective(self) -> BradleyTerry:
        return BradleyTerry(self.spec.center_rewards_coefficient or 0.0)

    def measure(self, scorer: Scorer, examples: Examples, start: Scores | None) -> Scores:
        rewards = torch.tensor(self.logits(scorer, examples).reshape(-1, 2))
        pairs = self.objective().by_pair(rewards, torch.tensor([each.extras[MARGIN][0] for each in examples]))
        return means(loss=pairs["loss"], accuracy=pairs["accuracy"]) | Scores(
            details={"margins": pairs["margin"].tolist()}
        )

    def score(self, scorer: Scorer, before: Scores | None) -> Scores:
        return self.measure(scorer, self.test_examples, None)

    def baseline(self) -> tuple[str, Scores]:
        """The reply with more characters wins."""
        lengths = [[len("".join(texts_in({name: row[name]}))) for name in REPLIES] for row in self.test_rows()]
        return "the longer reply", means(accuracy=(np.sign(np.subtract(*np.transpose(lengths))) + 1) / 2)
