"""A target text for a source text."""

from functools import cached_property
from itertools import compress

from tuneline.data.examples import Encoded
from tuneline.data.passages import encode_translations
from tuneline.data.shapes import Row, prompt_of
from tuneline.engine.scorer import Scorer
from tuneline.evaluation.intervals import Scores
from tuneline.evaluation.tokens import token_loss
from tuneline.evaluation.translations import translation_scores
from tuneline.inference.decoding import translate
from tuneline.stages.trained import TrainedStage

_SHOWN = 12


class Translation(TrainedStage):
    head = "seq2seq"

    def encode(self, rows: list[Row]) -> list[Encoded]:
        return encode_translations(
            rows, self.tokenizer, self.max_length, own_start=self.config.model_type == "tuneline"
        )

    @cached_property
    def unseen(self) -> list[bool]:
        """Which scored rows have a source that never occurs in train."""
        sources = list(map(prompt_of, self.scored_rows()))
        seen = set(sources).intersection(map(prompt_of, self.rows.read("train")))
        return [source not in seen and not self.job.scoring_only for source in sources]

    def score(self, scorer: Scorer, before: Scores | None) -> Scores:
        rows = self.scored_rows()
        outputs = translate(
            scorer.model, self.tokenizer, [example.input_ids for example in self.eval_examples], scorer.precision
        )
        references = [row["target_text"] for row in rows]
        scores = token_loss(self.eval_examples.rows, scorer.log_probs(self.eval_examples), perplexity=False)
        scores |= translation_scores(outputs, references)
        if any(self.unseen):
            scores |= translation_scores(
                [*compress(outputs, self.unseen)], [*compress(references, self.unseen)], "_unseen"
            )
        shown = [
            {"prompt": row["source_text"], "reply": output, "reference": row["target_text"]}
            for row, output in zip(rows[:_SHOWN], outputs, strict=False)
        ]
        return scores | Scores(details={"replies": shown})
