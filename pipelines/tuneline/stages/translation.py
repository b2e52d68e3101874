"""A target text for a source text."""

from functools import cached_property
from itertools import compress
from typing import Any

from tuneline.data.encoding.languages import set_languages, target_language_setting
from tuneline.data.encoding.passages import encode_translations
from tuneline.data.encoding.store import Encoded
from tuneline.data.encoding.text import unwritable
from tuneline.data.example import SOURCE_IDS
from tuneline.data.formats.rows import TRANSLATIONS, Row, prompt_of
from tuneline.engine.scorer import Scorer
from tuneline.evaluation.intervals import Scores
from tuneline.evaluation.tokens import token_loss
from tuneline.evaluation.translations import translation_scores
from tuneline.inference.translate import translate
from tuneline.stages.base import Job
from tuneline.stages.trained import TrainedStage

_SHOWN = 12


class Translation(TrainedStage):
    head = "seq2seq"
    formats = TRANSLATIONS

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        set_languages(self.tokenizer, self.spec.source_language, self.spec.target_language)

    def adapt(self, model: Any) -> None:
        setting = target_language_setting(self.tokenizer)
        model.generation_config.update(**setting)
        model.config.update({name: token for name, token in setting.items() if name == "decoder_start_token_id"})

    def encode(self, rows: list[Row]) -> list[Encoded]:
        return encode_translations(
            rows, self.tokenizer, self.max_length, own_start=self.config.model_type == "tuneline"
        )

    def warnings(self) -> list[str]:
        return super().warnings() + unwritable(self.tokenizer, (row["target_text"] for row in self.rows.read("train")))

    @cached_property
    def unseen(self) -> list[bool]:
        """Which test rows have a source that never occurs in train."""
        sources = list(map(prompt_of, self.test_rows()))
        seen = set(sources).intersection(map(prompt_of, self.rows.read("train")))
        return [source not in seen and not self.job.scoring_only for source in sources]

    def score(self, scorer: Scorer, before: Scores | None) -> Scores:
        rows = self.test_rows()
        sources = [example.extras[SOURCE_IDS] for example in self.test_examples]
        outputs = translate(scorer.model, self.tokenizer, sources, scorer.precision)
        references = [row["target_text"] for row in rows]
        scores = token_loss(self.test_examples.rows, scorer.log_probs(self.test_examples), perplexity=False)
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
