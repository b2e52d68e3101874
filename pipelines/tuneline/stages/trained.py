"""What every stage that trains has: its data, its model and the hooks that a kind fills in."""

import shutil
from abc import abstractmethod
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from inspect import getfile
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np

from tuneline import storage
from tuneline.data.encoding import text
from tuneline.data.encoding.store import Encoded, Examples, encode_rows
from tuneline.data.example import Example
from tuneline.data.formats.cells import Dropped
from tuneline.data.formats.rows import Row, RowFormat, texts_in
from tuneline.data.sources.splits import SPLITS, TRAINED_ROWS, Rows, load_rows
from tuneline.devices import processes
from tuneline.devices.device import current_device, is_out_of_memory
from tuneline.engine.scorer import Scorer
from tuneline.engine.training.checkpoints import Checkpoints, as_os_error
from tuneline.engine.training.memory import remedies
from tuneline.engine.training.steps import Prepare, StepLoader
from tuneline.errors import UserError
from tuneline.evaluation.intervals import Scores
from tuneline.evaluation.tokens import token_loss
from tuneline.models.describe import Head, resolve_max_length, scratch_config, tokenizer_digest
from tuneline.models.factory import ModelFactory
from tuneline.models.helpers import without_local_helpers
from tuneline.models.load import load_for_inference, rows_of_adapter
from tuneline.models.locate import ModelRef, write_metadata
from tuneline.models.tokens import NewTokens
from tuneline.objectives.base import Objective
from tuneline.objectives.cross_entropy import CrossEntropy
from tuneline.recipe.schema import KINDS
from tuneline.recipe.sections import Affects, FromScratch
from tuneline.recipe.trained import Trained
from tuneline.stages import vocabulary
from tuneline.stages.base import Job, Paths, Stage
from tuneline.stages.course import run_course
from tuneline.stages.planning import plan_training
from tuneline.stages.preview import Piece, preview
from tuneline.stages.schedule import Schedule, schedule
lazy from tuneline.engine.training.train import Training

_SMOKE_STEPS, _SMOKE_EXAMPLES = 3, 8


