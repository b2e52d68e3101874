"""A model's tokenizer and configuration, and what follows from them. No weights are read."""

import json
from typing import Any, Literal

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError, safe_open

import tuneline_models  # noqa: F401  (registers our Transformer with the Auto classes)
from tuneline import storage
from tuneline.calls import quieten_transformers
from tuneline.errors import UserError, blame, unknown
from tuneline.models.locate import ADAPTER_CONFIG, ModelRef
from tuneline.models.towers import causal_auto_class, is_multimodal
from tuneline.recipe.sections import FromScratch

Head = Literal["causal", "masked", "sequence", "token", "seq2seq", "bare"]
AUTO_CLASSES: dict[Head, Any] = {
    "causal": transformers.AutoModelForCausalLM,
    "masked": transformers.AutoModelForMaskedLM,
    "sequence": transformers.AutoModelForSequenceClassification,
    "token": transformers.AutoModelForTokenClassification,
    "seq2seq": transformers.AutoModelForSeq2SeqLM,
    "bare": transformers.AutoModel,
}
TASK_TYPES: dict[Head, str] = {
    "causal": "CAUSAL_LM",
    "seq2seq": "SEQ_2_SEQ_LM",
    "sequence": "SEQ_CLS",
    "token": "TOKEN_CLS",
}
_COUNT_FROM_PADDING = {
    "roberta",
    "xlm-roberta",
    "xlm-roberta-xl",
    "roberta-prelayernorm",
    "camembert",
    "mpnet",
    "longformer",
    "data2vec-text",
    "xmod",
}
_DEFAULT_MAX_LENGTH = 1024
_TOKENIZER_SETTINGS = (
    *("segment_words", "unify_tone_marks", "source_prefix", "chat_template_kwargs"),
    *("src_lang", "tgt_lang", "do_lower_case", "normalization"),
)

quieten_transformers()


def auto_class(config: Any, head: Head) -> Any:
    return causal_auto_class(config) if head == "causal" else AUTO_CLASSES[head]


def load_config(model_ref: ModelRef) -> Any:
    """For an adapter, that of its base."""
    if (base := model_ref.base()) is None:
        return _stored_config(model_ref)
    config = _stored_config(base)
    has_text_class = is_multimodal(config) and type(config) in AUTO_CLASSES["causal"]._model_mapping
    if has_text_class and not any("language_model" in name for name in adapter_shapes(model_ref)):
        config.architectures = None  # the adapter was made on the language model alone
    return config


def adapter_shapes(adapter: ModelRef) -> dict[str, list[int]]:
    """Of the tensors in its file."""
    with blame(adapter.name, SafetensorError, OSError, RuntimeError):
        if path := adapter.file("adapter_model.safetensors"):
            file = safe_open(path, "numpy")
            return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
        if path := adapter.file("adapter_model.bin"):
            return {name: list(tensor.shape) for name, tensor in torch.load(path, "meta", weights_only=True).items()}
    raise UserError(f"{adapter.name} has an adapter's configuration but not its weights")


def _stored_config(model_ref: ModelRef) -> Any:
    if (stored := model_ref.read("config.json")) is None:
        raise UserError(f"{model_ref.name} has no config.json")
    if (
        "auto_map" in stored
        and stored.get("model_type") not in transformers.CONFIG_MAPPING
        and not model_ref.trust_remote_code
    ):
        raise UserError(
            f"{model_ref.name} needs code of its own. If you have read and trust it, pass --trust-remote-code."
        )
    with blame(model_ref.name, OSError, ValueError, StrictDataclassError):
        return transformers.AutoConfig.from_pretrained(model_ref.name, **model_ref.options)


def load_tokenizer(model_ref: ModelRef) -> Any:
    if (base := model_ref.base()) and model_ref.read("tokenizer_config.json") is None:
        model_ref = base
    with blame(f"{model_ref.name} has no tokenizer that can be loaded", OSError, ValueError, TypeError, ImportError):
        tokenizer = transformers.AutoTokenizer.from_pretrained(model_ref.name, **model_ref.options)
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # what transformers makes up when the files are missing
        raise UserError(f"{model_ref.name} has no tokenizer files; save the model's tokenizer there")
    return tokenizer


