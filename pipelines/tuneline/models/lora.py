"""Putting LoRA on a model, and saving it together with an earlier adapter as one."""

import re
import warnings
from collections.abc import Collection
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
lazy from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
lazy from peft.tuners.lora import LoraLayer, ParamWrapper

from tuneline.errors import UserError, blame
from tuneline.models.describe import TASK_TYPES, Head, adapter_shapes
from tuneline.models.load import EARLIER, TOKEN_IDS, TOKEN_ROWS, head_modules, learned_rows, without_adapter
from tuneline.models.locate import ADAPTER_CONFIG, ModelRef
from tuneline.models.quantize import import_bitsandbytes
from tuneline.models.save import save_generation_config
from tuneline.models.tokens import embedding_modules, without_token_adapter
from tuneline.models.towers import tower_names
from tuneline.patching import patch_attr
from tuneline.recipe.sections import Lora

Weights = dict[str, torch.Tensor]
_BEYOND_PLAIN_LORA = (
    *("peft_type", "use_dora", "bias", "lora_bias"),
    *("modules_to_save", TOKEN_IDS, "save_embedding_layers"),
)
# Linear layers that `all-linear` leaves out, by model type.
_NOT_ADAPTABLE = {
    # Their kernels read that layer's weight and would miss an adapter on it, so peft refuses one.
    **dict.fromkeys(("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"), r".*\.out_proj"),
    # peft takes these names for those of an older format, and could not load the adapter again.
    **dict.fromkeys(("inkling2_text", "inkling2_loop_text"), r".*\.sconv\..*"),
    "laguna": r".*\.shared_experts\..*",
    # Subclasses of nn.Linear that compute something else.
    "deepseek_v4": r".*\.o_a_proj",
    **dict.fromkeys(("phimoe", "llama4_text"), r".*\.router"),
}


def adapter_settings(model_ref: ModelRef) -> dict[str, Any] | None:
    """None for a full model. peft saves resized embeddings beside an adapter without saying so in its settings."""
    if (settings := model_ref.read(ADAPTER_CONFIG)) is None:
        return None
    others = [name for name in adapter_shapes(model_ref) if "lora_" not in name and not name.endswith(TOKEN_ROWS)]
    return settings | {"save_embedding_layers": bool(others)} | ({TOKEN_IDS: None} if learned_rows(model_ref) else {})


def check_stackable(*adapters: dict[str, Any]) -> None:
    """Two plain LoRA updates are exactly one of the summed rank. Nothing else that an adapter may hold adds up so."""
    for settings in adapters:
        for key in _BEYOND_PLAIN_LORA:
            if settings.get(key) and settings[key] not in ("none", "LORA"):
                raise UserError(f"LoRA after LoRA cannot be one adapter with `{key}`; put a `merge` stage between")


def add_lora(model: Any, lora: Lora, head: Head, token_ids: list[int]) -> Any:
    """A new trainable adapter, with the rows of `token_ids`. An earlier one stays active and frozen beneath it."""
    import_bitsandbytes()
    settings = lora.model_dump()
    if head in ("sequence", "token"):
        settings["modules_to_save"] = [*(lora.modules_to_save or []), *head_modules(model)]
    settings["exclude_modules"] = _excluded(without_adapter(model), lora, head)
    if token_ids:
        whole = tuple(settings["modules_to_save"] or ())
        paths = [path for path in embedding_modules(without_adapter(model)) if not path.endswith(whole)]
        settings[TOKEN_IDS] = dict.fromkeys(paths, token_ids) or None
    if lora.target_modules is None and model.config.model_type == "tuneline":
        settings["target_modules"] = "all-linear"
    config = LoraConfig(task_type=TASK_TYPES.get(head), **settings)
    with blame("lora", ValueError), warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", "fan_in_fan_out|Already found a `peft_config`|You have passed exclude_modules"
        )
        if not isinstance(model, PeftModel):
            return _with_whole_output_layer(get_peft_model(model, config))
        # By model type, peft takes a name that matches no plain linear layer for that of an expert, and the earlier
        # adapter's layers are no longer plain. So the names are resolved on a model without one.
        with torch.device("meta"):
            plain = type(without_adapter(model))(deepcopy(model.config))
            config = get_peft_model(plain, config).peft_config["default"]
        with patch_attr(model.config, "model_type", ""):
            model.add_adapter("default", config)
    activate(model, [name for name, _ in model.named_parameters() if "default" in name.split(".")])
    return _with_whole_output_layer(model)


def _with_whole_output_layer(model: Any) -> Any:
    """peft's wrapper for trainable tokens has only a `weight`. Our fused head and TRL's read these too."""
    wrapper = model.get_output_embeddings()
    if (layer := without_token_adapter(wrapper)) is not wrapper:
        vars(wrapper).update(bias=layer.bias, out_features=layer.out_features)
    return model


