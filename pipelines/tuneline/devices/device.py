"""The one object that answers every question about the hardware. No other package asks torch about it."""

import gc
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache
from typing import Any
lazy import resource

import numpy as np
import psutil
import torch
from torch import Tensor

from tuneline.devices import allocator, launch, processes
from tuneline.devices.cuda_recorder import CudaRecorder
from tuneline.errors import UserError, unknown

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Families whose activations are known to pass fp16's largest number, 65,504.
_OVERFLOW_IN_FP16 = ("gemma", "recurrent_gemma", "t5", "mt5", "umt5", "longt5", "gpt_oss")
_MOST_CACHED = 0.6  # of the memory that MPS recommends


@dataclass(frozen=True)
class Device:
    torch_device: torch.device
    name: str
    has_bf16: bool = False  # natively, and not by emulation
    has_fp16: bool = False  # likewise
    has_attention_kernels: bool = False  # whether those for rows of many lengths are worth trying
    has_cuda_graphs: bool = False
    has_onednn: bool = False  # with kernels for this processor
    raises_out_of_memory: bool = False  # a CPU ends the process instead, and MPS first swaps
    shares_host_memory: bool = False  # as Apple's GPUs do, on which half precision saves memory and little time
    caches_by_shape: bool = False  # it keeps a kernel and buffers for each shape that it has met
    spreads_models: bool = False  # whether `device_map="auto"` can use several of its kind
    vocab_multiple: int = 1  # matrix products are fastest with such a number of outputs
    softmax_chunk: int = 2**27  # logits to hold in fp32 at once
    saturating_tokens: int | None = None  # a larger micro-batch is no faster
    attention_kernels: dict[Any, Any] = field(default_factory=dict, init=False, compare=False)  # those that passed

    @property
    def type(self) -> str:
        return self.torch_device.type

    @property
    def is_cpu(self) -> bool:
        return self.type == "cpu"

    def computes_in(self, precision: str) -> bool:
        """Natively."""
        return {"fp32": True, "bf16": self.has_bf16, "fp16": self.has_fp16}[precision]

    def resolve_precision(self, precision: str, config: Any = None) -> str:
        """`auto` is what the launcher was asked for, else the fastest that is safe for the model of this `config`."""
        if precision not in ("auto", *DTYPES):
            raise UserError(unknown("precision", precision, ("auto", *DTYPES)))
        if precision == "auto" and os.environ.get("ACCELERATE_MIXED_PRECISION") in ("bf16", "fp16"):
            precision = os.environ["ACCELERATE_MIXED_PRECISION"]
        if precision == "fp16" and self.is_cpu:
            raise UserError("precision fp16 needs a GPU; on a CPU use auto, bf16 or fp32")
        if precision != "auto":
            return precision
        stored, overflows = (
            getattr(config, "dtype", None),
            getattr(config, "model_type", "").startswith(_OVERFLOW_IN_FP16),
        )
        native = {"bf16": self.has_bf16, "fp16": self.has_fp16 and not overflows}
        usable = (half for half in native if native[half] and (DTYPES[half] == stored or not self.shares_host_memory))
        return next(usable, "fp32")

    def generation_precision(self, precision: str, config: Any) -> str:
        """Here `auto` keeps an fp32 model in fp32: for one prompt, bf16 would change its words and save no time."""
        is_fp32 = config.dtype in (None, torch.float32)
        return "fp32" if precision == "auto" and is_fp32 else self.resolve_precision(precision, config)

    def autocast(self, precision: str) -> AbstractContextManager[Any]:
        half = precision != "fp32"
        return torch.autocast(self.type, DTYPES[precision] if half else None, enabled=half)

    @contextmanager
    def exact_fp32(self) -> Iterator[None]:
        """Neither autocast nor TF32, whatever has been asked for."""
        backends = [torch.backends.cuda.matmul, torch.backends.cudnn.conv] if self.type == "cuda" else []  # type: ignore[attr-defined]
        with self.autocast("fp32"), ExitStack() as stack:
            for backend in backends:
                stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
                backend.fp32_precision = "ieee"
            yield

    def graph_recorder(self) -> Any:
        return CudaRecorder()

    def synchronize(self) -> None:
        torch.get_device_module(self.torch_device).synchronize()

    def tensor(self, values: np.ndarray) -> Tensor:
        """The array on this device, without waiting for a GPU."""
        tensor = torch.from_numpy(values)
        if self.type == "cuda":
            return tensor.pin_memory().to(self.torch_device, non_blocking=True)
        return tensor.to(self.torch_device)

    def seed(self, seed: int) -> None:
        """Seed the CPU and this device. `torch.manual_seed` would visit every other device too."""
        torch.default_generator.manual_seed(seed)
        if not self.is_cpu:
            torch.get_device_module(self.torch_device).manual_seed(seed)

    def fork_rng(self) -> AbstractContextManager[Any]:
        """Put the random state of the CPU and of this device back afterwards."""
        return torch.random.fork_rng([] if self.is_cpu else [self.torch_device], device_type=self.type)

    def total_memory(self) -> float:
        """The bytes that this process may plan with: a GPU's, within any cap, or its share of the host's free ones."""
        if self.type == "cuda":
            return torch.cuda.mem_get_info()[1] * torch.cuda.get_per_process_memory_fraction()
        if self.type == "mps":
            return torch.mps.recommended_max_memory()
        return psutil.virtual_memory().available / launch.processes_here()

    def free_memory(self) -> int:
        """The bytes that can still be allocated, with those that the allocator holds unused."""
        if self.type == "cuda":
            unreserved = min(torch.cuda.mem_get_info()[0], self.total_memory() - torch.cuda.memory_reserved())
            return max(0, int(unreserved) + torch.cuda.memory_reserved() - torch.cuda.memory_allocated())
        if self.type == "mps":
            return max(0, int(self.total_memory()) - torch.mps.current_allocated_memory())
        return int(self.total_memory())

    def reset_peak_memory(self) -> None:
        """A process's own peak cannot be reset."""
        if self.type == "cuda":
            torch.cuda.reset_peak_memory_stats()

    def peak_memory(self) -> int:
        """The most bytes held so far: by tensors on a GPU, else by the whole process."""
        if self.type == "cuda":
            return torch.cuda.max_memory_allocated()
        if platform.system() == "Windows":
            return psutil.Process().memory_info().peak_wset
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if platform.system() == "Darwin" else 1024)

    def release_memory(self) -> None:
        gc.collect()
        allocator.give_back()
        if not self.is_cpu:
            torch.get_device_module(self.torch_device).empty_cache()

    def reusing_memory(self) -> AbstractContextManager[Any]:
        """For a run of similar steps. A GPU's allocator does this by itself."""
        return allocator.reusing_memory() if self.is_cpu else nullcontext()

    def memory_ceiling(self) -> Callable[[], None]:
        """To be called after each of those steps, so that what is kept for reuse stays within bounds."""
        if self.type == "mps":
            return _empty_a_full_mps_cache
        return allocator.Ceiling().keep if self.is_cpu else lambda: None

    def describe(self) -> dict[str, Any]:
        return {
            "device": self.type,
            "name": self.name,
            "processes": processes.count(),
            "threads": torch.get_num_threads(),
            "system": platform.system(),
        }

    def details(self) -> dict[str, Any]:
        """More for a bug report than `describe` keeps for a run."""
        details: dict[str, Any] = {"memory_bytes": int(self.total_memory())}
        if self.type == "cuda":
            details["capability"] = ".".join(map(str, torch.cuda.get_device_capability()))
            details |= {"count": torch.cuda.device_count(), "cuda": torch.version.cuda, "rocm": torch.version.hip}
        return details


