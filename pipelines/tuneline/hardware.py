"""The device that this process computes on, and the precision that suits it."""

import gc
import os
import platform
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import psutil
import torch
from accelerate import PartialState
from accelerate.utils import parse_flag_from_env

from tuneline import allocator, processes
from tuneline.errors import UserError, unknown

allocator.ask_for_huge_pages()

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def is_sharded() -> bool:
    return parse_flag_from_env("ACCELERATE_USE_FSDP") or parse_flag_from_env("ACCELERATE_USE_DEEPSPEED")


@cache
def launch_state() -> PartialState:
    """Accelerate's view of the launch. Told that there is only a CPU, it connects the processes over gloo."""
    cpu = parse_flag_from_env("ACCELERATE_USE_CPU") or not torch.accelerator.is_available()
    if cpu and is_sharded():
        raise UserError("FSDP and DeepSpeed need GPUs; on a CPU launch with the `cpu` or `cpu-2` config")
    if processes.count() > 1 and "MASTER_ADDR" not in os.environ:
        raise UserError(f"WORLD_SIZE is {processes.count()} but no launcher connects them; use `accelerate launch`")
    state = PartialState(cpu=cpu)
    if cpu and _launcher_chose_one_thread():
        torch.set_num_threads(max(1, _cores() // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))))
    return state


def _launcher_chose_one_thread() -> bool:
    """`accelerate launch` expects a GPU and sets OMP_NUM_THREADS=1, which would idle all cores but one."""
    launcher = psutil.Process().parent()
    if launcher is None or "ACCELERATE_MIXED_PRECISION" not in os.environ or os.environ.get("OMP_NUM_THREADS") != "1":
        return False
    return "OMP_NUM_THREADS" not in launcher.environ() and "num_cpu_threads" not in " ".join(launcher.cmdline())


def _cores() -> int:
    physical = psutil.cpu_count(logical=False) or 1
    return min(physical, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else physical


def device() -> torch.device:
    return launch_state().device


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
    abilities = torch.cpu.get_capabilities() if kind == "cpu" else {}
    return "bf16" if abilities.get("avx512_bf16") or abilities.get("amx_bf16") else "fp32"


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
