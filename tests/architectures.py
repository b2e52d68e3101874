"""A tiny twin of any causal architecture: its default configuration, with every size cut down by its name."""

import dataclasses
import re

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from support import SGD, quick, tokenizer_for, write_rows

CAUSAL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCAB, LAYERS = 720, 2  # as in released models, more rows than the tokenizer has tokens
LORA = {"r": 2, "lora_alpha": 1, "target_modules": "all-linear", "init_lora_weights": False}  # A gets a gradient
_MOST_PARAMETERS = 3_000_000
_SIZES = {
    r"(unpadded_|decoder_|text_)?vocab_size(_per_layer_input)?": VOCAB,
    r"num_(hidden_|decoder_|encoder_)?layers|n_layers?|(en|de)coder_layers|depth|num_blocks": LAYERS,
    r"hidden_size|d_model|n_embd|n_embed|emb_dim|embedding_(size|dim)|word_embed_proj_dim|out_hidden_size": 32,
    r"lru_width|attention_hidden_size|(in|out)put_embedding_size|embed_dim|dim": 32,
    r".*(moe|expert).*(intermediate|ffn|hidden)_(size|dim)": 16,
    r".*intermediate_size.*|.*ffn_dim|n_inner|d_ff|dff|d_inner|dim_ff|ffn_hidden_size|mamba_d_ssm": 64,
    r"(.*_)?num_key_value_heads|linear_num_key_heads|kv_n_heads|num_global_key_value_heads": 2,
    r"(.*_)?(num|n)_(attention_|value_)?heads?|(en|de)coder_attention_heads": 4,
    r"mamba_(d_head|head_dim|headdim)|global_head_dim": 16,
    r"(.*_)?head_dim|kv_channels|d_head|dim_head|rotary_dim|hidden_size_per_layer_input": 8,
    r".*_rank|mamba_d_state|(ssm_)?state_size|(mamba_)?chunk_size": 8,
    r"(moe_)?(num|n)_(local_|routed_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_(top_?)?k|top_k_experts": 2,
    r"(mamba_)?n_groups?|topk_group|num_expert_group|first_k_dense_replace|num_dense_layers": 1,
    r"sliding_window(_size)?|attention_chunk_size|(attention_)?window_size": 7,
    r"max_position_embeddings|n_positions|max_seq_len|max_target_positions": 128,
    r"num_kv_shared_layers|num_nextn_predict_layers|num_mtp_layers": 0,
}
_SHARP = {"initializer_range": 0.1, "init_std": 0.1}  # so that a token's context matters
_TOKENS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "decoder_start_token_id": 1}
_LONG_ROPE = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
_GEMMA_4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "initializer_range": 0.2,
    "final_logit_softcapping": 3.0,
}
_GEMMA_4_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "position_embedding_size": 8}
# What the released models have and the defaults lack, and sizes that must fit each other.
CHANGES = {
    "bamba": {"attn_layer_indices": [1]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "expert_layer_period": 2, "expert_layer_offset": 1},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 100.0, "clip_qkv": 8.0}},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dory": {
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention", "mlp", "full_attention", "mlp", "full_attention", "mlp"],
        **dict.fromkeys(("n_input_layers", "n_recurrent_layers", "n_output_layers"), 2),
    },
    "flint": {"mlp_only_layers": [0]},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "emu3_text_model": {"pad_token_id": 0},
    "emu3": {"vocabulary_map": {"<image>": 698, "<|extra_200|>": 697}},
    "gemma3n_text": _GEMMA_4 | {"intermediate_size": 64, "activation_sparsity_pattern": [0.5] * 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "kolibri1_1": {"head_dim": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "llama4_vision_model": {"vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32},
    "longcat_flash": {"num_hidden_layers": 2, "num_layers": 1, "qk_head_dim": 16},
    "mamba2": {"head_dim": 16},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"], "local_attn_chunk_length": 4},
    "roc_bert": {"shape_embed_dim": 8, "pronunciation_embed_dim": 8},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["mamba", "hybrid", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1},
    "falcon_h1": {"lm_head_multiplier": 0.7},
    "gemma2": {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0},
    "gemma4_text": _GEMMA_4,
    "gemma4": {"vision_config": _GEMMA_4_VISION},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"], "logits_scaling": 2.0},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "phi3": {"rope_parameters": _LONG_ROPE, "original_max_position_embeddings": 24},
}


def _shrunk(default):
    layers = vars(default).get(default.attribute_map.get("num_hidden_layers", "num_hidden_layers"))
    settings = {}
    for name in (field.name for field in dataclasses.fields(default)):
        value = vars(default).get(name)
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = type(value)(**_shrunk(value))
        elif name in _TOKENS or name in _SHARP:
            settings[name] = (_TOKENS | _SHARP)[name]
        elif type(value) is int and re.search("token_(id|index)$", name):
            settings[name] = VOCAB - 1
        elif type(value) is float and re.search("drop|jitter", name):
            settings[name] = 0.0
        elif (type(value) is int and size is not None) or (
            value is None and name in ("head_dim", "num_key_value_heads")
        ):
            settings[name] = size
        elif isinstance(value, list) and len(value) == layers:
            settings[name] = (list(dict.fromkeys(value)) * LAYERS)[:LAYERS]  # one layer of each type
    if "kv_lora_rank" in settings:  # latent attention has no grouped keys
        settings |= {name: 4 for name in settings if name.endswith("num_key_value_heads")}
    return settings | CHANGES.get(default.model_type, {})


def tiny_config(model_type):
    kind = transformers.CONFIG_MAPPING[model_type]
    config = kind(**_shrunk(kind()))
    if hasattr(config, "is_decoder"):
        config.is_decoder = True
    return config


def save_twin(model_type, folder, dtype=torch.float32):
    """As its own class, which for a multimodal type has the other towers. Raises if it cannot be built tiny."""
    config = tiny_config(model_type)
    multimodal = "text_config" in config.sub_configs and type(config) in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING
    auto = transformers.AutoModelForMultimodalLM if multimodal else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        assert auto.from_config(config).num_parameters() < _MOST_PARAMETERS, "it stays large"
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.05 * torch.randn_like(weight)  # some start at zero, which would hide their part
    model.to(dtype).save_pretrained(folder)
    tokenizer_for("llama").save_pretrained(folder)
    return auto


def chain(tmp_path, model, **settings):
    """SFT, DPO and, after LoRA, a merge. The rows lie on both sides of the twins' windows and LongRoPE's limit."""
    texts = ["Hi.", "What is the time?", "Tell me a long story about the sea, a ship and a cat.", "Why is that so?"]
    rows = {
        "sft": [
            {"prompt": text, "completion": " " + reply} for text, reply in zip(texts, texts[1:] + texts, strict=False)
        ],
        "dpo": [{"prompt": text, "chosen": " Yes, it is.", "rejected": " " + text} for text in texts],
    }
    stages = {}
    for kind, start in (("sft", str(model)), ("dpo", "stage:sft")):
        path = write_rows(tmp_path / f"{kind}.jsonl", rows[kind])
        data = {"source": path, "eval_source": path, "eval_limit": 2}
        stages[kind] = quick(kind, start, data, 1, train=SGD, **settings)
    return stages | ({"merge": {"kind": "merge", "model": "stage:dpo"}} if settings.get("lora") else {})
