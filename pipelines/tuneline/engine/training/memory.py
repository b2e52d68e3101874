"""All the memory planning: how many tokens make a micro-batch, and whether activations are checkpointed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from tuneline.devices import launch, processes
from tuneline.devices.device import current_device
from tuneline.errors import UserError
from tuneline.recipe.schema import Trained

_FEED_FORWARD_WIDTH = ("intermediate_size", "hidden_dim", "d_ff", "n_inner")


@dataclass(frozen=True)
class Budget:
    tokens: int
    activation_checkpointing: bool


def choose_budget(
    model: Any, sizes: Sequence[int], attempt: Callable[[int], None], spec: Trained, precision: str
) -> Budget:
    """One that suits every process. `sizes` are the tokens of a process's heaviest examples, longest first."""
    longest, limit = sizes[0], spec.micro_batch_tokens or sum(sizes)
    if current_device().raises_out_of_memory and not launch.is_sharded():
        fits = probe_fits(model, attempt)
    else:
        fits = estimate_fits(model, longest, precision)
    search = partial(find_budget, fits, longest, min(sum(sizes), limit), spec.train.activation_checkpointing)
    found = processes.everywhere(partial(search, _remedies(spec)))
    return Budget(min(each.tokens for each in found), any(each.activation_checkpointing for each in found))


def find_budget(
    fits: Callable[[Budget], bool], longest: int, step: int, activation_checkpointing: bool | None, remedies: str
) -> Budget:
    """The largest micro-batch that `fits`, from a whole step's `step` tokens down to the `longest` example alone.

    Splitting a step costs little and checkpointing a third more, so checkpointing comes last unless the recipe chose.
    """
    for choice in (False, True) if activation_checkpointing is None else (activation_checkpointing,):
        tokens = max(step, longest)
        while not (fitting := fits(Budget(tokens, choice))) and tokens > longest:
            tokens = max(longest, tokens * 2 // 3)
        if fitting:
            return Budget(tokens, choice)
    raise UserError(f"even one example of {longest:,} tokens does not fit in memory. What would help: {remedies}.")


def _remedies(spec: Trained) -> str:
    options = {
        "a lower `max_length`": True,
        "`lora`": spec.lora is None,
        "`quantization: 4bit` with `lora`": spec.quantization != "4bit",
        "`train.activation_checkpointing: true`": spec.train.activation_checkpointing is False,
        "the `fsdp2` launch config on several GPUs": not launch.is_sharded(),
    }
    return "; ".join(option for option, applies in options.items() if applies)


def activation_bytes(config: Any, budget: Budget, longest: int, precision: str) -> int:
    """An estimate of what one micro-batch keeps for its backward pass."""
    config = config.get_text_config()

    def size(*names: str, default: int) -> int:
        """Some configurations have a value for each layer, and some none."""
        values = (vars(config).get(config.attribute_map.get(name, name)) for name in names)
        return int(np.max(next(filter(None, values), default)))

    width, layers = size("hidden_size", default=1024), size("num_hidden_layers", "num_layers", default=12)
    inner = size(*_FEED_FORWARD_WIDTH, default=4 * width)
    if expert := size("moe_intermediate_size", default=0):
        inner = max(inner, (expert + width) * size("num_experts_per_tok", default=2))
    scores = 0 if current_device().has_flash_attention else 2 * size("num_attention_heads", default=0) * longest
    number = 4 if precision == "fp32" else 2
    layer = (14 * width + 3 * inner + scores) * number
    logits = min(budget.tokens * config.vocab_size, 2**27) * number
    return budget.tokens * (layer + layers * 4 * width if budget.activation_checkpointing else layers * layer) + logits


def _trained_count(model: Any) -> int:
    return sum(weight.numel() for weight in model.parameters() if weight.requires_grad)


def estimate_fits(model: Any, longest: int, precision: str) -> Callable[[Budget], bool]:
    """For where it cannot be tried: the CPU and MPS, which end the process, and sharded runs, which would hang."""
    device, trained = current_device(), _trained_count(model)
    if launch.is_sharded():
        free = 0.7 * device.total_memory() - (16 * trained + model.get_memory_footprint()) / processes.count()
    else:
        free = 0.9 * device.free_memory() - 14 * trained  # gradients, Adam's two moments and a bf16 copy

    def fits(budget: Budget) -> bool:
        useful = budget.tokens <= max(longest, device.saturating_tokens or budget.tokens)
        return useful and activation_bytes(model.config, budget, longest, precision) <= free

    return fits


def probe_fits(model: Any, attempt: Callable[[int], None]) -> Callable[[Budget], bool]:
    """Run the worst micro-batch of that size, with room held for what training will add."""
    device = current_device()

    def beside_reserve(tokens: int) -> None:
        """The reserve is Adam's two moments, and a tenth of what is free for fragmentation and graphs."""
        size = 8 * _trained_count(model) + device.free_memory() // 10
        _reserve = torch.empty(size, dtype=torch.uint8, device=device.torch_device)
        for _ in range(2):  # the second has the first one's gradients to live with
            attempt(tokens)

    def fits(budget: Budget) -> bool:
        set_activation_checkpointing(model, budget.activation_checkpointing)
        try:
            beside_reserve(budget.tokens)
            return True
        except torch.OutOfMemoryError:
            return False
        finally:
            model.zero_grad()
            device.release_memory()

    return fits


def set_activation_checkpointing(model: Any, on: bool) -> None:
    if on and not model.supports_gradient_checkpointing:
        raise UserError("this model does not support `train.activation_checkpointing`")
    if on:
        model.activation_checkpointing_enable({"use_reentrant": False})
    elif model.is_activation_checkpointing:
        model.activation_checkpointing_disable()
