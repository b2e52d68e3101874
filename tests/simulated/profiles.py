"""Devices that are not here. Tensors stay on the CPU, and every question about the hardware gets a GPU's answer."""

from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from unittest.mock import patch

import torch
from accelerate import Accelerator

import simulated.kernels  # noqa: F401
from simulated.graphs import TapeRecorder
from tuneline.devices.device import Device, using_device

GIB = 2**30


@dataclass(frozen=True)
class Simulated(Device):
    memory: int = 0
    kernels: tuple[str, ...] = ()
    tapes: list = field(default_factory=list, init=False, compare=False)  # one for each graph that was recorded

    is_cpu = False

    def graph_recorder(self):
        return TapeRecorder(self.tapes)

    def total_memory(self):
        return self.memory

    def free_memory(self):
        return 2**24  # the probe really holds a tenth of this

    def seed(self, seed):
        torch.default_generator.manual_seed(seed)

    def fork_rng(self):
        return torch.random.fork_rng([])

    def release_memory(self):
        pass


def gpu(name, gibibytes, kernels, has_bf16=True):
    cuda = {"has_attention_kernels": True, "has_cuda_graphs": True, "raises_out_of_memory": True, "vocab_multiple": 64}
    cuda |= {"softmax_chunk": 2**25, "has_fp16": True, "has_bf16": has_bf16}
    return Simulated(torch.device("cpu"), name, memory=gibibytes * GIB, kernels=kernels, **cuda)


_APPLE = {"has_bf16": True, "has_fp16": True, "shares_host_memory": True, "caches_by_shape": True}
PROFILES = {
    "t4": gpu("Tesla T4", 15, ("efficient",), has_bf16=False),
    "ampere-8": gpu("GeForce RTX 3070", 8, ("flash", "efficient")),
    "ampere-24": gpu("GeForce RTX 3090", 24, ("flash", "efficient")),
    "h100": gpu("H100", 80, ("flash", "efficient")),
    "windows": gpu("GeForce RTX 4070 on Windows", 12, ("efficient",)),  # torch is built without flash there
    "rocm": gpu("Radeon RX 6800", 16, ()),  # a chip that AOTriton has no kernels for
    "apple": Simulated(torch.device("cpu"), "Apple M2", memory=11 * GIB, **_APPLE),
}


@contextmanager
def simulating(device):
    """By its name or itself. On a CPU, Accelerate would leave fp16 without its autocast and its loss scaling."""
    original = Accelerator.__init__

    def with_fp16(accelerator, *args, **kwargs):
        original(accelerator, *args, **kwargs)
        if accelerator.mixed_precision == "fp16":
            accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu")

    with patch.object(Accelerator, "__init__", with_fp16), using_device(replace(PROFILES.get(device, device))) as made:
        yield made