def tokenizer_digest(tokenizer: Any) -> str:
    """Equal for tokenizers that turn any text into the same ids."""
    if tokenizer.is_fast:
        rules = json.loads(tokenizer.backend_tokenizer.to_str())
    else:
        rules = {"vocab": tokenizer.get_vocab(), "merges": list(getattr(tokenizer, "bpe_ranks", ()))}
    settings = [tokenizer.init_kwargs.get(name) for name in _TOKENIZER_SETTINGS]
    state = [
        type(tokenizer).__name__,
        tokenizer.chat_template,
        tokenizer.special_tokens_map,
        tokenizer.split_special_tokens,
        tokenizer.model_input_names,
        tokenizer.truncation_side,
    ]
    return storage.digest([rules | {"truncation": None, "padding": None}, settings, state])


def scratch_config(spec: FromScratch, tokenizer: Any, head: Head) -> Any:
    if spec.type not in transformers.CONFIG_MAPPING:
        raise UserError(unknown("model type", spec.type, transformers.CONFIG_MAPPING.keys()))
    blank = transformers.AutoConfig.for_model(spec.type)
    valid = [*blank.attribute_map, *(blank.to_dict().keys() - {"model_type", "auto_map", "dtype"})]
    for key in spec.config:
        if key not in valid or key.startswith("_"):
            raise UserError(f"model.config: {unknown('key', key, sorted(valid))}")
    bos = tokenizer.cls_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    eos = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    ids = {
        "vocab_size": len(tokenizer),
        "pad_token_id": tokenizer.pad_token_id,
        "bos_token_id": bos,
        "eos_token_id": eos,
    }
    ids |= {name: token for name, token in {"cls_token_id": bos, "sep_token_id": eos}.items() if hasattr(blank, name)}
    if head == "seq2seq":
        ids["decoder_start_token_id"] = tokenizer.pad_token_id if bos is None else bos
    if head == "causal" and hasattr(blank, "is_decoder"):
        ids["is_decoder"] = True
    with blame("model.config", ValueError, TypeError, StrictDataclassError):
        config = transformers.AutoConfig.for_model(spec.type, **ids | spec.config)
    if min(config.vocab_size, getattr(config, "target_vocab_size", None) or config.vocab_size) < len(tokenizer):
        raise UserError(f"model.config: the vocabulary must hold the tokenizer's {len(tokenizer)} tokens")
    return config


def head_of(model_ref: ModelRef) -> Head:
    """The head that a model was saved with."""
    if head := model_ref.metadata.get("head"):
        return head
    task = (model_ref.read(ADAPTER_CONFIG) or {}).get("task_type")
    config = load_config(model_ref.base() or model_ref)
    endings: dict[Head, tuple[str, ...]] = {
        "sequence": ("SequenceClassification",),
        "token": ("TokenClassification",),
        "masked": ("MaskedLM", "ForPreTraining"),
        "seq2seq": ("Seq2SeqLM", "ConditionalGeneration", "MTModel") if config.is_encoder_decoder else (),
        "causal": ("CausalLM", "LMHeadModel", "ConditionalGeneration"),
    }
    by_task = [head for head, name in TASK_TYPES.items() if name == task]
    by_class = [head for head, ending in endings.items() if (config.architectures or [""])[0].endswith(ending)]
    return (by_task or by_class or ["bare"])[0]


def position_offset(config: Any) -> int:
    """RoBERTa and its kin number positions from just after the padding token's id."""
    return config.pad_token_id + 1 if config.model_type in _COUNT_FROM_PADDING else 0


def decoder_start_id(model: Any) -> Any:
    """None if the model names none."""
    stated = getattr(getattr(model, "generation_config", None), "decoder_start_token_id", None)
    return getattr(model.config, "decoder_start_token_id", None) if stated is None else stated


def context_length(config: Any) -> int | None:
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    return positions - position_offset(config) if positions and positions > 0 else None


def resolve_max_length(requested: int | None, config: Any, tokenizer: Any) -> int:
    limit = context_length(config)
    if requested and limit and requested > limit:
        raise UserError(f"max_length is {requested}, but the model takes at most {limit} tokens")
    return requested or min(limit or _DEFAULT_MAX_LENGTH, tokenizer.model_max_length, _DEFAULT_MAX_LENGTH)


def model_labels(config: Any) -> list[str]:
    return [str(config.id2label[index]) for index in range(config.num_labels)]


def trained_max_length(model_ref: ModelRef, config: Any, tokenizer: Any) -> int:
    """The length that the model was trained and scored at, if tuneline made it; else all that it takes."""
    recorded = [settings["max_length"] for settings in model_ref.metadata.get("scoring", {}).values()]
    return recorded[0] if recorded else min(context_length(config) or 2**20, tokenizer.model_max_length)
