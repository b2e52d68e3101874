"""The processes of one launch. With a single process nothing here imports torch."""

import os
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from typing import Any

lazy import torch
lazy import torch.distributed as dist

from tuneline.errors import UserError
lazy from tuneline.devices import launch

_PATIENCE = timedelta(hours=12)  # the others wait while the first prepares data or merges a model


def count() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def rank() -> int:
    return int(os.environ.get("RANK", "0"))


@cache
def _group() -> Any:
    """Connect the processes. They talk through a CPU group, so that agreeing on something never stalls a GPU."""
    launch.state()
    if not dist.is_initialized() or dist.get_world_size() != count():
        raise UserError(
            f"{count()} processes were started but are not connected, so each would train and write on its own. "
            "Launch with one of the configs that `tuneline recipes` lists."
        )
    return dist.new_group(backend="gloo", timeout=_PATIENCE)


def gather[T](value: T) -> list[T]:
    """Every process's value, in the order of their ranks."""
    if count() == 1:
        return [value]
    values: list[Any] = [None] * count()
    dist.all_gather_object(values, value, group=_group())
    return values


def everywhere[T](work: Callable[[], T]) -> list[T]:
    """Do `work` in every process and gather the results. A UserError or OSError in one is raised in all."""
    if count() == 1:
        return [work()]
    _group()
    try:
        outcome: T | Exception = work()
    except (UserError, OSError) as error:
        outcome = error
    results = []
    for result in gather(outcome):
        if isinstance(result, Exception):
            raise result
        results.append(result)
    return results


def once[T](work: Callable[[], T]) -> T:
    """Do `work` in the first process while the others wait, and give all of them its result."""
    results: list[Any] = everywhere(work if rank() == 0 else lambda: None)
    return results[0]


def largest(numbers: list[int]) -> list[int]:
    """Each number's maximum over the processes, cheaply enough for every step."""
    if count() == 1:
        return numbers
    values = torch.tensor(numbers, dtype=torch.long)
    dist.all_reduce(values, dist.ReduceOp.MAX, group=_group())
    return values.tolist()
