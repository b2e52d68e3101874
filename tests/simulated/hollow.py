"""A GPU's memory, counted without computing: large tensors are zeros that take no memory, and work on them is skipped.

The product runs unchanged on a model of any size. Every tensor that an operator makes counts as the GPU's, those of
the host too. What a kernel allocates within itself and fragmentation do not count.
"""

import gc
import json
import math
import mmap
import weakref
from dataclasses import dataclass, field

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from simulated.profiles import Simulated

_SMALL = 2**19  # elements; an operator on nothing larger really runs
_CONTEXT_BYTES = 600 * 2**20  # CUDA's own, and room for what is not counted


def hollow(like):
    size = 1 + sum((length - 1) * stride for length, stride in zip(like.shape, like.stride(), strict=True))
    memory = torch.frombuffer(mmap.mmap(-1, max(1, size) * like.itemsize, mmap.MAP_PRIVATE), dtype=torch.uint8)
    return memory.view(like.dtype).as_strided(like.shape, like.stride())


def as_meta(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


class Memory(TorchDispatchMode):
    def __init__(self, capacity):
        super().__init__()
        self.capacity, self.live, self.shapes = capacity - _CONTEXT_BYTES, {}, {}
        self.allocated = self.peak = self.pool = self.failures = 0
        self.graph_began_at = None  # what was allocated then

    @property
    def used(self):
        """A graph's tensors lie in the pool, which nothing else can use."""
        outside = self.allocated if self.graph_began_at is None else self.graph_began_at
        return outside + max(self.pool, self.allocated - outside)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        leaves, structure = tree_flatten((args, kwargs or {}))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        if operator.is_view or any(each.is_meta for each in tensors) or str((kwargs or {}).get("device")) == "meta":
            return operator(*args, **kwargs or {})
        result = self.compute(operator, leaves, structure, tensors)
        given = {each.untyped_storage()._cdata for each in tensors}
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.untyped_storage()._cdata not in given:
                self.allocate(tensor.untyped_storage())
        return result

    def compute(self, operator, leaves, structure, tensors):
        args, kwargs = tree_unflatten(leaves, structure)
        is_large = operator is torch.ops.aten.mm.default or any(each.numel() > _SMALL for each in tensors)
        if not is_large and (
            tensors or "device" not in kwargs or math.prod(args[0] if isinstance(args[0], list) else ()) <= _SMALL
        ):
            return operator(*args, **kwargs)
        if operator is torch.ops.aten.index.Tensor and args[1][0].dtype == torch.bool:  # its shape depends on values
            return hollow(
                torch.empty(
                    int(args[1][0].sum()), *args[0].shape[args[1][0].ndim :], dtype=args[0].dtype, device="meta"
                )
            )
        if operator is torch.ops.aten.all.default:  # of `isfinite`
            return torch.tensor(True)
        if operator._schema.is_mutable:
            return kwargs.get("out", args[0]) if operator._schema.returns else None
        key = (
            operator,
            *((each.shape, each.stride(), each.dtype) if isinstance(each, torch.Tensor) else each for each in leaves),
        )
        if key not in self.shapes:
            args, kwargs = tree_map_only(torch.Tensor, as_meta, (args, kwargs))
            self.shapes[key] = operator(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
        return tree_map_only(torch.Tensor, hollow, self.shapes[key])

    def allocate(self, storage):
        if storage._cdata not in self.live:
            self.live[storage._cdata] = storage.nbytes()
            self.allocated += storage.nbytes()
            weakref.finalize(storage, self.free, storage._cdata)
            if self.used > self.capacity:
                self.failures += 1
                raise torch.OutOfMemoryError("CUDA out of memory")
            self.pool = self.used - self.graph_began_at if self.graph_began_at is not None else self.pool
            self.peak = max(self.peak, self.used)

    def free(self, key):
        self.allocated -= self.live.pop(key)


class PoolRecorder:
    """A graph is its work, done again in the pool. The pool lasts as long as this."""

    def __init__(self, memory, tapes):
        self.memory, self.tapes = memory, tapes
        weakref.finalize(self, setattr, memory, "pool", 0)

    def warm_up(self, work):
        work()

    def record(self, work):
        def replay():
            self.memory.graph_began_at = self.memory.allocated
            try:
                work()
            finally:
                self.memory.graph_began_at = None

        self.tapes.append(None)
        replay()  # a capture allocates too
        return replay


@dataclass(frozen=True)
class Hollow(Simulated):
    counter: Memory = field(default=None, compare=False)

    @classmethod
    def of(cls, profile, memory=None):
        """To `cpu:1` a tensor is copied, and so counted, as it is to a GPU."""
        settings = {name: value for name, value in vars(profile).items() if name not in ("tapes", "attention_kernels")}
        memory = memory or profile.memory
        return cls(**settings | {"torch_device": torch.device("cpu", 1), "memory": memory}, counter=Memory(memory))

    def graph_recorder(self):
        return PoolRecorder(self.counter, self.tapes)

    def free_memory(self):
        return int(self.counter.capacity - self.counter.used)

    def peak_memory(self):
        return self.counter.peak

    def reset_peak_memory(self):
        self.counter.peak = 0

    def release_memory(self):

        gc.collect()


def save_sparse(tensors, path, metadata=None):
    """A safetensors file of zeros, which takes no room on the disk."""
    header, end = {"__metadata__": metadata or {"format": "pt"}}, 0
    for name, tensor in tensors.items():
        dtype = {torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32"}[tensor.dtype]
        header[name] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": [end, end := end + tensor.nbytes]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as file:  # noqa: PTH123
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
