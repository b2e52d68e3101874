"""Recording work as a CUDA graph."""

import warnings
from collections.abc import Callable
from typing import Any

import torch


class CudaRecorder:
    """All graphs share one memory pool, since only one runs at a time."""

    def __init__(self) -> None:
        self.pool, self.stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def warm_up(self, work: Callable[[], Any]) -> None:
        """Raises if `work` waits for the GPU. In a capture that would fail too, and could leave the stream unusable."""
        self.stream.wait_stream(torch.cuda.current_stream())
        mode = torch.cuda.get_sync_debug_mode()
        try:
            with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
                torch.cuda.set_sync_debug_mode("error")
            with torch.cuda.stream(self.stream):
                work()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            torch.cuda.current_stream().wait_stream(self.stream)

    def record(self, work: Callable[[], Any]) -> Callable[[], None]:
        """Nothing is computed until the result is called."""
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's watchdog, may go on calling CUDA meanwhile.
        with torch.cuda.graph(graph, pool=self.pool, stream=self.stream, capture_error_mode="thread_local"):
            work()
        return graph.replay