def _empty_a_full_mps_cache() -> None:
    if torch.mps.driver_allocated_memory() > _MOST_CACHED * torch.mps.recommended_max_memory():
        torch.mps.empty_cache()


def is_out_of_memory(error: BaseException) -> bool:
    """Only torch's CUDA allocator has a class for it. MPS, the driver, cuBLAS and cuDNN say so in words."""
    words = isinstance(error, RuntimeError) and ("out of memory" in str(error) or "_STATUS_ALLOC_FAILED" in str(error))
    return words or isinstance(error, torch.OutOfMemoryError)


@cache
def _detect() -> Device:
    torch_device, cpu = launch.state().device, torch.cpu.get_capabilities()
    if torch_device.type == "cuda":
        return Device(
            torch_device,
            torch.cuda.get_device_name(),
            has_bf16=torch.cuda.is_bf16_supported(including_emulation=False),
            has_fp16=torch.cuda.get_device_capability()[0] >= 7,  # tensor cores
            has_attention_kernels=True,
            has_cuda_graphs=True,
            raises_out_of_memory=True,
            spreads_models=True,
            vocab_multiple=64,
            softmax_chunk=2**25,
        )
    name = str(cpu.get("cpu_name") or platform.machine())
    if torch_device.type == "mps":
        return Device(
            torch_device,
            name,
            has_bf16=torch.backends.mps.is_macos_or_newer(14, 0),
            has_fp16=True,
            shares_host_memory=True,
            caches_by_shape=True,
        )
    if torch_device.type != "cpu":
        return Device(torch_device, name)
    return Device(
        torch_device,
        name,
        has_bf16=bool(cpu.get("avx512_bf16") or cpu.get("amx_bf16")),
        has_onednn=torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX"),
        softmax_chunk=2**19,  # so that they stay in the cache
        saturating_tokens=2048,
    )


_substitutes: list[Device] = []


def current_device() -> Device:
    return _substitutes[-1] if _substitutes else _detect()


@contextmanager
def using_device(device: Device) -> Iterator[Device]:
    """Run as if on `device`, which is how tests take the paths of other hardware."""
    _substitutes.append(device)
    try:
        yield device
    finally:
        _substitutes.pop()
