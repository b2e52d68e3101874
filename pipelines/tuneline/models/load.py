"""Weights into memory. What is trained is fp32; half precision is for autocast and for frozen weights."""

import os
import re
import warnings
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError, safe_open
from torch import nn
from transformers.pytorch_utils import Conv1D
lazy from peft import PeftConfig, PeftModel

from tuneline.devices import launch
from tuneline.devices.device import DTYPES, current_device
from tuneline.devices.streaming import stream_blocks
from tuneline.errors import UserError, blame
from tuneline.models.describe import (
    Head,
    adapter_shapes,
    auto_class,
    head_of,
    load_config,
    load_tokenizer,
    model_labels,
)
from tuneline.models.locate import ADAPTER_CONFIG, ModelRef
from tuneline.models.quantize import import_bitsandbytes, keep_trainable, quantization_config
from tuneline.models.tokens import resize

EARLIER = "earlier"  # peft's name for an adapter that was loaded, beside the "default" one that is trained
TOKEN_IDS, TOKEN_ROWS = "trainable_token_indices", ".token_adapter.trainable_tokens_delta"  # in its settings and file
_WHOLE_EMBEDDINGS = re.compile(
    r"\.(embed_tokens|wte|word_embeddings|embed_in|embed_out|shared|lm_head)(\.token_adapter)?(\.base_layer)?\.weight$"
)
_ADAPTED_TOKENS = ("eos_token_id", "pad_token_id", "decoder_start_token_id", "forced_bos_token_id")
_PURPOSES = {
    "causal": "continuing text",
    "masked": "filling masks",
    "sequence": "classifying texts",
    "token": "tagging words",
    "seq2seq": "translating or summarizing",
    "bare": "giving vectors",
}


def build(config: Any, head: Head, labels: Sequence[str] = (), trust_remote_code: bool = False) -> Any:
    """A model with newly drawn weights; under `torch.device("meta")`, just its shapes."""
    if type(config) not in auto_class(config, head)._model_mapping and not trust_remote_code:
        raise UserError(f"a {config.model_type} model has no head for {_PURPOSES[head]}")
    with blame("the model cannot be built", ValueError, RuntimeError, StrictDataclassError):
        model = auto_class(config, head).from_config(
            _with_labels(config, labels), dtype=torch.float32, trust_remote_code=trust_remote_code
        )
    if head == "causal" and _attends_both_ways(model):
        raise UserError(f"this {config.model_type} model is not causal: it would see what it is to predict")
    return model


def _attends_both_ways(model: Any) -> bool:
    """As far as can be told without weights. XLM, XLNet, CPM-Ant and ProphetNet do not say so in their layers."""
    config, directions = model.config, {module.is_causal for module in model.modules() if hasattr(module, "is_causal")}
    by_config = getattr(config, "causal", None) is False or getattr(config, "attn_type", None) == "bi"
    return directions == {False} or by_config or config.model_type in ("cpmant", "prophetnet")


def skeleton(config: Any, head: Head, labels: Sequence[str] = (), trust_remote_code: bool = False) -> Any:
    with torch.device("meta"):
        return build(config, head, labels, trust_remote_code)


def _with_labels(config: Any, labels: Sequence[str]) -> Any:
    config = deepcopy(config)
    if labels:
        config.id2label = dict(enumerate(labels))
        config.label2id = {label: index for index, label in enumerate(labels)}
        config.problem_type = "regression" if len(labels) == 1 else "single_label_classification"
    return config


def head_modules(model: Any) -> list[str]:
    """The names of the modules on top of the backbone that have weights."""
    inner = getattr(model.base_model, "pooler", None)
    if model.base_model is model and model.get_output_embeddings() is None:
        return ["pooler"]
    backbone = (model.base_model, *(getattr(model, name, None) for name in ("encoder", "decoder", "shared")))
    outside = {name: child for name, child in model.named_children() if child not in backbone}
    embeddings = model.get_input_embeddings()  # Llama 4 names no backbone
    tops = [name for name, child in outside.items() if list(child.parameters()) and embeddings not in child.modules()]
    return tops + (["pooler"] if inner is not None else [])


