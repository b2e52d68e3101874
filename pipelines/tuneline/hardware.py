"""The device that this process computes on, and the precision that suits it."""

import gc
import os
import platform
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import psutil
import torch

from tuneline import allocator, launch, processes
from tuneline.errors import UserError, unknown

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def device() -> torch.device:
    return launch.state().device


def resolve_precision(precision: str) -> str:
    """`auto` is what the launcher was asked for, else bf16 where the device does it natively, else fp32."""
    kind = device().type
    if precision not in ("auto", *DTYPES):
        raise UserError(unknown("precision", precision, ("auto", *DTYPES)))
    if precision == "auto" and os.environ.get("ACCELERATE_MIXED_PRECISION") in ("bf16", "fp16"):
        precision = os.environ["ACCELERATE_MIXED_PRECISION"]
    if precision == "fp16" and kind == "cpu":
        raise UserError("precision fp16 needs a GPU; on a CPU use auto, bf16 or fp32")
    if precision != "auto":
        return precision
    if kind == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
    return "bf16" if kind == "cpu" and cpu_has_bf16() else "fp32"


def cpu_has_bf16() -> bool:
    abilities = torch.cpu.get_capabilities()
    return bool(abilities.get("avx512_bf16") or abilities.get("amx_bf16"))


def inference_precision(precision: str, stored: torch.dtype | None) -> str:
    """For one prompt at a time `auto` keeps an fp32 model in fp32: bf16 would change its words and save no time."""
    return "fp32" if precision == "auto" and stored in (None, torch.float32) else resolve_precision(precision)


def autocast(precision: str) -> AbstractContextManager[Any]:
    half = precision != "fp32"
    return torch.autocast(device().type, DTYPES[precision] if half else None, enabled=half)


def reusing_memory() -> AbstractContextManager[Any]:
    return allocator.reusing_memory() if device().type == "cpu" else nullcontext()


def release_memory() -> None:
    gc.collect()
    allocator.give_back()
    if device().type != "cpu":
        torch.get_device_module(device()).empty_cache()


def peak_memory() -> int:
    """The most bytes held so far: by tensors on a GPU, else by the whole process."""
    if device().type == "cuda":
        return torch.cuda.max_memory_allocated()
    if platform.system() == "Windows":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if platform.system() == "Darwin" else 1024)


def describe() -> dict[str, Any]:
    kind = device().type
    name = torch.cuda.get_device_name() if kind == "cuda" else torch.cpu.get_capabilities().get("cpu_name")
    return {
        "device": kind,
        "name": name or platform.machine(),
        "processes": processes.count(),
        "threads": torch.get_num_threads(),
        "system": platform.system(),
    }
