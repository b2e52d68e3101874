"""Masked language modelling."""

from functools import cached_property

import numpy as np
import torch

from tuneline.data.encoding.passages import encode_blocks
from tuneline.data.encoding.store import Encoded, Examples
from tuneline.data.example import Example
from tuneline.data.formats.cells import Dropped
from tuneline.data.formats.rows import ANY_TEXT, Row
from tuneline.engine.packing.head import selective_log_softmax
from tuneline.engine.scorer import Scorer
from tuneline.errors import UserError
from tuneline.evaluation.baselines import unigram_log_probs
from tuneline.evaluation.intervals import Scores
from tuneline.evaluation.tokens import token_accuracy, token_loss
from tuneline.stages.base import Job
from tuneline.stages.trained import TrainedStage


class Mlm(TrainedStage):
    head = "masked"
    formats = ANY_TEXT

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        if self.tokenizer.mask_token_id is None:
            raise UserError("the tokenizer has no mask token; use an encoder's, or train one in a `tokenizer` stage")
        self.mask_id: int = self.tokenizer.mask_token_id
        self.ordinary_ids = np.setdiff1d(np.arange(len(self.tokenizer)), self.tokenizer.all_special_ids)

    def encode(self, rows: list[Row]) -> list[Encoded | Dropped]:
        return encode_blocks(rows, self.tokenizer, self.max_length)

    def transform(self, example: Example, epoch: int, index: int) -> Example:
        return self._masked(example, [self.job.seed, 1 + epoch, index])

    def _masked(self, example: Example, seed: list[int]) -> Example:
        """Of the chosen tokens, 80% become the mask, 10% a random token and 10% stay. At least one is chosen."""
        generator = np.random.default_rng(seed)
        candidates = np.flatnonzero(example.weights)
        draws = generator.random(len(candidates))
        chosen = candidates[draws <= max(self.spec.mlm_probability, draws.min())]
        ids, weights = example.input_ids.copy(), np.zeros(len(example.input_ids))
        weights[chosen] = 1
        fate = generator.random(len(chosen))
        strangers = self.ordinary_ids[generator.integers(len(self.ordinary_ids), size=len(chosen))]
        ids[chosen] = np.where(fate < 0.8, self.mask_id, np.where(fate < 0.9, strangers, ids[chosen]))
        return Example.path(ids, weights, labels=example.input_ids[chosen])

    def held_out(self, examples: Examples) -> list[Example]:
        return [self._masked(example, [self.job.seed, 0, index]) for index, example in enumerate(examples)]

    @cached_property
    def fixed_masks(self) -> list[Example]:
        return self.held_out(self.test_examples)

    def score(self, scorer: Scorer, before: Scores | None) -> Scores:
        def judged(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
            return torch.stack([selective_log_softmax(logits, targets), logits.argmax(-1) == targets], dim=1)

        outputs = scorer.outputs(self.fixed_masks, judged)
        return self._scores([part[:, 0] for part in outputs], [part[:, 1] for part in outputs])

    def baseline(self) -> tuple[str, Scores]:
        log_probs = unigram_log_probs((example.target_ids for example in self.train_examples), len(self.tokenizer))
        targets, commonest = [example.target_ids for example in self.fixed_masks], log_probs.argmax()
        return "unigram", self._scores([log_probs[ids] for ids in targets], [ids == commonest for ids in targets])

    def _scores(self, log_probs: list[np.ndarray], right: list[np.ndarray]) -> Scores:
        return token_loss(self.test_examples.rows, log_probs) | token_accuracy(self.test_examples.rows, right)
