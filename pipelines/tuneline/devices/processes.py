"""The processes of one launch. With a single process nothing here imports torch."""

import os
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

from tuneline.errors import UserError

T = TypeVar("T")
_PATIENCE = timedelta(hours=12)  # the others wait while the first prepares data or merges a model


def count() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def rank() -> int:
    return int(os.environ.get("RANK", "0"))


@cache
def _group() -> Any:
    """Connect the processes. They talk through a CPU group, so that agreeing on something never stalls a GPU."""
    import torch.distributed as dist

    from tuneline.devices import launch

    launch.state()
    if not dist.is_initialized() or dist.get_world_size() != count():
        raise UserError(
            f"{count()} processes were started but are not connected, so each would train and write on its own. "
            "Launch with one of the configs that `tuneline recipes` lists."
        )
    return dist.new_group(backend="gloo", timeout=_PATIENCE)


def gather(value: T) -> list[T]:
    """Every process's value, in the order of their ranks."""
    if count() == 1:
        return [value]
    import torch.distributed as dist

    values: list[Any] = [None] * count()
    dist.all_gather_object(values, value, group=_group())
    return values


def everywhere(work: Callable[[], T]) -> list[T]:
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


def once(work: Callable[[], T]) -> T:
    """Do `work` in the first process while the others wait, and give all of them its result."""
    results: list[Any] = everywhere(work if rank() == 0 else lambda: None)
    return results[0]


def largest(numbers: list[int]) -> list[int]:
    """Each number's maximum over the processes, cheaply enough for every step."""
    if count() == 1:
        return numbers
    import torch
    import torch.distributed as dist

    values = torch.tensor(numbers, dtype=torch.long)
    dist.all_reduce(values, dist.ReduceOp.MAX, group=_group())
    return values.tolist()
