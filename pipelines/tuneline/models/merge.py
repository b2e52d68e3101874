"""Adding an adapter into its base, a layer at a time, so that a 7B model is never whole in fp32."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D
lazy from peft.tuners.lora import ParamWrapper
lazy from peft.tuners.tuners_utils import BaseTunerLayer

from tuneline.models.describe import Head, head_of, load_config, load_tokenizer
from tuneline.models.load import attach, load_weights
from tuneline.models.locate import ModelRef, write_metadata
from tuneline.models.quantize import dequantized
from tuneline.models.save import save_model
from tuneline.models.towers import copy_processor


def merge_adapter(adapted: Any, quantized: Any = None) -> Any:
    """The plain model inside a PEFT model, with the adapter added in fp32.

    An adapter trained on a quantized base corrects those rounded weights, not the stored ones. `quantized` is that
    base, whose layers take the place of the stored ones, and it is used up.
    """
    for name, module in list(adapted.get_base_model().named_modules()):
        if isinstance(module, ParamWrapper):
            _merge_parameter(module)
            continue
        layer = module.get_base_layer() if isinstance(module, BaseTunerLayer) else module
        twin = _twin(quantized, name)
        rounded = None if twin is None else dequantized(twin)
        rounded = None if rounded is None else rounded.cpu()
        if rounded is None and layer is module:
            continue
        dtype = layer.weight.dtype
        if rounded is None:
            layer.weight = torch.nn.Parameter(layer.weight.to(torch.float32, copy=True))
        else:
            layer.weight = torch.nn.Parameter(rounded.T.contiguous() if isinstance(layer, Conv1D) else rounded)
            twin.weight = None
        if layer is not module:
            module.merge()
        layer.to(dtype)
    with warnings.catch_warnings(action="ignore"):  # that the layers are merged already
        model = adapted.merge_and_unload()  # `unload` would drop the whole modules that were trained, such as a head
    _untie_if_changed(model)
    return model.requires_grad_(True)


def _merge_parameter(wrapper: Any) -> None:
    """Experts and routers are bare parameters, which are never quantized."""
    weight = wrapper.get_param()
    dtype, weight.data = weight.dtype, weight.data.to(torch.float32, copy=True)
    wrapper.merge()
    weight.data = weight.data.to(dtype)


def _twin(quantized: Any, name: str) -> Any:
    try:
        return quantized.get_submodule(name)
    except AttributeError:  # there is no quantized model, or the name is one of the adapter's own
        return None


def _untie_if_changed(model: Any) -> None:
    """An adapter on one of two tied matrices makes them differ; loading must not tie them again."""
    output = model.get_output_embeddings()
    if output is not None and output.weight is not model.get_input_embeddings().weight:
        model.config.tie_word_embeddings = False


def load_merged(model_ref: ModelRef, head: Head, dtype: Any, labels: Sequence[str] = (), new_head: bool = False) -> Any:
    """Any model as a plain one on the CPU. An adapter is added in, and its head exchanged if another is wanted."""
    if model_ref.base() is None:
        return load_weights(model_ref, head, dtype, labels=labels, new_head=new_head)
    own_head, quantization = head_of(model_ref), model_ref.metadata.get("quantization")
    classifier = own_head in ("sequence", "token")  # the adapter brings that head with it
    quantized = load_weights(model_ref, own_head, "auto", quantization, new_head=classifier) if quantization else None
    merged = merge_adapter(attach(load_weights(model_ref, own_head, dtype, new_head=classifier), model_ref), quantized)
    if head == own_head and not labels:
        return merged
    model = load_weights(model_ref, head, dtype, labels=labels, new_head=new_head)
    model.base_model.load_state_dict(merged.base_model.state_dict(), strict=False)
    return model


def save_merged(adapter: ModelRef, folder: Path, dtype: torch.dtype | None = None) -> None:
    """A whole model folder, by default in the base's stored dtype."""
    head, stored = head_of(adapter), load_config(adapter).dtype or torch.float32
    dtype = dtype or stored
    # Loading in the wider of the two dtypes keeps the sum from being rounded twice.
    model = load_merged(adapter, head, max(dtype, stored, key=lambda option: option.itemsize))
    save_model(model.to(dtype), folder, max_shard_size="2GB")
    copy_processor(adapter, folder)
    load_tokenizer(adapter).save_pretrained(folder)
    write_metadata(
        folder,
        None,
        head=head,
        **{key: adapter.metadata[key] for key in ("start", "scoring", "columns") if key in adapter.metadata},
    )
