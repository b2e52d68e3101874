"""What translation and summarization share: an encoder-decoder, scored by what it writes."""

from abc import abstractmethod

from tuneline.data.encoding.passages import encode_translations
from tuneline.data.encoding.store import Encoded
from tuneline.data.encoding.text import unwritable
from tuneline.data.example import SOURCE_IDS
from tuneline.data.formats.rows import Row
from tuneline.engine.scorer import Scorer
from tuneline.evaluation.intervals import Scores
from tuneline.inference.translate import translate
from tuneline.stages.predicting import PredictingStage

_SHOWN = 12


class TextToText(PredictingStage):
    head = "seq2seq"

    @property
    def target_length(self) -> int:
        return self.max_length

    def encode(self, rows: list[Row]) -> list[Encoded]:
        own_start = self.config.model_type == "tuneline"
        return encode_translations(rows, self.tokenizer, self.max_length, self.target_length, own_start)

    def warnings(self) -> list[str]:
        return super().warnings() + unwritable(self.tokenizer, (row["target_text"] for row in self.rows.read("train")))

    @abstractmethod
    def text_scores(self, outputs: list[str], references: list[str]) -> Scores:
        """For the test rows."""

    def score(self, scorer: Scorer, before: Scores | None) -> Scores:
        rows = self.test_rows()
        sources = [example.extras[SOURCE_IDS] for example in self.test_examples]
        outputs = translate(scorer.model, self.tokenizer, sources, scorer.precision)
        references = [row["target_text"] for row in rows]
        shown = [
            {"prompt": row["source_text"], "reply": output, "reference": row["target_text"]}
            for row, output in zip(rows[:_SHOWN], outputs, strict=False)
        ]
        scores = self.measure(scorer, self.test_examples, None) | self.text_scores(outputs, references)
        return self.with_own_metrics(scores | Scores(details={"replies": shown}), references, outputs)
