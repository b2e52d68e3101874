"""What the runner asks of a stage."""

from abc import ABC, abstractmethod
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tuneline.data.places import SourcePlaces
from tuneline.models.locate import Location


@dataclass(frozen=True)
class Job:
    """A stage of a recipe with its inputs found. Until an earlier stage has run, `pending` stands in for `location`."""

    spec: Any
    seed: int
    sources: list[SourcePlaces]
    location: Location | None = None
    pending: "Stage | None" = None
    global_batch_size: int = 0
    trust_remote_code: bool = False
    smoke: bool = False  # a few steps and a few scored rows
    scoring_only: bool = False


class Stage(ABC):
    def __init__(self, job: Job) -> None:
        self.job, self.spec = job, job.spec

    @cached_property
    def tokenizer(self) -> Any:
        """The one that the stage's result will have."""
        from tuneline.models.describe import load_tokenizer

        if self.job.pending:
            return deepcopy(self.job.pending.tokenizer)
        assert self.job.location
        return load_tokenizer(self.job.location)

    @cached_property
    def config(self) -> Any:
        from tuneline.models.describe import load_config

        if self.job.pending:
            return self.job.pending.config
        assert self.job.location
        return load_config(self.job.location)

    @abstractmethod
    def plan(self) -> dict[str, Any]:
        """Find every mistake that can be found without weights, and describe the work."""

    @abstractmethod
    def run(self, model_folder: Path, checkpoints: Path) -> dict[str, Any]:
        """Fill `model_folder`, and return the stage's metrics."""
