"""Saving and reloading a stage's model before its first step, so that no failure to do so waits for the last one."""

import shutil
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
lazy from peft.tuners.lora import LoraLayer

from tuneline.devices.device import current_device
from tuneline.errors import UserError, blame
from tuneline.models import load
from tuneline.models.describe import load_config, load_tokenizer
from tuneline.models.factory import ModelFactory
from tuneline.models.locate import ModelRef
from tuneline.models.lora import Weights


def rehearse_saving(model: Any, factory: ModelFactory, save: Callable[[Weights], ModelRef]) -> None:
    """Every weight that is to be trained is saved with another value, and must come back with it.

    An adapter is put on the base's shapes alone, so no second base is in memory.
    """
    trained = {name: weight for name, weight in model.named_parameters(remove_duplicate=False) if weight.requires_grad}
    changed = {name: _changed(weight) for name, weight in trained.items()}
    with current_device().fork_rng(), blame("the result could not be saved and loaded again", ValueError, RuntimeError):
        saved = save(model.state_dict() | changed)
        try:
            load_tokenizer(saved)
            if factory.saves_adapter:
                expected, actual = _lora_updates(model, changed), _lora_updates(_on_shapes_alone(saved, factory))
            else:
                actual = load.load_weights(saved, factory.head, "auto").state_dict()
                expected = {} if factory.spec.lora else changed  # merged, and so under other names
            for name, values in expected.items():
                if name not in actual or not _came_back(actual[name], values):
                    raise UserError(f"{name} would not come back as it was trained")
        finally:
            shutil.rmtree(saved.name, ignore_errors=True)


def _came_back(actual: Tensor, expected: Tensor) -> bool:
    """Not every value need: some models zero the padding token's embedding as they load."""
    return bool(torch.isclose(actual.float(), expected, rtol=1e-3, atol=1e-5).sum() >= 0.99 * expected.numel())


def _changed(weight: Tensor) -> Tensor:
    """By an amount that varies, since LoRA's B starts as all zeros."""
    steps = torch.arange(weight.shape[-1] if weight.ndim else 1) % 7 + 1
    return weight.detach().cpu() + (0.01 * steps).reshape(weight.shape[-1:])


def _on_shapes_alone(adapter: ModelRef, factory: ModelFactory) -> Any:
    base = load.skeleton(load_config(adapter), factory.head, (), adapter.trust_remote_code)
    with torch.device("meta"):
        load.resize_for(base, adapter)
    zeros = {name: torch.zeros(()).expand(weight.shape) for name, weight in base.state_dict().items()}  # no memory
    base.load_state_dict(zeros, assign=True)
    return load.attach(base, adapter, low_cpu_mem_usage=True, config=None)


def _lora_updates(model: Any, weights: Weights | None = None) -> Weights:
    """For each adapted layer, each expert's update applied to a vector of ones. `weights` replace the model's own."""
    values, updates = model.state_dict() | (weights or {}), {}
    for path, layer in model.named_modules():
        if isinstance(layer, LoraLayer) and len(layer.lora_A):
            experts, terms = getattr(layer, "num_experts", 1), []
            for name in layer.lora_A:
                a, b = (values[f"{path}.lora_{side}.{name}.weight"].float().cpu().flatten(1) for side in "AB")
                a, b = a.sum(1).view(experts, -1), b.view(len(b), -1, experts)
                terms.append(layer.scaling[name] * torch.einsum("ore,er->oe", b, a))
            updates[f"{path.replace('.base_layer', '')}.{getattr(layer, 'parameter_name', 'weight')}"] = sum(terms)
    return updates  # type: ignore[return-value]
