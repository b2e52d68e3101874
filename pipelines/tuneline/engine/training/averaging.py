"""Data parallelism with one exchange a step, after its last micro-batch.

DDP exchanges during the backward pass, so a process can neither replay that as a graph nor redo it on its own.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from tuneline.devices import processes
from tuneline.engine.batching import group_packed


def broadcast_weights(weights: Sequence[Tensor]) -> None:
    """Start every process from the first one's."""
    for weight in weights:
        dist.broadcast(weight.detach(), 0)


def average_gradients(weights: Sequence[Tensor], bucket_bytes: int) -> None:
    """A weight that no process has reached keeps None for a gradient."""
    reached = processes.largest([weight.grad is not None for weight in weights])
    gradients = []
    for weight, anywhere in zip(weights, reached, strict=True):
        if anywhere:
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            gradients.append(weight.grad)
    for indices in group_packed(range(len(gradients)), [each.nbytes for each in gradients], bucket_bytes):
        bucket = [gradients[index] for index in indices]
        if len(bucket) == 1 and bucket[0].is_contiguous():
            dist.all_reduce(bucket[0].div_(processes.count()))
            continue
        flat = torch.cat([gradient.flatten() for gradient in bucket]).div_(processes.count())
        dist.all_reduce(flat)
        for gradient, mean in zip(bucket, flat.split([each.numel() for each in bucket]), strict=True):
            gradient.copy_(mean.view_as(gradient))
