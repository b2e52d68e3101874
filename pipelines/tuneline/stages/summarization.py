"""A summary of a document."""

from tuneline.data.formats.rows import SUMMARIES
from tuneline.evaluation.intervals import Scores
from tuneline.evaluation.summaries import first_sentence, rouge
from tuneline.inference.translate import TARGET_LENGTH
from tuneline.models.describe import context_length
from tuneline.stages.base import Job
from tuneline.stages.text_to_text import TextToText


class Summarization(TextToText):
    formats = SUMMARIES

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        settings = self.tokenizer.init_kwargs
        if self.spec.prefix is None and TARGET_LENGTH not in settings:  # a translator's prefix is for another task
            settings["source_prefix"] = "summarize: " if self.config.model_type == "t5" else ""
        settings[TARGET_LENGTH] = self.target_length

    @property
    def target_length(self) -> int:
        return min(self.spec.max_target_length, context_length(self.config) or self.spec.max_target_length)

    def text_scores(self, outputs: list[str], references: list[str]) -> Scores:
        return rouge(outputs, references)

    def baseline(self) -> tuple[str, Scores]:
        rows = self.test_rows()
        firsts = [first_sentence(row["source_text"]) for row in rows]
        return "the first sentence", rouge(firsts, [row["target_text"] for row in rows])
