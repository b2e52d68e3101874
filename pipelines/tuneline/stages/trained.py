"""The course of every stage that trains: score, train, save, reload, check, score again."""

import shutil
from abc import abstractmethod
from dataclasses import asdict, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from tuneline import hardware, processes
from tuneline.console import say
from tuneline.data import text
from tuneline.data.cells import Dropped
from tuneline.data.examples import Encoded, Example, Examples, encode_rows
from tuneline.data.rows import SIDES, Rows, load_rows
from tuneline.data.shapes import Row, texts_in
from tuneline.engine.batch import Layout
from tuneline.engine.checkpoints import Checkpoints, as_os_error
from tuneline.engine.forward import PackedModel
from tuneline.engine.losses import CrossEntropy, Objective
from tuneline.engine.scorer import Scorer
from tuneline.engine.steps import Steps
from tuneline.engine.verify import fingerprint_logits, require_same_logits
from tuneline.evaluation.intervals import Scores
from tuneline.models.describe import Head, fresh_config, resolve_max_length, tokenizer_digest
from tuneline.models.load import load_for_inference
from tuneline.models.locate import ADAPTER_CONFIG, Location, write_notes
from tuneline.models.lora import check_stackable
from tuneline.models.start import Start
from tuneline.recipe.sections import Fresh
from tuneline.stages.base import Job, Stage
from tuneline.stages.outlook import outlook

_SMOKE_STEPS, _SMOKE_EXAMPLES = 3, 8


