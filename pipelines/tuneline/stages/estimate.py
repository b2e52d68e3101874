"""What a training stage will do and need, worked out from shapes alone."""

from typing import Any

import numpy as np

from tuneline.devices import processes
from tuneline.devices.device import current_device
from tuneline.engine.training.memory import Budget, activation_bytes, optimizer_bytes
from tuneline.engine.training.steps import StepLoader
from tuneline.models.factory import ModelFactory

_RUNTIME_BYTES = 0.75 * 2**30  # Python and the libraries, which on a CPU share the model's memory


def estimate(
    factory: ModelFactory, steps: StepLoader, validates: bool, keeps_start: bool, besides: int
) -> dict[str, Any]:
    """`besides` are the bytes of a teacher and of the models that give rewards."""
    weights = list(factory.skeleton().parameters())
    total = sum(weight.numel() for weight in weights)
    trained = sum(weight.numel() for weight in weights if weight.requires_grad)
    sizes = steps.dataset.num_tokens
    heaviest = [example.num_tokens for example in steps.heaviest_step()]
    longest, device = max(heaviest), current_device()

    tokens = sum(heaviest[: max(1, steps.batch_size // processes.count())])
    tokens = max(longest, min(tokens, factory.spec.micro_batch_tokens or device.saturating_tokens or tokens))
    number = 4 if factory.precision == "fp32" else 2
    frozen = {"4bit": 0.6, "8bit": 1.1}.get(factory.quantization or "", number)
    # A trained weight comes with its gradient, the optimizer's state, and under autocast a rounded copy.
    per_weight = 8 + optimizer_bytes(factory.spec.train.optim) + number % 4 + 4 * keeps_start
    best = 4 * (validates and factory.spec.train.load_best_model_at_end)  # a copy on the host, and in checkpoints
    per_weight += best * device.is_cpu
    fixed = _RUNTIME_BYTES * device.is_cpu + besides + (total - trained) * frozen + trained * per_weight
    chosen = Budget(tokens, bool(factory.spec.train.activation_checkpointing))
    saved = 4 * (trained if factory.saves_adapter else total)
    return {
        "examples": len(sizes),
        "tokens": {
            "total": int(sizes.sum()),
            "median": int(np.median(sizes)),
            "p95": int(np.percentile(sizes, 95)),
            "longest": int(sizes.max()),
        },
        "steps": steps.total,
        "precision": factory.precision,
        "parameters": total,
        "trainable_parameters": trained,
        "memory_bytes": int(fixed + activation_bytes(factory.config, chosen, longest, factory.precision)),
        "least_memory_bytes": int(
            fixed + activation_bytes(factory.config, Budget(longest, True), longest, factory.precision)
        ),
        "disk_bytes": saved + (12 + best) * trained * (factory.spec.train.save_total_limit + 1),
    }
