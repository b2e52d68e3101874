"""The course of every stage that trains: score, train, save, reload, check, score again."""

import shutil
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tuneline.console import say
from tuneline.data.encoding import text
from tuneline.data.encoding.store import Encoded, Examples, encode_rows
from tuneline.data.example import Example
from tuneline.data.formats.cells import Dropped
from tuneline.data.formats.rows import Row, RowFormat, texts_in
from tuneline.data.sources.splits import SPLITS, Rows, load_rows
from tuneline.devices import processes
from tuneline.devices.device import current_device
from tuneline.engine.layout import Layout
from tuneline.engine.packing.model import PackedModel
from tuneline.engine.scorer import Scorer
from tuneline.engine.training.checkpoints import Checkpoints, as_os_error
from tuneline.engine.training.steps import StepLoader
from tuneline.engine.verify import fingerprint_logits, require_same_logits
from tuneline.evaluation.intervals import Scores
from tuneline.models.describe import Head, resolve_max_length, scratch_config, tokenizer_digest
from tuneline.models.factory import ModelFactory
from tuneline.models.load import load_for_inference
from tuneline.models.locate import ADAPTER_CONFIG, ModelRef, find_damage, write_metadata
from tuneline.models.lora import check_stackable
from tuneline.objectives.base import Objective
from tuneline.objectives.cross_entropy import CrossEntropy
from tuneline.recipe.schema import Trained
from tuneline.recipe.sections import Affects, FromScratch
from tuneline.stages.base import Job, Paths, Stage
from tuneline.stages.estimate import estimate
from tuneline.stages.preview import preview

if TYPE_CHECKING:
    from tuneline.engine.training.train import Training

_SMOKE_STEPS, _SMOKE_EXAMPLES = 3, 8


