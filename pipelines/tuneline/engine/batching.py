"""Grouping work into batches of bounded size, and sharing them among the processes."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, Literal

from tuneline.console import progress
from tuneline.devices import processes
from tuneline.devices.device import current_device, is_out_of_memory
from tuneline.errors import UserError

type Sharing = Literal["freely", "in step", "not at all"]  # how the processes may divide the batches among them


def group_packed(indices: Sequence[int], sizes: Any, budget: int) -> list[list[int]]:
    """Consecutive groups of at most `budget` in total size. What is larger than that goes alone."""
    groups: list[list[int]] = []
    room = -1
    for index in indices:
        if sizes[index] > room:
            groups.append([])
            room = budget
        groups[-1].append(index)
        room -= sizes[index]
    return groups


def group_padded(longest_first: Sequence[int], sizes: Any, budget: int) -> list[list[int]]:
    """The same for groups in which every member is padded to the size of the first."""
    groups, start = [], 0
    while start < len(longest_first):
        groups.append(list(longest_first[start : start + max(1, budget // sizes[longest_first[start]])]))
        start += len(groups[-1])
    return groups


def fair_share(sizes: Any) -> int:
    """A budget that leaves no process idle. With one process it is no limit, for padded batches either."""
    if not len(sizes) or processes.count() == 1:
        return sys.maxsize
    return (sum(sizes) + max(sizes) * (processes.count() - 1)) // processes.count()


def in_batches[T](
    batches: list[list[int]], compute: Callable[[list[int]], Sequence[T]], label: str, sharing: Sharing = "freely"
) -> list[T]:
    """Share batches of indices out among the processes, and give each of them every result, by index.

    Out of memory, a batch is halved, and so are those after it. Processes that wait for each other cannot do that.
    """
    world = processes.count()
    mine = batches if sharing == "not at all" else batches[processes.rank() :: world]
    if sharing == "in step":  # one that has run out repeats a batch
        mine = mine + batches[-1:] * (math.ceil(len(batches) / world) - len(mine))
    results: dict[int, T] = {}
    keep_ceiling, parts = current_device().memory_ceiling(), 1
    with progress(label, sum(map(len, mine))) as advance:
        for batch in mine:
            waiting = list(batch)
            while part := waiting[: math.ceil(len(batch) / parts)]:
                if (computed := _unless_out_of_memory(compute, part)) is not None:
                    results.update(zip(part, computed, strict=True))
                    del waiting[: len(part)]
                    advance(len(part))
                    keep_ceiling()
                elif len(part) > 1 and sharing == "freely":
                    parts *= 2
                    current_device().release_memory()
                else:
                    raise UserError(f"{label} does not fit in memory. What would help: shorter texts, or quantization.")
    everyone = {index: result for part in processes.gather(results) for index, result in part.items()}
    return [everyone[index] for index in sorted(everyone)]


def _unless_out_of_memory[T](compute: Callable[[list[int]], T], batch: list[int]) -> T | None:
    try:
        return compute(batch)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return None