class TrainedStage(Stage):
    """A kind names its `head` and row `formats`, and defines `encode` and `score`. The other hooks have defaults."""

    head: Head
    formats: Sequence[RowFormat]
    relative_metrics: tuple[str, ...] = ()  # those that compare with the starting model's `completion_scores`
    validation_metrics: Sequence[str] = ("loss",)  # those of `measure`; by default the first one decides
    branch_label = "or:"  # what `plan` shows between an example's completions
    labels: list[str] = []
    shows_forgetting = True  # whether later stages are scored on its test rows, which must then be cheap
    samples_per_prompt = 1

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        text.configure(self.tokenizer, self.spec)
        self.embedded = self._embedded_ids()
        self.added_ids = vocabulary.add_tokens(self.tokenizer, self.tokens_to_add())
        is_fresh = isinstance(self.spec.model, FromScratch)
        if self.tokenizer.pad_token is None or self.tokenizer.pad_token_id >= self.embedded:
            # Only for padding: the loss goes by position.
            self.tokenizer.pad_token = vocabulary.padding_token(self.tokenizer, None if is_fresh else self.config)
        if is_fresh:
            self.config, self.embedded = scratch_config(self.spec.model, self.tokenizer, self.head), len(self.tokenizer)
        self.max_length = resolve_max_length(self.spec.max_length, self.config, self.tokenizer)
        self.precision = current_device().resolve_precision(self.spec.precision, self.config)

    def _embedded_ids(self) -> int:
        """How many ids the starting model has an embedding for. An adapter may bring more of its own."""
        pending, model_ref = self.job.pending, self.job.model_ref
        if isinstance(pending, TrainedStage):
            return max(pending.embedded, pending.factory.tokens.size)
        if model_ref is None or isinstance(self.spec.model, FromScratch):
            return len(self.tokenizer)
        config = self.config.get_text_config()
        own = rows_of_adapter(model_ref, config.vocab_size) if model_ref.base() else 0
        return max(own, config.vocab_size, getattr(config, "decoder_vocab_size", None) or 0)

    def tokens_to_add(self) -> dict[str, bool]:
        """Each with whether it is special."""
        return dict.fromkeys(self.spec.added_tokens, False)

    def new_tokens(self) -> NewTokens:
        """Those that this stage adds, and those of its data that the tokenizer has but the model does not."""
        size = len(self.tokenizer)
        splits = filter(None, (self.train_examples, self.validation_examples, self.test_examples))
        grows = size > self.embedded and (self.added_ids or any(each.highest_id() >= self.embedded for each in splits))
        added = {*self.added_ids, *(range(self.embedded, size) if grows else ())}
        named = set(self.tokenizer.convert_tokens_to_ids(self.spec.added_tokens)) - added
        new, known = (vocabulary.spellings(self.tokenizer, sorted(ids), min([size, *added])) for ids in (added, named))
        return NewTokens(size if grows else 0, new, known)

    @abstractmethod
    def encode(self, rows: list[Row]) -> list[Encoded] | list[Encoded | Dropped]:
        """What each row gives the model."""

    @abstractmethod
    def score(self, scorer: Scorer, before: Scores | None) -> Scores:
        """The held-out metrics. `before` is None for the model that the stage starts from."""

    def measure(self, scorer: Scorer, examples: Examples, start: Scores | None) -> Scores:
        """The metrics that need no generating, for any split. `start` has the first model's `completion_scores`."""
        return token_loss(examples.rows, scorer.log_probs(self.held_out(examples)), perplexity=False)

    def held_out(self, examples: Examples) -> Examples | list[Example]:
        """Examples as they are scored."""
        return examples

    @property
    def starts_at_random(self) -> bool:
        return isinstance(self.spec.model, FromScratch)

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

    def majority(self) -> tuple[str, Scores] | None:
        """Likewise for always giving the commonest label."""
        return None

    def adapt(self, model: Any) -> None:
        """Set what the model's configuration must say about this task."""

    def calibrate(self, scorer: Scorer) -> dict[str, Any]:
        """Fit what the trained model's answers need to the validation rows. It is saved with the model."""
        return {}

    def encoding_key(self) -> Any:
        """What `encode` depends on, besides the settings and the tokenizer."""

    def row_formats(self) -> Sequence[RowFormat]:
        return self.formats

    def prepare(self, scorer: Scorer) -> Prepare | None:
        """For a kind whose steps depend on the model in training, which is in `scorer` and as yet untrained."""
        return None

    @property
    def keeps_starting_weights(self) -> bool:
        """Whether `prepare` holds a copy of them."""
        return False

    def preview(self) -> list[Piece]:
        first = self.transform(self.train_examples[0], 0, 0)
        return preview(first, self.head, self.tokenizer, self.labels, self.branch_label)

    @cached_property
    def rows(self) -> Rows:
        return self.rows_of(self.job, self.row_formats())

    @classmethod
    def rows_of(cls, job: Job, formats: Sequence[RowFormat]) -> Rows:
        """The examples' cache follows this one's, whose name has the stage's own code: another package's too."""
        splits = ("eval",) if job.scoring_only else SPLITS
        name = job.spec.kind if job.spec.kind in KINDS else storage.digest_file(Path(getfile(cls)))
        return processes.once(lambda: load_rows(name, formats, job.sources, job.seed, splits, job.trained_rows))

    @cached_property
    def train_examples(self) -> Examples:
        return self._examples("train")

    @cached_property
    def test_examples(self) -> Examples:
        return replace(self._examples("eval"), most=_SMOKE_EXAMPLES if self.job.smoke else None)

    @cached_property
    def validation_examples(self) -> Examples:
        """There may be none."""
        return self._examples("validation")

    def counts(self) -> dict[str, Any]:
        """What became of each split's rows."""
        splits = (self.train_examples, self.validation_examples, self.test_examples)
        return {split: examples.counts for split, examples in zip(SPLITS, splits, strict=True)}

    def test_digest(self) -> str:
        """Scores can be paired where this is the same."""
        return self.test_examples.digest()

    def _examples(self, split: str) -> Examples:
        settings = self.spec.settings(Affects.TOKENS) | {"max_length": self.max_length}
        rows, key = (
            self.rows,
            [settings, self._tokenizer_digest, self.labels, self.config.model_type, self.encoding_key()],
        )
        examples = processes.once(lambda: encode_rows(rows, split, self.encode, key))
        if self.job.scoring_only and (highest := examples.highest_id()) >= self.embedded:
            token = self.tokenizer.convert_ids_to_tokens(highest)
            raise UserError(f"the {split} rows have the token {token}, which the model has no embedding for")
        return examples

    @cached_property
    def _tokenizer_digest(self) -> str:
        return tokenizer_digest(self.tokenizer)

    def test_rows(self) -> list[Row]:
        """The rows behind `test_examples`."""
        kept = set(self.test_examples.rows.tolist())
        return [row for number, row in enumerate(self.rows.read("eval")) if number in kept]

    @cached_property
    def factory(self) -> ModelFactory:
        is_fresh = isinstance(self.spec.model, FromScratch)
        model_ref, tokens = (None, NewTokens()) if is_fresh else (self.job.model_ref, self.new_tokens())
        return ModelFactory(
            model_ref, self.config, self.head, self.labels, self.spec, self.precision, self.job.seed, tokens
        )

    def step_source(self, smoke: bool = True) -> StepLoader:
        is_short = smoke and self.job.smoke
        train = self.spec.train.model_copy(update={"max_steps": _SMOKE_STEPS}) if is_short else self.spec.train
        seed = self.job.seed if train.data_seed is None else train.data_seed
        return StepLoader(
            self.train_examples, self.transform, train, self.job.global_batch_size // self.samples_per_prompt, seed
        )

    def scorer(self, model: Any) -> Scorer:
        """After the start-up check."""
        engine = "stock" if self.spec.train.neftune_noise_alpha else self.spec.engine
        return Scorer.checked(model, self.head, self.precision, engine)

    def completion_scores(self, scorer: Scorer, examples: Examples) -> Scores:
        """For each example, its completions' summed log-probabilities and lengths."""
        lengths = [example.completion_lengths() for example in examples]
        sums = [
            [float(part.sum(dtype=float)) for part in np.split(log_probs, counts.cumsum()[:-1])]
            for log_probs, counts in zip(scorer.log_probs(examples), lengths, strict=True)
        ]
        return Scores(details={"log_probs": sums, "lengths": [counts.tolist() for counts in lengths]})

    def warnings(self) -> list[str]:
        texts = [part for row in islice(self.rows.read("train"), 200) for part in texts_in(row)]
        found, counts = text.losses(self.tokenizer, texts), self.test_examples.counts
        if shared := counts.get("also_in_train"):
            found.append(f"{shared:,} of {counts['rows']:,} test rows have an input that is also in train")
        return found

    def plan(self) -> dict[str, Any]:
        return plan_training(self)

    def settings_in_force(self) -> dict[str, Any]:
        """Those that have defaults of our own."""
        train, lora = self.spec.train, self.spec.lora
        length = "max_steps" if train.max_steps > 0 else "num_train_epochs"
        settings = {f"train.{key}": getattr(train, key) for key in ("learning_rate", "warmup_steps", length)}
        return settings | {f"lora.{key}": getattr(lora, key) for key in ("r", "lora_alpha", "target_modules") if lora}

    def starting_model(self) -> Any:
        model = self.factory.build()
        processes.once(self.job.require_unchanged_model)
        self.adapt(model)
        return model

    def saved_model(self, folder: Path) -> Any:
        saved = ModelRef(str(folder), None, self.job.trust_remote_code)
        processes.once(saved.relink)
        return load_for_inference(saved, self.head, self.precision)

    def training(self, scorer: Scorer, checkpoints: Checkpoints, events: Path, **options: Any) -> Training:
        objective, source = self.objective(), self.step_source()
        options["prepare"] = self.prepare(scorer)
        return Training(
            scorer, self.tokenizer, objective, source, self.spec, self.job.seed, checkpoints, events, **options
        )

    @cached_property
    def schedule(self) -> Schedule | None:
        """The trials of a sweep share it, so that they are scored on the same rows."""
        source, examples = self.step_source(smoke=False), self.validation_examples
        planned = schedule(self.spec, source, examples, self.validation_metrics, self.samples_per_prompt)
        if planned and self.job.smoke:
            return replace(planned, examples=replace(planned.examples, most=_SMOKE_EXAMPLES), times=1)
        return planned

    def with_settings(self, settings: dict[str, Any]) -> Self:
        """A trial of the sweep, with this stage's data."""
        if not settings:
            return self
        trial, spec = copy(self), self.spec.with_settings(settings)
        # By ratio, so that the batch stays the same on any number of devices.
        scaled = self.job.global_batch_size * spec.train.per_process_batch_size / self.spec.train.per_process_batch_size
        batch = settings.get("global_batch_size") or max(1, round(scaled))
        trial.spec, trial.job = spec, replace(self.job, spec=spec, global_batch_size=batch)
        trial.schedule, trial.factory = self.schedule, replace(self.factory, spec=spec)
        return trial

    def run(self, paths: Paths) -> dict[str, Any]:
        try:
            return run_course(self, paths)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise UserError(f"the model does not fit in memory. What would help: {remedies(self.spec)}.") from error

    def weights_to_save(self, model: Any, weights: dict[str, Any]) -> dict[str, Any]:
        """With which a plain model gives what the trained one does."""
        return weights

    def write_model(self, model: Any, folder: Path, weights: dict[str, Any]) -> ModelRef:
        def write() -> None:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            metadata = self.factory.save(model, weights, folder)
            self.tokenizer.save_pretrained(folder)
            start = self.factory.model_ref.local_file(TRAINED_ROWS) if self.factory.model_ref else None
            files = filter(None, (self.rows.folder / TRAINED_ROWS, start))
            np.save(folder / TRAINED_ROWS, np.unique(np.concatenate(list(map(np.load, files)))))
            metadata["scoring"] = {self.spec.kind: self.scoring_settings()}
            metadata["columns"] = {role: name for data in self.spec.data for role, name in data.columns.items()}
            write_metadata(folder, self.job.model_ref, head=self.head, **metadata)

        as_os_error(write)
        return ModelRef(str(folder), None, self.job.trust_remote_code)

    def scoring_settings(self) -> dict[str, Any]:
        """With these, `evaluate` scores the model as this stage did: the kind's own, and a few of every stage's."""
        settings = self.spec.settings(Affects.TRAINING)
        own = {name: value for name, value in settings.items() if name not in Trained.model_fields}
        own = without_local_helpers(self.job.helpers.pinned(own))
        return own | {"precision": self.spec.precision, "max_length": self.max_length, "train": {"seed": self.job.seed}}
