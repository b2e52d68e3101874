"""What the runner asks of a stage."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from tuneline.data.sources.refs import DataRefs
from tuneline.errors import UserError
from tuneline.models.helpers import Helpers
from tuneline.models.locate import ModelRef
from tuneline.models.templates import TemplateRef
lazy from tuneline.models.describe import head_of, load_config, load_tokenizer, model_labels


@dataclass(frozen=True)
class Job:
    """A stage of a recipe with its inputs found. Until an earlier stage has run, `pending` is its model."""

    spec: Any
    seed: int
    sources: list[DataRefs]
    model_ref: ModelRef | None = None
    pending: Stage | None = None
    global_batch_size: int = 0
    trust_remote_code: bool = False
    smoke: bool = False  # a few steps and a few test rows
    scoring_only: bool = False
    model_digest: str | None = None  # of `model_ref`, when the stage's fingerprint was taken
    template: TemplateRef | None = None
    earlier: dict[str, Job] = field(default_factory=dict)  # the stages whose weights it goes on from, nearest first
    trained_rows: Path | None = None  # for `evaluate`: the hashes of rows to leave out
    helpers: Helpers = field(default_factory=Helpers)
    pending_helpers: dict[str, Stage] = field(default_factory=dict)  # those that have yet to run, as `pending` is

    def require_unchanged_model(self) -> None:
        """For when the model has been read: the result is recorded under its digest, so must come from those files."""
        if self.model_ref and self.model_digest not in (None, self.model_ref.digest()):
            raise UserError(f"{self.model_ref.name} was changed after the run began; run it again")


@dataclass(frozen=True)
class Paths:
    """Where a running stage writes, and who hears of each event."""

    model: Path
    checkpoints: Path
    events: Path
    listener: Callable[[dict[str, Any]], None] = lambda _: None


class Stage(ABC):
    def __init__(self, job: Job) -> None:
        self.job, self.spec = job, job.spec

    @classmethod
    def for_job(cls, job: Job) -> Stage:
        return cls(job)

    @cached_property
    def tokenizer(self) -> Any:
        """The one that the stage's result will have."""
        if self.job.pending:
            return deepcopy(self.job.pending.tokenizer)
        assert self.job.model_ref
        return load_tokenizer(self.job.model_ref)

    @cached_property
    def config(self) -> Any:
        if self.job.pending:
            return self.job.pending.config
        assert self.job.model_ref
        return load_config(self.job.model_ref)

    def helper(self, name: str) -> tuple[Any, Any, str, list[str]]:
        """The tokenizer, the configuration, the head and the labels of a teacher or of a model that gives a reward."""
        pending: Any = self.job.pending_helpers.get(name)
        while pending and not hasattr(pending, "head") and pending.job.pending:  # a merge
            pending = pending.job.pending
        if pending and hasattr(pending, "head"):
            return pending.tokenizer, pending.config, pending.head, pending.labels
        model_ref = pending.job.model_ref if pending else self.job.helpers.models[name]
        return load_tokenizer(model_ref), (config := load_config(model_ref)), head_of(model_ref), model_labels(config)

    @abstractmethod
    def plan(self) -> dict[str, Any]:
        """Find every mistake that can be found without weights, and describe the work."""

    @abstractmethod
    def run(self, paths: Paths) -> dict[str, Any]:
        """Fill `paths.model`, and return the stage's metrics."""

    def answer_prompts(self, model_folder: Path) -> dict[str, list[dict[str, Any]]]:
        """The answers to the recipe's `prompts`, `before` and `after` training, for a stage that has finished."""
        return {}
