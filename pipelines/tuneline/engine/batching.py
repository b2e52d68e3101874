"""Grouping work into batches of bounded size, and sharing them among the processes."""

from collections.abc import Callable, Sequence
from typing import Any

from tuneline.console import progress
from tuneline.devices import processes
from tuneline.devices.device import current_device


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


def in_batches[T](batches: list[list[int]], compute: Callable[[list[int]], Sequence[T]], label: str) -> list[T]:
    """Share batches of indices out among the processes, and give each of them every result, by index."""
    mine = batches[processes.rank() :: processes.count()]
    results: dict[int, T] = {}
    ceiling = current_device().memory_ceiling()
    with progress(label, sum(map(len, mine))) as advance:
        for batch in mine:
            results.update(zip(batch, compute(batch), strict=True))
            advance(len(batch))
            ceiling.keep()
    everyone = {index: result for part in processes.gather(results) for index, result in part.items()}
    return [everyone[index] for index in sorted(everyone)]
