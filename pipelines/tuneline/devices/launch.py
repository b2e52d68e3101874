"""How this process was started, as Accelerate sees it."""

import os
from functools import cache

import psutil
import torch
from accelerate import PartialState
from accelerate.utils import parse_flag_from_env

from tuneline.errors import UserError


def is_sharded() -> bool:
    return parse_flag_from_env("ACCELERATE_USE_FSDP") or parse_flag_from_env("ACCELERATE_USE_DEEPSPEED")


def uses_fsdp2() -> bool:
    return parse_flag_from_env("ACCELERATE_USE_FSDP") and os.environ.get("FSDP_VERSION") == "2"


def asks_for_activation_checkpointing() -> bool:
    """In an FSDP2 config. Accelerate applies it only to a model that it shards itself."""
    return uses_fsdp2() and parse_flag_from_env("FSDP_ACTIVATION_CHECKPOINTING")


def processes_here() -> int:
    """How many processes share this machine's cores and memory."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


@cache
def state() -> PartialState:
    """Told that there is only a CPU, Accelerate connects the processes over gloo."""
    cpu = parse_flag_from_env("ACCELERATE_USE_CPU") or not torch.accelerator.is_available()
    if cpu and is_sharded():
        raise UserError("FSDP and DeepSpeed need GPUs; on a CPU launch with the `cpu` or `cpu-2` config")
    if (world := os.environ.get("WORLD_SIZE", "1")) != "1" and "MASTER_ADDR" not in os.environ:
        raise UserError(f"WORLD_SIZE is {world} but no launcher connects them; use `accelerate launch`")
    if uses_fsdp2():  # or transformers would load weights in the first process alone; we shard as we load
        os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"
    launched = PartialState(cpu=cpu)
    if cpu and _launcher_chose_one_thread():
        torch.set_num_threads(max(1, _cores() // processes_here()))
    return launched


def is_on_cpu() -> bool:
    return state().device.type == "cpu"


def _launcher_chose_one_thread() -> bool:
    """`accelerate launch` expects a GPU and sets OMP_NUM_THREADS=1, which would idle all cores but one."""
    launcher = psutil.Process().parent()
    if launcher is None or "ACCELERATE_MIXED_PRECISION" not in os.environ or os.environ.get("OMP_NUM_THREADS") != "1":
        return False
    return "OMP_NUM_THREADS" not in launcher.environ() and "num_cpu_threads" not in " ".join(launcher.cmdline())


def _cores() -> int:
    physical = psutil.cpu_count(logical=False) or 1
    return min(physical, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else physical
