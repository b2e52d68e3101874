"""Keeping freed memory in the process, for work on a CPU.

glibc hands each large block back to the system when it is freed, so every step would fault its gradients and logits in
again, page by page. That can take a third of a step.
"""

import ctypes
import mmap
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Lock

import psutil

HUGE_PAGES, KERNEL_CACHES = "THP_MEM_ALLOC_ENABLE", ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY")
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # mallopt's parameters
_PAGE_OUT = 21  # madvise's MADV_PAGEOUT
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_REUSING = Lock()


def prepare_torch() -> None:
    """Settings that torch reads once, when it first needs them."""
    for name in KERNEL_CACHES:  # packed rows have ever new lengths, and a kernel for each would take gigabytes
        os.environ.setdefault(name, "256")
    if _GLIBC and Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault(HUGE_PAGES, "1")  # large blocks are then aligned alike, and so easier to reuse


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Only the outermost of nested uses counts, as training goes on after it has stopped to score or to sample."""
    if _GLIBC is None or not _REUSING.acquire(blocking=False):
        yield
        return
    _GLIBC.mallopt(_MMAP_MAX, 0)
    _GLIBC.mallopt(_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:  # to where glibc's own adjustment would have ended
        _REUSING.release()
        _GLIBC.mallopt(_MMAP_MAX, 2**16)
        _GLIBC.mallopt(_MMAP_THRESHOLD, 2**25)
        _GLIBC.mallopt(_TRIM_THRESHOLD, 2**26)
        give_back()


class Ceiling:
    """Blocks of ever new sizes leave holes that nothing fits. Called after each step, this keeps them few."""

    def __init__(self) -> None:
        self.process, self.needed, self.steps = psutil.Process(), 0, 0

    def keep(self) -> None:
        resident = self.process.memory_info().rss
        self.steps += 1
        if self.steps <= 3:  # what a few steps touch when they start without holes
            self.needed = resident
        elif resident > 1.2 * self.needed:
            give_back()
            self.steps = 0


def give_back() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def page_out(address: int, size: int) -> None:
    """Tell Linux that these bytes will not be needed soon. Those that are mapped from a file leave the memory."""
    if _GLIBC and size >= 2**20:
        start = address - address % mmap.PAGESIZE
        _GLIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(address + size - start), _PAGE_OUT)
