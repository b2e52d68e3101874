"""A target text for a source text."""

from functools import cached_property
from itertools import compress
from typing import Any

from tuneline.data.encoding.languages import set_languages, target_language_setting
from tuneline.data.formats.rows import TRANSLATIONS, prompt_of
from tuneline.evaluation.intervals import Scores
from tuneline.evaluation.translations import translation_scores
from tuneline.inference.translate import TARGET_LENGTH
from tuneline.stages.base import Job
from tuneline.stages.text_to_text import TextToText


class Translation(TextToText):
    formats = TRANSLATIONS

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        set_languages(self.tokenizer, self.spec.source_language, self.spec.target_language)
        self.tokenizer.init_kwargs.pop(TARGET_LENGTH, None)

    def adapt(self, model: Any) -> None:
        setting = target_language_setting(self.tokenizer)
        model.generation_config.update(**setting)
        model.config.update({name: token for name, token in setting.items() if name == "decoder_start_token_id"})

    @cached_property
    def unseen(self) -> list[bool]:
        """Which test rows have a source that never occurs in train."""
        sources = list(map(prompt_of, self.test_rows()))
        seen = set(sources).intersection(map(prompt_of, self.rows.read("train")))
        return [source not in seen and not self.job.scoring_only for source in sources]

    def text_scores(self, outputs: list[str], references: list[str]) -> Scores:
        scores = translation_scores(outputs, references)
        if any(self.unseen):
            outputs, references = ([*compress(texts, self.unseen)] for texts in (outputs, references))
            scores |= translation_scores(outputs, references, "_unseen")
        return scores
