"""One file for each kind of stage, named after it: which examples, which loss, which metrics."""

from tuneline.imports import import_quickly
from tuneline.recipe.plugins import plugin_stage
from tuneline.recipe.schema import KINDS
from tuneline.stages.base import Job, Paths, Stage

__all__ = ["Job", "Paths", "Stage", "create"]


def create(job: Job) -> Stage:
    """The stage for a job. The kind `sft` is the class `Sft` in `sft.py`."""
    if job.spec.kind not in KINDS:
        return plugin_stage(job.spec.kind).for_job(job)
    return getattr(import_quickly(f"{__name__}.{job.spec.kind}"), job.spec.kind.title()).for_job(job)
