"""All the memory planning: how many tokens make a micro-batch, and whether activations are checkpointed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch

from tuneline import integrity, storage
from tuneline.devices import launch, processes
from tuneline.devices.device import DTYPES, current_device, is_out_of_memory
from tuneline.engine.footprint import Sizes
from tuneline.engine.training.checkpoints import Checkpoints
from tuneline.errors import UserError
from tuneline.recipe.trained import Trained

# What an optimizer keeps for each weight, by the first of these words that is in its name. Adam's two moments take 8.
_STATE_BYTES = {"sgd": 0, "adafactor": 0, "4bit": 1, "ademamix_8bit": 3, "8bit": 2, "ademamix": 12}
_STATE_BYTES |= {"lion": 4, "rmsprop": 4, "adagrad": 4}


@dataclass(frozen=True)
class Budget:
    tokens: int  # in a micro-batch; the engines that pad count examples
    activation_checkpointing: bool


@dataclass(frozen=True)
class Budgets:
    """A stage remembers its budget on each kind of hardware, because dropout falls differently on another split."""

    spec: Trained
    checkpoints: Checkpoints

    @property
    def _stem(self) -> str:
        return f"budget-{storage.digest(current_device().describe())[:8]}"

    @property
    def _lowered(self) -> Path:
        return self.checkpoints.folder / f"{self._stem}-lowered-{processes.rank()}.json"

    def chosen_once(self, choose: Callable[[], Budget]) -> Budget:
        return Budget(*self.checkpoints.remember(self._stem, lambda: vars(choose())).values())

    def within(self, budget: Budget) -> Budget:
        """That one, or the least that any process has had to come down to."""
        known = [budget, Budget(budget.tokens, launch.asks_for_activation_checkpointing())]
        if self._lowered.exists() and not integrity.file_damage(self._lowered):
            known.append(Budget(**storage.read_json(self._lowered)))
        return _least(processes.gather(_least(known)))

    def lower(self, budget: Budget, failed: Sequence[int], model: Any) -> Budget | None:
        """After a micro-batch with examples of the sizes `failed` has run out of memory."""
        may_checkpoint = self.spec.train.activation_checkpointing is None and model.supports_gradient_checkpointing
        if len(failed) > 1:
            budget = replace(budget, tokens=sum(failed) * 2 // 3)
        elif may_checkpoint and not budget.activation_checkpointing:
            budget = replace(budget, activation_checkpointing=True)
        else:
            return None
        storage.write_json(self._lowered, vars(budget))
        return budget

    def nothing_fits(self, tokens: int) -> UserError:
        return UserError(f"{_too_long(tokens, remedies(self.spec))} {self.checkpoints.status()}")


def _least(budgets: Sequence[Budget]) -> Budget:
    return Budget(min(each.tokens for each in budgets), any(each.activation_checkpointing for each in budgets))


def choose_budget(
    model: Any, sizes: Sequence[int], attempt: Callable[[int], Any], spec: Trained, precision: str
) -> Budget:
    """One that suits every process. `sizes` are the tokens of a process's heaviest examples, longest first."""
    longest, limit = sizes[0], spec.micro_batch_tokens or sum(sizes)
    probing = current_device().raises_out_of_memory and not launch.is_sharded()
    optim = spec.train.optim
    fits = probe_fits(model, attempt, optim) if probing else estimate_fits(model, longest, precision, optim)
    search = partial(find_budget, fits, longest, min(sum(sizes), limit), spec.train.activation_checkpointing)
    budget = _least(processes.everywhere(partial(search, remedies(spec))))
    if probing:  # which ran whole examples, and says nothing about more tokens than theirs
        current_device().reset_peak_memory()  # it has filled the GPU
        return replace(budget, tokens=max(total for total in accumulate(sizes) if total <= budget.tokens))
    return budget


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
    raise UserError(_too_long(longest, remedies))


def _too_long(tokens: int, remedies: str) -> str:
    return f"even one example of {tokens:,} tokens does not fit in memory. What would help: {remedies}."


def remedies(spec: Trained) -> str:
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
    sizes, number = Sizes.of(config), DTYPES[precision].itemsize
    scores = 0 if current_device().has_attention_kernels else 2 * sizes.heads * longest
    layer = (sizes.activations + scores) * number
    logits = min(budget.tokens * config.get_text_config().vocab_size, 2**27) * number
    kept = layer + sizes.layers * 4 * sizes.width if budget.activation_checkpointing else sizes.layers * layer
    return budget.tokens * kept + logits


def _trained_count(model: Any) -> int:
    return sum(weight.numel() for weight in model.parameters() if weight.requires_grad)


def optimizer_bytes(optim: str) -> int:
    """For each trained weight. On a GPU, torch's optimizers that are not fused also hold a copy while they step."""
    state = next((size for word, size in _STATE_BYTES.items() if word in optim), 8)
    return state + 4 * (optim in ("adamw_torch", "rmsprop", "adagrad") and current_device().raises_out_of_memory)


def estimate_fits(model: Any, longest: int, precision: str, optim: str) -> Callable[[Budget], bool]:
    """For where it cannot be tried: the CPU and MPS, which end the process, and sharded runs, which would hang."""
    device, trained = current_device(), _trained_count(model)
    training = (4 + optimizer_bytes(optim)) * trained  # with the gradients
    if launch.is_sharded():  # the rest of the memory is for the blocks that are gathered, and their gradients
        free = 0.7 * device.total_memory() - (training + model.get_memory_footprint()) / processes.count()
    else:
        free = 0.9 * device.free_memory() - training - 2 * trained  # a bf16 copy

    def fits(budget: Budget) -> bool:
        useful = budget.tokens <= max(longest, device.saturating_tokens or budget.tokens)
        return useful and activation_bytes(model.config, budget, longest, precision) <= free

    return fits


@contextmanager
def reserved(model: Any, optim: str | None, spare: float = 0.0) -> Iterator[None]:
    """Hold the memory that this optimizer will take at its first step, and a `spare` share of what is free."""
    device = current_device()
    state = optimizer_bytes(optim) * _trained_count(model) if optim else 0
    held = [torch.empty(state + int(spare * device.free_memory()), dtype=torch.uint8, device=device.torch_device)]
    try:
        yield
    finally:
        held.clear()


def probe_fits(model: Any, attempt: Callable[[int], Any], optim: str) -> Callable[[Budget], bool]:
    """Run the worst micro-batch of that size, with room held for what training will add."""

    def fits(budget: Budget) -> bool:
        set_activation_checkpointing(model, budget.activation_checkpointing)
        fitting = True
        try:
            with reserved(model, optim, spare=0.1):  # for fragmentation, and the exchange of gradients
                for _ in range(2):  # the second has the first one's gradients to live with
                    attempt(budget.tokens)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            fitting = False
        model.zero_grad()
        current_device().release_memory()
        return fitting

    return fits


def set_activation_checkpointing(model: Any, on: bool) -> None:
    if on and not model.supports_gradient_checkpointing:
        raise UserError("this model does not support `train.activation_checkpointing`")
    if on:
        model.activation_checkpointing_enable({"use_reentrant": False})
    elif model.is_activation_checkpointing:
        model.activation_checkpointing_disable()