def load_weights(
    model_ref: ModelRef,
    head: Head,
    dtype: Any,
    quantization: str | None = None,
    labels: Sequence[str] = (),
    new_head: bool = False,
    spread: bool = False,
) -> Any:
    """A full model, or an adapter's base. Unless `new_head` allows it, a head that the files lack is refused."""
    config, adapter = load_config(model_ref), model_ref if model_ref.base() else None
    model_ref = model_ref.base() or model_ref
    options: dict[str, Any] = {"config": _with_labels(config, labels), "dtype": dtype, "use_kernels": False}
    heads = head_modules(skeleton(config, head, labels, model_ref.trust_remote_code))
    if quantization:
        options |= {
            "quantization_config": quantization_config(quantization, dtype, heads),
            "dtype": dtype
            if dtype == torch.float32
            else config.dtype,  # so that it is the stored values that are rounded
            "device_map": {"": current_device().torch_device},
        }
    if (
        spread and current_device().spreads_models and not launch.uses_fsdp2()
    ):  # over every GPU, and what is left over on the CPU
        options["device_map"] = "auto"
    # For a model with only `.bin` weights, transformers would ask the Hub for a conversion and download them again.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    with blame(model_ref.name, OSError, SafetensorError):
        model, report = auto_class(config, head).from_pretrained(
            model_ref.name, ignore_mismatched_sizes=True, output_loading_info=True, **model_ref.options, **options
        )
    for weight in model.parameters() if options["dtype"] != dtype else ():
        weight.data = weight.data.to(dtype if weight.dtype == config.dtype else None)
    drawn = sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])})
    in_head = [key for key in drawn if set(heads) & set(key.split(".")[:2])]
    if len(in_head) < len(drawn):
        raise UserError(
            f"{model_ref.name} lacks weights that its config calls for, such as {min({*drawn} - {*in_head})}"
        )
    if in_head and not new_head and head != "bare":
        raise UserError(f"{model_ref.name} has no trained head for {_PURPOSES[head]}")
    if labels and list(labels) != model_labels(config):
        _redraw_outputs(model, len(labels))
    if adapter:
        resize_for(model, adapter)
    keep_trainable(model)
    return model


def rows_of_adapter(adapter: ModelRef, base_rows: int) -> int:
    """How many tokens it needs its base to have. One that was trained with added tokens holds their rows."""
    shapes = adapter_shapes(adapter)
    whole = [shape[0] for name, shape in shapes.items() if _WHOLE_EMBEDDINGS.search(name)]
    listed = adapter.read(ADAPTER_CONFIG).get(TOKEN_IDS) or []
    ids = [token for tokens in listed.values() for token in tokens] if isinstance(listed, dict) else listed
    if not whole and max(ids, default=0) >= base_rows:
        return max(len(load_tokenizer(adapter)), max(ids) + 1)
    return max(whole, default=base_rows)


def resize_for(model: Any, adapter: ModelRef) -> None:
    rows = rows_of_adapter(adapter, before := len(model.get_input_embeddings().weight))
    if rows < before:  # people cut a base's spare rows off when they resize it to their tokenizer
        model.resize_token_embeddings(rows)
    resize(model, rows)


def learned_rows(adapter: ModelRef) -> dict[str, list[int]]:
    """For an adapter of ours, by module, the tokens whose rows it holds."""
    return (adapter.read(ADAPTER_CONFIG) or {}).get(TOKEN_IDS) or {} if adapter.metadata else {}


def output_layer(model: Any, count: int) -> tuple[str, nn.Linear]:
    """The last layer of a head with so many outputs, and its name. With LoRA, that is the copy which is trained."""
    layers = (each for each in model.named_modules() if isinstance(each[1], nn.Linear))
    return [each for each in layers if each[1].out_features == count][-1]


def _redraw_outputs(model: Any, count: int) -> None:
    """A head trained on other labels must not be kept just because there were as many."""
    _, output = output_layer(model, count)
    nn.init.normal_(output.weight, std=getattr(model.config, "initializer_range", 0.02))
    if output.bias is not None:
        nn.init.zeros_(output.bias)