def _excluded(model: Any, lora: Lora, head: Head) -> str | list[str] | None:
    """The recipe's own exclusions, other towers than the language model, and what `all-linear` should not mean."""
    patterns = [rf"{re.escape(name)}(\..*)?" for name in tower_names(model)]
    if lora.target_modules == "all-linear":
        if head not in ("sequence", "token") and not lora.exclude_modules:
            patterns += [rf"{re.escape(name)}(\..*)?" for name in head_modules(model)]
        if pattern := _NOT_ADAPTABLE.get(model.config.get_text_config().model_type):
            patterns.append(pattern)
    if not patterns:
        return lora.exclude_modules
    own = lora.exclude_modules or []
    return "|".join(patterns + ([own] if isinstance(own, str) else [rf"(.*\.)?{re.escape(name)}" for name in own]))


def activate(model: Any, trained: Collection[str]) -> None:
    """Make all of a model's adapters count, and only the weights named in `trained` learn."""
    model.set_adapter("default")
    model.base_model.set_adapter(list(model.peft_config))
    for name, weight in model.named_parameters():
        weight.requires_grad_(name in trained)


def save_adapter(model: Any, weights: Weights, start: ModelRef, folder: Path) -> None:
    """`weights` is the model's state dict, gathered whole if the model is sharded."""
    config, base = deepcopy(model.peft_config["default"]), start.base() or start
    if EARLIER in model.peft_config:
        adapter, module_ranks, parameter_ranks = _stacked(model, weights)
        config.target_modules, config.target_parameters = set(module_ranks), list(parameter_ranks) or None
        ranks = module_ranks | parameter_ranks
        config.exclude_modules = config.layers_to_transform = config.layers_pattern = None
        config.r = config.lora_alpha = max(ranks.values())
        config.rank_pattern = config.alpha_pattern = {
            f"^{re.escape(name)}": r for name, r in ranks.items() if r != config.r
        }
        config.use_rslora = False
    else:
        adapter = get_peft_model_state_dict(model, weights, save_embedding_layers=False)
    config.trainable_token_indices, rows = _token_rows(
        weights, learned_rows(start), config.trainable_token_indices or {}
    )
    adapter |= rows
    config.base_model_name_or_path, config.revision = base.name, base.revision
    config.inference_mode, config.init_lora_weights = True, True
    config.save_pretrained(str(folder))
    save_generation_config(model, folder)
    save_file(
        {name: weight.cpu().contiguous() for name, weight in adapter.items()},
        folder / "adapter_model.safetensors",
        {"format": "pt"},
    )


def _token_rows(weights: Weights, earlier: dict[str, list[int]], own: dict[str, list[int]]) -> tuple[Any, Weights]:
    """The ids and rows that this adapter has learned, with the earlier one's, which were written into the base."""
    ids = {path: sorted({*earlier.get(path, ()), *own.get(path, ())}) for path in earlier | own}
    rows = {}
    for path, tokens in ids.items():
        module = f"base_model.model.{path}"
        values = weights[f"{module}.token_adapter.base_layer.weight" if path in own else f"{module}.weight"][tokens]
        rows[module + TOKEN_ROWS] = values = values.float().cpu()
        if path in own:
            values[list(map(tokens.index, own[path]))] = weights[f"{module}{TOKEN_ROWS}.default"].float().cpu()
    return ids or None, rows


def _stacked(model: Any, weights: Weights) -> tuple[Weights, dict[str, int], dict[str, int]]:
    """s1 B1 A1 + s2 B2 A2 = [s1 B1, s2 B2] [A1; A2], an adapter of scale 1.

    Also gives the rank on each module, and on each bare parameter. For the E experts in one of those, peft keeps A as
    [E * r, in] and B as [out, r * E].
    """
    adapter: Weights = {}
    module_ranks, parameter_ranks = {}, {}
    for path, layer in model.named_modules():
        if isinstance(layer, LoraLayer):
            path = path.replace("_checkpoint_wrapped_module.", "")
            names, experts = (
                [name for name in (EARLIER, "default") if name in layer.scaling],
                getattr(layer, "num_experts", 1),
            )
            stem, leaf = ("lora_embedding_", "") if len(layer.lora_embedding_A) else ("lora_", ".weight")
            a = torch.cat(
                [weights[f"{path}.{stem}A.{name}{leaf}"].float().unflatten(0, (experts, -1)) for name in names], 1
            )
            b = torch.cat([weights[f"{path}.{stem}B.{name}{leaf}"].float() * layer.scaling[name] for name in names], 1)
            adapter |= {f"{path}.{stem}A{leaf}": a.flatten(0, 1), f"{path}.{stem}B{leaf}": b}
            target = path.removeprefix("base_model.model.").replace(".base_layer", "")
            if isinstance(layer, ParamWrapper):
                parameter_ranks[f"{target}.{layer.parameter_name}"] = a.shape[1]
            else:
                module_ranks[target] = a.shape[1]
    return adapter, module_ranks, parameter_ranks