class TrainedStage(Stage):
    """A kind names its `head` and defines `encode` and `score`. The other hooks have defaults."""

    head: Head
    stock_engine = "trainer"
    labels: list[str] = []

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        text.configure(self.tokenizer, getattr(self.spec, "segment_words", None), getattr(self.spec, "prefix", None))
        if self.tokenizer.pad_token is None:  # only for padding: what is scored goes by position, never by token
            self.tokenizer.pad_token = self.tokenizer.eos_token
        if isinstance(self.spec.model, Fresh):
            self.config = fresh_config(self.spec.model, self.tokenizer, self.head)
        self.max_length = resolve_max_length(self.spec.max_length, self.config, self.tokenizer)
        self.precision = hardware.resolve_precision(self.spec.precision)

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

    def view(self, example: Example, epoch: int, index: int) -> Example:
        """An example as the model sees it in an epoch."""
        return example

    def baseline(self) -> tuple[str, Scores] | None:
        """The name and scores of a simple rival on the same rows."""
        return None

    def adapt(self, model: Any) -> None:
        """Set what the model's configuration must say about this task."""

    @cached_property
    def rows(self) -> Rows:
        sides = ("eval",) if self.job.scoring_only else SIDES
        return processes.once(lambda: load_rows(self.spec.kind, self.job.sources, self.job.seed, sides))

    @cached_property
    def train_examples(self) -> Examples:
        return self._examples("train")

    @cached_property
    def eval_examples(self) -> Examples:
        return replace(self._examples("eval"), most=_SMOKE_EXAMPLES if self.job.smoke else None)

    def _examples(self, side: str) -> Examples:
        rows, key = self.rows, [self._tokenizer_digest, self.max_length, self.labels, self.config.model_type]
        return processes.once(lambda: encode_rows(rows, side, self.encode, key))

    @cached_property
    def _tokenizer_digest(self) -> str:
        return tokenizer_digest(self.tokenizer)

    def scored_rows(self) -> list[Row]:
        """The rows behind `eval_examples`."""
        kept = set(self.eval_examples.rows.tolist())
        return [row for number, row in enumerate(self.rows.read("eval")) if number in kept]

    @cached_property
    def start(self) -> Start:
        location = None if isinstance(self.spec.model, Fresh) else self.job.location
        return Start(location, self.config, self.head, self.labels, self.spec, self.precision, self.job.seed)

    def steps(self, layout: Layout) -> Steps:
        train = self.spec.train.model_copy(update={"max_steps": _SMOKE_STEPS}) if self.job.smoke else self.spec.train
        seed = self.job.seed if train.data_seed is None else train.data_seed
        return Steps(self.train_examples, self.view, self.objective(), layout, train, self.job.global_batch_size, seed)

    def scorer(self, model: Any) -> Scorer:
        """After the start-up check, which takes in the longest example, the one that would meet a window."""
        engine = self.stock_engine if self.spec.train.neftune_noise_alpha else self.spec.engine
        return Scorer.checked(model, self.head, self.precision, self._by_size(0.1, 1, 0.25), engine)

    def _by_size(self, *quantiles: float) -> list[Example]:
        examples = self.eval_examples if self.job.scoring_only else self.train_examples
        order = np.argsort(examples.sizes(self.head), kind="stable")
        chosen = [int(order[min(int(quantile * len(order)), len(order) - 1)]) for quantile in quantiles]
        return [self.view(examples[at], 0, at) for at in chosen]

    def warnings(self) -> list[str]:
        texts = [part for row in islice(self.rows.read("train"), 200) for part in texts_in(row)]
        found, counts = text.losses(self.tokenizer, texts), self.eval_examples.counts
        if shared := counts.get("also_in_train"):
            found.append(f"{shared:,} of {counts['rows']:,} scored rows have an input that is also in train")
        return found

    def plan(self) -> dict[str, Any]:
        if (earlier := self._adapter_beneath()) is not None and self.start.saves_adapter:
            check_stackable(earlier, self.spec.lora.given())
        return outlook(self.start, self.steps(Layout(self.head)), self.eval_examples, self.tokenizer) | {
            "max_length": self.max_length,
            "warnings": self.warnings(),
        }

    def _adapter_beneath(self) -> dict[str, Any] | None:
        """The settings of the adapter that this stage starts from, whether or not it has been trained yet."""
        pending = self.job.pending
        if isinstance(pending, TrainedStage):
            return pending.spec.lora.given() if pending.start.saves_adapter else None
        return self.start.location.read(ADAPTER_CONFIG) if self.start.location else None

    def run(self, model_folder: Path, checkpoints: Path) -> dict[str, Any]:
        work = Checkpoints(checkpoints, self.spec.train.save_total_limit)
        trained = work.remember("trained", lambda: self._train(model_folder, work))
        hardware.release_memory()
        # From here on only the saved files count, so the scores are those of what the user gets.
        saved = Location(str(model_folder), None, self.job.trust_remote_code)
        processes.once(saved.relink)
        model = load_for_inference(saved, self.head, self.precision)
        layout = Layout.of(model, self.head)
        require_same_logits(model, layout, self._probe(), trained["logits"], model_folder, self.precision)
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
            "data": {"train": self.train_examples.counts, "eval": self.eval_examples.counts},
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

    def _train(self, folder: Path, work: Checkpoints) -> dict[str, Any]:
        from tuneline.engine.training import train

        model = self.start.build()
        self.adapt(model)
        scorer = self.scorer(model)
        before = work.remember("before", lambda: asdict(self.score_start(scorer)))
        steps = self.steps(scorer.layout)
        engine = "packed" if scorer.packed else self.stock_engine
        how = f"{engine} engine, {self.precision} on {hardware.device().type}"
        say(f"  training: {len(steps.dataset):,} examples, {steps.total:,} steps, {how}")
        result = train(scorer, self.tokenizer, steps, self.spec, self.job.seed, work)

        def save() -> None:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            notes = self.start.save(model, result.weights, folder)
            self.tokenizer.save_pretrained(folder)
            # `evaluate` scores the model as this stage did, unless told otherwise.
            scoring = self.spec.model_dump(include={"beta", "loss_type", "mlm_probability", "precision"})
            scoring |= {"max_length": self.max_length, "train": {"seed": self.job.seed}}
            notes["columns"] = {role: name for data in self.spec.data for role, name in data.columns.items()}
            write_notes(folder, self.job.location, head=self.head, scoring={self.spec.kind: scoring}, **notes)

        processes.once(lambda: as_os_error(save))
        logits = fingerprint_logits(result.model, scorer.layout, self._probe(), self.precision)
        report = result.report | {"engine": engine, "precision": self.precision}
        return {"before": before, "report": report, "logits": logits}