def load_frozen(
    model_ref: ModelRef,
    head: Head,
    precision: str,
    quantization: str | None = None,
    labels: Sequence[str] = (),
    spread: bool = False,
) -> Any:
    """A model for inference or to put LoRA on, with its adapter attached if it is one. `labels` allow a new head."""
    base = model_ref.base()
    recorded = model_ref.metadata.get("quantization") if base else None
    if recorded and quantization and recorded != quantization:
        raise UserError(f"{model_ref.name} was trained on a {recorded} base, so it cannot run on a {quantization} one")
    is_stored_in_half = load_config(model_ref).dtype in (torch.float16, torch.bfloat16)
    dtype = DTYPES[precision] if is_stored_in_half else torch.float32
    adapter_has_head = base is not None and head in ("sequence", "token") and head == head_of(model_ref)
    model = load_weights(
        model_ref, head, dtype, recorded or quantization, labels, bool(labels) or adapter_has_head, spread
    )
    return attach(model, model_ref) if base else model


def attach(model: Any, adapter: ModelRef, **options: Any) -> Any:
    """Learned rows are written into the base, where they cost nothing. With a `config` option, peft wraps them."""
    import_bitsandbytes()
    if settings := adapter.read("generation_config.json"):
        model.generation_config.update(**{name: settings[name] for name in _ADAPTED_TOKENS if name in settings})
    with blame(adapter.name, OSError, ValueError, RuntimeError, SafetensorError, Warning), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")
        warnings.filterwarnings("error", "Found missing adapter keys")  # peft would go on with those left at zero
        if "config" not in options and (learned := learned_rows(adapter)):
            options["config"] = PeftConfig.from_pretrained(adapter.name, revision=adapter.revision)
            options["config"].trainable_token_indices = None
            warnings.filterwarnings("ignore", "Found unexpected adapter keys")
            file = safe_open(adapter.file("adapter_model.safetensors"), "pt")
            for path, ids in learned.items():
                matrix = model.get_submodule(path).weight.data
                matrix[ids] = file.get_tensor(f"base_model.model.{path}{TOKEN_ROWS}").to(matrix)
        return PeftModel.from_pretrained(
            model, adapter.name, EARLIER, revision=adapter.revision, torch_device="cpu", **options
        )


def without_adapter(model: Any) -> Any:
    """The transformers model inside a PEFT model. The adapter's layers are still in it."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _again_in_fp32(layer: Any, inputs: tuple[torch.Tensor, ...], _: Any) -> torch.Tensor:
    with torch.autocast(inputs[0].device.type, enabled=False):
        return nn.functional.linear(
            inputs[0].float(), layer.weight.float(), None if layer.bias is None else layer.bias.float()
        )


def halve_frozen_layers(model: Any, precision: str, output: nn.Module | None = None) -> None:
    """Round frozen linear layers but the `output` once, to what autocast would round them to on every call."""
    output = output or model.get_output_embeddings()
    spared = set(output.modules()) if output else set()
    for name, module in model.named_modules():
        plain = type(module) in (nn.Linear, Conv1D) and module not in spared and EARLIER not in name.split(".")
        if plain and not any(weight.requires_grad for weight in module.parameters()):
            module.to(DTYPES[precision])


def place(model: Any) -> Any:
    """Under FSDP2 its blocks wait on the host until they are sharded."""
    if launch.uses_fsdp2():
        stream_blocks(model)
        return model
    placed = getattr(model, "is_quantized", False) or getattr(model, "hf_device_map", None)
    return model if placed else model.to(current_device().torch_device)


def load_for_inference(
    model_ref: ModelRef, head: Head, precision: str, quantization: str | None = None, spread: bool = False
) -> Any:
    with current_device().fork_rng():  # peft draws an adapter's weights before it loads them
        model = load_frozen(model_ref, head, precision, quantization, spread=spread)
    exact = output_layer(model, 1)[1] if head == "sequence" and model.config.num_labels == 1 else None
    if exact is not None:  # half precision would give a year or a price to two digits
        exact.register_forward_hook(_again_in_fp32)
    halve_frozen_layers(model, precision, exact)
    return place(model.requires_grad_(False)).eval()
