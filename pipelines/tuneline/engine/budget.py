"""All the memory planning: how many tokens go through the model at once, and whether activations are recomputed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from tuneline import hardware, launch, processes
from tuneline.errors import UserError

ENOUGH_ON_A_CPU = 2048  # larger passes are no faster there
_FEED_FORWARD_WIDTH = ("intermediate_size", "hidden_dim", "d_ff", "n_inner")


@dataclass(frozen=True)
class Budget:
    tokens: int
    recompute: bool


def find_budget(
    fits: Callable[[Budget], bool], longest: int, step: int, recompute: bool | None, remedies: str
) -> Budget:
    """The largest pass that `fits`, from a whole step's `step` tokens down to the `longest` example alone.

    Splitting a step costs little and recomputing a third more, so recomputing comes last unless the recipe chose.
    """
    for choice in (False, True) if recompute is None else (recompute,):
        tokens = max(step, longest)
        while not (fitting := fits(Budget(tokens, choice))) and tokens > longest:
            tokens = max(longest, tokens * 2 // 3)
        if fitting:
            return Budget(tokens, choice)
    raise UserError(f"even one example of {longest:,} tokens does not fit in memory. What would help: {remedies}.")


def remedies(spec: Any) -> str:
    options = {
        "a lower `max_length`": True,
        "`lora`": spec.lora is None,
        "`quantization: 4bit` with `lora`": spec.quantization != "4bit",
        "`train.activation_checkpointing: true`": spec.train.activation_checkpointing is False,
        "the `fsdp2` launch config on several GPUs": not launch.is_sharded(),
    }
    return "; ".join(option for option, applies in options.items() if applies)


def activation_bytes(config: Any, budget: Budget, longest: int, precision: str) -> int:
    """An estimate of what one pass keeps for its backward pass."""
    config = config.get_text_config()
    width, layers = config.hidden_size, config.num_hidden_layers
    inner = next(filter(None, (getattr(config, name, None) for name in _FEED_FORWARD_WIDTH)), 4 * width)
    scores = 0 if hardware.device().type == "cuda" else 2 * config.num_attention_heads * longest
    number = 4 if precision == "fp32" else 2
    layer = (14 * width + 3 * inner + scores) * number
    logits = min(budget.tokens * config.vocab_size, 2**27) * number
    return budget.tokens * (layer + layers * 4 * width if budget.recompute else layers * layer) + logits


def estimate_fits(model: Any, longest: int, precision: str) -> Callable[[Budget], bool]:
    """For where it cannot be tried: the CPU and MPS, which end the process, and sharded runs, which would hang."""
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    if hardware.device().type == "cuda":
        free = 0.7 * torch.cuda.mem_get_info()[1] - (16 * trained + model.get_memory_footprint()) / processes.count()
    else:
        free = 0.9 * psutil.virtual_memory().available / launch.processes_here()
        free -= 14 * trained  # gradients, Adam's two moments and a bf16 copy

    def fits(budget: Budget) -> bool:
        small = budget.tokens <= max(longest, ENOUGH_ON_A_CPU) or hardware.device().type != "cpu"
        return small and activation_bytes(model.config, budget, longest, precision) <= free

    return fits


def probe_fits(model: Any, attempt: Callable[[int], None]) -> Callable[[Budget], bool]:
    """For CUDA: run the worst pass of that size, with room held for what training will add."""
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)

    def beside_reserve(tokens: int) -> None:
        """The reserve is Adam's two moments, and a tenth of what is free for fragmentation and graphs."""
        _reserve = torch.empty(8 * trained + _free_bytes() // 10, dtype=torch.uint8, device="cuda")
        for _ in range(2):  # the second pass has the first one's gradients to live with
            attempt(tokens)

    def fits(budget: Budget) -> bool:
        set_recompute(model, budget.recompute)
        try:
            beside_reserve(budget.tokens)
            return True
        except torch.OutOfMemoryError:
            return False
        finally:
            model.zero_grad()
            hardware.release_memory()

    return fits


def _free_bytes() -> int:
    free, total = torch.cuda.mem_get_info()
    return max(0, min(free, int(total * torch.cuda.get_per_process_memory_fraction()) - torch.cuda.memory_reserved()))


def set_recompute(model: Any, on: bool) -> None:
    if on:
        model.activation_checkpointing_enable({"use_reentrant": False})
    elif model.is_activation_checkpointing:
        model.activation_checkpointing_disable()
