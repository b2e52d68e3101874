"""The course of every stage that trains: score, train, save, reload, check, score again."""

import shutil
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from tuneline.data.encoding import text
from tuneline.data.encoding.store import Encoded, Examples, encode_rows
from tuneline.data.example import Example
from tuneline.data.formats.cells import Dropped
from tuneline.data.formats.rows import Row, RowFormat, texts_in
from tuneline.data.sources.splits import SPLITS, Rows, load_rows
from tuneline.devices import processes
from tuneline.devices.device import current_device, is_out_of_memory
from tuneline.engine.layout import Layout
from tuneline.engine.packing.attention import Unpackable
from tuneline.engine.packing.recognition import require_recognised
from tuneline.engine.reload_check import fingerprint_logits, probe_example, require_same_logits
from tuneline.engine.scorer import Scorer, cannot_be_packed
from tuneline.engine.training.checkpoints import Checkpoints, as_os_error
from tuneline.engine.training.memory import remedies
from tuneline.engine.training.steps import StepLoader
from tuneline.errors import UserError
from tuneline.evaluation.intervals import Scores
from tuneline.models.describe import Head, resolve_max_length, scratch_config, tokenizer_digest
from tuneline.models.factory import ModelFactory
from tuneline.models.load import load_for_inference, rows_of_adapter, without_adapter
from tuneline.models.locate import ModelRef, find_damage, write_metadata
from tuneline.models.lora import adapter_settings, check_stackable
from tuneline.models.rehearsal import rehearse_saving
from tuneline.models.tokens import NewTokens
from tuneline.objectives.base import Objective
from tuneline.objectives.cross_entropy import CrossEntropy
from tuneline.recipe.schema import Trained
from tuneline.recipe.sections import Affects, FromScratch
from tuneline.stages import vocabulary
from tuneline.stages.base import Job, Paths, Stage
from tuneline.stages.estimate import estimate
from tuneline.stages.preview import preview
lazy from tuneline.engine.training.train import Training

_SMOKE_STEPS, _SMOKE_EXAMPLES = 3, 8
_PROBE_TOKENS = 256


class TrainedStage(Stage):
    """A kind names its `head` and row `formats`, and defines `encode` and `score`. The other hooks have defaults."""

    head: Head
    formats: Sequence[RowFormat]
    relative_metrics: tuple[str, ...] = ()  # those that compare with the starting model's `completion_scores`
    branch_label = "or:"  # what `plan` shows between an example's completions
    labels: list[str] = []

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
        size, splits = len(self.tokenizer), (self.train_examples, self.test_examples)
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

    def encoding_key(self) -> Any:
        """What `encode` depends on, besides the settings and the tokenizer."""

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

    def step_source(self) -> StepLoader:
        train = self.spec.train.model_copy(update={"max_steps": _SMOKE_STEPS}) if self.job.smoke else self.spec.train
        seed = self.job.seed if train.data_seed is None else train.data_seed
        return StepLoader(self.train_examples, self.transform, train, self.job.global_batch_size, seed)

    def scorer(self, model: Any) -> Scorer:
        """After the start-up check."""
        engine = "stock" if self.spec.train.neftune_noise_alpha else self.spec.engine
        return Scorer.checked(model, self.head, self.precision, engine)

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
        if self.spec.engine == "packed":
            try:
                require_recognised(without_adapter(self.factory.skeleton()), self.head)
            except Unpackable as reason:
                raise cannot_be_packed(reason) from None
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
        return adapter_settings(self.factory.model_ref) if self.factory.model_ref else None

    def starting_model(self) -> Any:
        model = self.factory.build()
        processes.once(self.job.require_unchanged_model)
        self.adapt(model)
        return model

    def saved_model(self, folder: Path) -> Any:
        saved = ModelRef(str(folder), None, self.job.trust_remote_code)
        processes.once(saved.relink)
        return load_for_inference(saved, self.head, self.precision)

    def training(self, scorer: Scorer, checkpoints: Checkpoints, events: Path) -> Training:
        source = self.step_source()
        return Training(scorer, self.tokenizer, self.objective(), source, self.spec, self.job.seed, checkpoints, events)

    def run(self, paths: Paths) -> dict[str, Any]:
        try:
            return self._run(paths)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise UserError(f"the model does not fit in memory. What would help: {remedies(self.spec)}.") from error

    def _run(self, paths: Paths) -> dict[str, Any]:
        work = Checkpoints(paths.checkpoints, self.spec.train.save_total_limit)
        trained = work.remember("trained", lambda: self._train(paths, work), lambda: not find_damage(paths.model))
        current_device().release_memory()
        # From here on only the saved files count, so the scores are those of what the user gets.
        model = self.saved_model(paths.model)
        layout = Layout.of(model, self.head)
        require_same_logits(
            model, layout, self._probe(trained.get("probe_tokens")), trained["logits"], paths.model, self.precision
        )
        before = Scores(**trained["before"])
        engine = "auto" if trained["report"]["engine"] == "packed" else "stock"
        after = self.score(Scorer.checked(model, self.head, self.precision, engine), before)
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

    def _probe(self, most_tokens: int | None) -> list[Example]:
        """Two examples. Long ones are cut, since all their logits are held at once."""
        order = np.argsort(self.train_examples.num_tokens, kind="stable")
        chosen = order[[len(order) // 4, len(order) // 2]].tolist()
        examples = [self.transform(self.train_examples[at], 0, at) for at in chosen]
        if most_tokens and any(example.num_tokens > most_tokens for example in examples):
            return [
                probe_example(example.input_ids[: min(most_tokens, self.max_length)], self.head) for example in examples
            ]
        return examples

    def _train(self, paths: Paths, work: Checkpoints) -> dict[str, Any]:
        model = self.starting_model()
        save = partial(self._write_model, model, paths.model)
        work.remember("rehearsed", lambda: processes.once(lambda: rehearse_saving(model, self.factory, save)))
        scorer = self.scorer(model)
        before = work.remember("before", lambda: asdict(self.score_start(scorer)))
        result = self.training(scorer, work, paths.events).run()
        processes.once(lambda: save(result.weights))
        logits = fingerprint_logits(result.model, scorer.layout, self._probe(_PROBE_TOKENS), self.precision)
        return {
            "before": before,
            "report": result.report | {"precision": self.precision},
            "logits": logits,
            "probe_tokens": _PROBE_TOKENS,
        }

    def _write_model(self, model: Any, folder: Path, weights: dict[str, Any]) -> ModelRef:
        def write() -> None:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            metadata = self.factory.save(model, weights, folder)
            self.tokenizer.save_pretrained(folder)
            metadata["scoring"] = {self.spec.kind: self.scoring_settings()}
            metadata["columns"] = {role: name for data in self.spec.data for role, name in data.columns.items()}
            write_metadata(folder, self.job.model_ref, head=self.head, **metadata)

        as_os_error(write)
        return ModelRef(str(folder), None, self.job.trust_remote_code)

    def scoring_settings(self) -> dict[str, Any]:
        """With these, `evaluate` scores the model as this stage did: the kind's own, and a few of every stage's."""
        settings = self.spec.settings(Affects.TRAINING)
        own = {name: value for name, value in settings.items() if name not in Trained.model_fields}
        return own | {"precision": self.spec.precision, "max_length": self.max_length, "train": {"seed": self.job.seed}}
