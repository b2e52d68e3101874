"""Adding an adapter into its base, a layer at a time, so that a large model is never whole in fp32, or in memory."""

import shutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
lazy from peft.tuners.lora import ParamWrapper
lazy from peft.tuners.tuners_utils import BaseTunerLayer

from tuneline.data.sources.splits import TRAINED_ROWS
from tuneline.devices import allocator
from tuneline.devices.device import current_device
from tuneline.devices.streaming import blocks, stream_blocks
from tuneline.models.describe import Head, head_of, load_config, load_tokenizer
from tuneline.models.load import attach, head_modules, load_weights, skeleton, without_adapter
from tuneline.models.locate import ModelRef, write_metadata
from tuneline.models.quantize import quantized_layer_names, round_trip
from tuneline.models.save import save_in_parts
from tuneline.models.towers import copy_processor
from tuneline.patching import patch_attrs

Rounded = dict[str, Callable[[Tensor], Tensor]]  # by layer, from its stored weight to the one that it computed with


def rounded_layers(model_ref: ModelRef, head: Head, quantization: str | None) -> Rounded:
    """An adapter that was trained on a quantized base corrects those rounded weights, not the stored ones."""
    if quantization is None:
        return {}
    config = load_config(model_ref)
    model = skeleton(config, head, (), model_ref.trust_remote_code)
    transposed = {name for name, layer in model.named_modules() if isinstance(layer, Conv1D)}

    def rounded(is_transposed: bool, weight: Tensor) -> Tensor:
        weight = weight.detach().to(config.dtype or weight.dtype)
        return round_trip(weight.T, quantization).T.contiguous() if is_transposed else round_trip(weight, quantization)

    names = quantized_layer_names(model, quantization, head_modules(model))
    return {name: partial(rounded, name in transposed) for name in names}


def merge_adapter(adapted: Any, rounded: Rounded) -> Any:
    """The plain model inside a PEFT model, with the adapter added in fp32."""
    model, merges = _unwrapped(adapted, rounded)
    for _, merge in merges:
        merge()
    _untie_if_changed(model)
    return model.requires_grad_(True)


def _unwrapped(adapted: Any, rounded: Rounded) -> tuple[Any, list[tuple[str, Callable[[], None]]]]:
    """The plain model, not yet changed; and for each layer that must change, its name and the function that does it."""
    modules = list(adapted.get_base_model().named_modules())
    merges: list[tuple[str, Callable[[], None]]] = []
    for name, module in modules:
        if isinstance(module, ParamWrapper):
            merges.append((name, partial(_merge_parameter, module)))
        elif isinstance(module, BaseTunerLayer) or name in rounded:
            merges.append((name, partial(_merge_layer, module, rounded.get(name))))
    later = [(module, "merge", lambda *_, **__: None) for _, module in modules if isinstance(module, BaseTunerLayer)]
    with patch_attrs(later), warnings.catch_warnings(action="ignore"):  # about tied weights, which we see to
        return adapted.merge_and_unload(), merges  # `unload` would drop whole modules that were trained, such as a head


def _merge_layer(module: Any, rounded: Callable[[Tensor], Tensor] | None) -> None:
    layer = _base_layer(module)
    stored = layer.weight
    layer.weight = nn.Parameter(rounded(stored).cpu() if rounded else stored.detach().to(torch.float32, copy=True))
    if layer is not module:
        module.merge()
    layer.to(stored.dtype)


def _base_layer(module: Any) -> Any:
    return module.get_base_layer() if isinstance(module, BaseTunerLayer) else module


def _merge_parameter(wrapper: Any) -> None:
    """Experts and routers are bare parameters, which are never quantized."""
    weight = wrapper.get_param()
    dtype, weight.data = weight.dtype, weight.data.to(torch.float32, copy=True)
    wrapper.merge()
    weight.data = weight.data.to(dtype)


def _untie_if_changed(model: Any) -> None:
    """An adapter on one of two tied matrices makes them differ; loading must not tie them again."""
    output = model.get_output_embeddings()
    if output is not None and output.weight is not model.get_input_embeddings().weight:
        model.config.tie_word_embeddings = False


def _on_its_base(adapter: ModelRef, dtype: Any) -> tuple[Any, Rounded]:
    """On the CPU, with a base that is not quantized."""
    head = head_of(adapter)
    base = load_weights(adapter, head, dtype, new_head=head in ("sequence", "token"))  # the adapter brings that head
    return attach(base, adapter), rounded_layers(adapter, head, adapter.metadata.get("quantization"))


def load_merged(model_ref: ModelRef, head: Head, dtype: Any, labels: Sequence[str] = (), new_head: bool = False) -> Any:
    """Any model as a plain one on the CPU. An adapter is added in, and its head exchanged if another is wanted."""
    if model_ref.base() is None:
        return load_weights(model_ref, head, dtype, labels=labels, new_head=new_head)
    merged = merge_adapter(*_on_its_base(model_ref, dtype))
    if head == head_of(model_ref) and not labels:
        return merged
    model = load_weights(model_ref, head, dtype, labels=labels, new_head=new_head)
    model.base_model.load_state_dict(merged.base_model.state_dict(), strict=False)
    return model


def load_for_one_pass(model_ref: ModelRef, head: Head, widen: bool = False) -> Any:
    """A model or an adapter of which one block at a time is in memory: in its stored dtype, or to `widen` in fp32."""
    model, rounded = (
        _on_its_base(model_ref, "auto") if model_ref.base() else (load_weights(model_ref, head, "auto"), {})
    )
    layers = without_adapter(model)
    by_weight = {_base_layer(layers.get_submodule(name)).weight: function for name, function in rounded.items()}

    def fetch(weight: nn.Parameter) -> Tensor:
        values = by_weight[weight](weight) if weight in by_weight else weight.data
        return values.to(current_device().torch_device, torch.float32 if widen else weight.dtype)

    stream_blocks(model, fetch, once=True)
    return model.eval()


def save_merged(adapter: ModelRef, folder: Path, dtype: torch.dtype | None = None) -> None:
    """A whole model folder, by default in the base's stored dtype."""
    stored = load_config(adapter).dtype or torch.float32
    dtype = dtype or stored
    # Loading in the wider of the two dtypes keeps the sum from being rounded twice.
    model, merges = _unwrapped(*_on_its_base(adapter, max(stored, dtype, key=lambda option: option.itemsize)))
    save_in_parts(model, folder, _merged_parts(model, merges), dtype)
    copy_processor(adapter, folder)
    load_tokenizer(adapter).save_pretrained(folder)
    if trained_rows := adapter.local_file(TRAINED_ROWS):
        shutil.copy(trained_rows, folder)
    kept = {key: adapter.metadata[key] for key in ("start", "scoring", "columns") if key in adapter.metadata}
    write_metadata(folder, None, head=head_of(adapter), **kept)


def _merged_parts(model: Any, merges: list[tuple[str, Callable[[], None]]]) -> Iterator[list[str]]:
    """Merges what is outside the blocks, and then each block. After each it yields the names of those weights."""
    prefixes = [f"{name}." for name in blocks(model)]

    def part_of(name: str) -> str:
        return next((prefix for prefix in prefixes if f"{name}.".startswith(prefix)), "")

    for part in ("", *prefixes):
        stored = [weight.data for name, weight in model.named_parameters() if part_of(name) == part]
        for name, merge in merges:
            if part_of(name) == part:
                merge()
        _untie_if_changed(model)
        for weight in stored:
            allocator.page_out(weight.data_ptr(), weight.nbytes)
        del stored
        yield [name for name in model.state_dict() if part_of(name) == part]