class TrainedStage(Stage):
    """A kind names its `head` and row `formats`, and defines `encode` and `score`. The other hooks have defaults."""

    head: Head
    formats: Sequence[RowFormat]
    stock_engine = "trainer"
    relative_metrics: tuple[str, ...] = ()  # those that compare with the starting model's `completion_scores`
    branch_label = "or:"  # what `plan` shows between an example's completions
    labels: list[str] = []

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        text.configure(self.tokenizer, getattr(self.spec, "segment_words", None), getattr(self.spec, "prefix", None))
        if self.tokenizer.pad_token is None:  # only for padding: the loss goes by position, never by token
            self.tokenizer.pad_token = self.tokenizer.eos_token
        if isinstance(self.spec.model, FromScratch):
            self.config = scratch_config(self.spec.model, self.tokenizer, self.head)
        self.max_length = resolve_max_length(self.spec.max_length, self.config, self.tokenizer)
        self.precision = current_device().resolve_precision(self.spec.precision)

    @abstractmethod
    def encode(self, rows: list[Row]) -> list[Encoded] | list[Encoded | Dropped]:
        """What each row gives the model."""

    @abstractmethod
    def score(self, scorer: Scorer, before: Scores | None) -> Scores:
        """The held-out metrics. `before` is None for the model that the stage starts from."""

    def score_start(self, scorer: Scorer) -> Scores:
        return self.score(scorer, None)

    def objective(self) -> Objective:
        return CrossEntropy(self.spec.train.label_smoothing_factor)

    def transform(self, example: Example, epoch: int, index: int) -> Example:
        """An example as the model sees it in an epoch."""
        return example

    def baseline(self) -> tuple[str, Scores] | None:
        """The name and scores of a simple rival on the same rows."""
        return None

    def adapt(self, model: Any) -> None:
        """Set what the model's configuration must say about this task."""

    @cached_property
    def rows(self) -> Rows:
        splits = ("eval",) if self.job.scoring_only else SPLITS
        return processes.once(lambda: load_rows(self.spec.kind, self.formats, self.job.sources, self.job.seed, splits))

    @cached_property
    def train_examples(self) -> Examples:
        return self._examples("train")

    @cached_property
    def test_examples(self) -> Examples:
        return replace(self._examples("eval"), most=_SMOKE_EXAMPLES if self.job.smoke else None)

    def _examples(self, split: str) -> Examples:
        settings = self.spec.settings(Affects.TOKENS) | {"max_length": self.max_length}
        rows, key = self.rows, [settings, self._tokenizer_digest, self.labels, self.config.model_type]
        return processes.once(lambda: encode_rows(rows, split, self.encode, key))

    @cached_property
    def _tokenizer_digest(self) -> str:
        return tokenizer_digest(self.tokenizer)

    def test_rows(self) -> list[Row]:
        """The rows behind `test_examples`."""
        kept = set(self.test_examples.rows.tolist())
        return [row for number, row in enumerate(self.rows.read("eval")) if number in kept]

    @cached_property
    def factory(self) -> ModelFactory:
        model_ref = None if isinstance(self.spec.model, FromScratch) else self.job.model_ref
        return ModelFactory(model_ref, self.config, self.head, self.labels, self.spec, self.precision, self.job.seed)

    def step_source(self) -> StepLoader:
        train = self.spec.train.model_copy(update={"max_steps": _SMOKE_STEPS}) if self.job.smoke else self.spec.train
        seed = self.job.seed if train.data_seed is None else train.data_seed
        return StepLoader(self.train_examples, self.transform, train, self.job.global_batch_size, seed)

    def scorer(self, model: Any) -> Scorer:
        """After the start-up check, which takes in the longest example, the one that would meet a window."""
        engine = self.stock_engine if self.spec.train.neftune_noise_alpha else self.spec.engine
        return Scorer.checked(model, self.head, self.precision, self._by_size(0.1, 1, 0.25), engine)

    def _by_size(self, *quantiles: float) -> list[Example]:
        examples = self.test_examples if self.job.scoring_only else self.train_examples
        order = np.argsort(examples.num_tokens, kind="stable")
        chosen = [int(order[min(int(quantile * len(order)), len(order) - 1)]) for quantile in quantiles]
        return [self.transform(examples[at], 0, at) for at in chosen]

    def completion_scores(self, scorer: Scorer) -> Scores:
        """For each test example, its completions' summed log-probabilities and lengths."""
        lengths = [example.completion_lengths() for example in self.test_examples]
        sums = [
            [float(part.sum(dtype=float)) for part in np.split(log_probs, counts.cumsum()[:-1])]
            for log_probs, counts in zip(scorer.log_probs(self.test_examples), lengths, strict=True)
        ]
        return Scores(details={"log_probs": sums, "lengths": [counts.tolist() for counts in lengths]})

    def warnings(self) -> list[str]:
        texts = [part for row in islice(self.rows.read("train"), 200) for part in texts_in(row)]
        found, counts = text.losses(self.tokenizer, texts), self.test_examples.counts
        if shared := counts.get("also_in_train"):
            found.append(f"{shared:,} of {counts['rows']:,} test rows have an input that is also in train")
        return found

    def plan(self) -> dict[str, Any]:
        if (earlier := self._adapter_beneath()) is not None and self.factory.saves_adapter:
            check_stackable(earlier, self.spec.lora.given())
        first = self.transform(self.train_examples[0], 0, 0)
        return estimate(self.factory, self.step_source(), self.test_examples) | {
            "example": preview(first, self.head, self.tokenizer, self.labels, self.branch_label),
            "max_length": self.max_length,
            "warnings": self.warnings(),
        }

    def _adapter_beneath(self) -> dict[str, Any] | None:
        """The settings of the adapter that this stage starts from, whether or not it has been trained yet."""
        pending = self.job.pending
        if isinstance(pending, TrainedStage):
            return pending.spec.lora.given() if pending.factory.saves_adapter else None
        return self.factory.model_ref.read(ADAPTER_CONFIG) if self.factory.model_ref else None

    def starting_model(self) -> Any:
        model = self.factory.build()
        processes.once(self.job.require_unchanged_model)
        self.adapt(model)
        return model

    def saved_model(self, folder: Path) -> Any:
        saved = ModelRef(str(folder), None, self.job.trust_remote_code)
        processes.once(saved.relink)
        return load_for_inference(saved, self.head, self.precision)

    def training(self, scorer: Scorer, checkpoints: Checkpoints, events: Path) -> "Training":
        from tuneline.engine.training.train import Training

        source = self.step_source()
        return Training(scorer, self.tokenizer, self.objective(), source, self.spec, self.job.seed, checkpoints, events)

    def run(self, paths: Paths) -> dict[str, Any]:
        work = Checkpoints(paths.checkpoints, self.spec.train.save_total_limit)
        trained = work.remember("trained", lambda: self._train(paths, work), lambda: not find_damage(paths.model))
        current_device().release_memory()
        # From here on only the saved files count, so the scores are those of what the user gets.
        model = self.saved_model(paths.model)
        layout = Layout.of(model, self.head)
        require_same_logits(model, layout, self._probe(), trained["logits"], paths.model, self.precision)
        before = Scores(**trained["before"])
        # The start-up check has said whether this architecture can be packed, and training does not change that.
        packed = PackedModel(model, self.head) if trained["report"]["engine"] == "packed" else None
        after = self.score(Scorer(model, layout, self.precision, packed), before)
        report = trained["report"] | {
            "before": before.values,
            "after": after.values,
            "intervals": after.intervals(),
            "scored_rows": after.rows,
            "before_rows": before.rows,
            "before_intervals": before.intervals(),
            "change_intervals": after.intervals(since=before),
            "data": {"train": self.train_examples.counts, "eval": self.test_examples.counts},
            "warnings": self.warnings(),
            "details": {"before": before.details, "after": after.details},
        }
        if rival := processes.once(self.baseline):
            name, scores = rival
            report["baseline"] = {
                "name": name,
                "metrics": scores.values,
                "intervals": scores.intervals(),
                "lead_intervals": after.intervals(since=scores),
            }
        return report

    def _probe(self) -> list[Example]:
        return self._by_size(0.25, 0.5)

    def _train(self, paths: Paths, work: Checkpoints) -> dict[str, Any]:
        model = self.starting_model()
        scorer = self.scorer(model)
        before = work.remember("before", lambda: asdict(self.score_start(scorer)))
        training = self.training(scorer, work, paths.events)
        engine = "packed" if scorer.packed else self.stock_engine
        how = f"{engine} engine, {self.precision} on {current_device().type}"
        say(f"  training: {len(self.train_examples):,} examples, {training.source.total:,} steps, {how}")
        result = training.run()

        def save() -> None:
            shutil.rmtree(paths.model, ignore_errors=True)
            paths.model.mkdir()
            metadata = self.factory.save(model, result.weights, paths.model)
            self.tokenizer.save_pretrained(paths.model)
            metadata["scoring"] = {self.spec.kind: self._scoring_settings()}
            metadata["columns"] = {role: name for data in self.spec.data for role, name in data.columns.items()}
            write_metadata(paths.model, self.job.model_ref, head=self.head, **metadata)

        processes.once(lambda: as_os_error(save))
        logits = fingerprint_logits(result.model, scorer.layout, self._probe(), self.precision)
        report = result.report | {"engine": engine, "precision": self.precision}
        return {"before": before, "report": report, "logits": logits}

    def _scoring_settings(self) -> dict[str, Any]:
        """With these, `evaluate` scores the model as this stage did: the kind's own, and a few of every stage's."""
        settings = self.spec.settings(Affects.TRAINING)
        own = {name: value for name, value in settings.items() if name not in Trained.model_fields}
        return own | {"precision": self.spec.precision, "max_length": self.max_length, "train": {"seed": self.job.seed}}
