"""What a stored lock or fingerprint means by a key that it does not have.

Up to 0.2.0, fingerprints left out every default and locks every null. A key that is added later is missing from all
that was stored before. So these values never change with the defaults, and a new key is entered here with the value
that gives the old behaviour.
"""

from typing import Any

_DATA: dict[str, Any] = {
    **dict.fromkeys(("eval_source", "name", "eval_split", "limit", "eval_limit")),
    **dict.fromkeys(("validation_source", "validation_split")),
    "validation_limit": 0,
    "split": "train",
    "columns": {},
    "streaming": False,
}
_LORA: dict[str, Any] = {
    **dict.fromkeys(("target_modules", "exclude_modules", "modules_to_save", "layers_to_transform", "layers_pattern")),
    "target_parameters": None,
    "r": 8,
    "lora_alpha": 8,
    "lora_dropout": 0.0,
    "rank_pattern": {},
    "alpha_pattern": {},
    "bias": "none",
    "init_lora_weights": True,
    "use_rslora": False,
    "use_dora": False,
}
_TRAIN = {
    **dict.fromkeys(("lr_scheduler_kwargs", "optim_args", "neftune_noise_alpha", "data_seed")),
    **dict.fromkeys(("activation_checkpointing", "torch_compile", "tf32")),
    **dict.fromkeys(("eval_steps", "metric_for_best_model", "early_stopping_patience")),
    "load_best_model_at_end": False,
    "per_device_train_batch_size": 8,
    "gradient_accumulation_steps": 1,
    "num_train_epochs": 3.0,
    "max_steps": -1,
    "learning_rate": 5e-5,
    "lr_scheduler_type": "linear",
    "warmup_steps": 0,
    "optim": "adamw_torch_fused",
    "weight_decay": 0.0,
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "adam_epsilon": 1e-8,
    "max_grad_norm": 1.0,
    "label_smoothing_factor": 0.0,
    "full_determinism": False,
    "train_sampling_strategy": "random",
    "dataloader_drop_last": False,
}
_TRAINED: dict[str, Any] = {
    **dict.fromkeys(("max_length", "lora", "quantization", "global_batch_size", "micro_batch_tokens")),
    "train": _TRAIN,
    "sweep": {},
    "added_tokens": [],
    "precision": "auto",
    "engine": "auto",
}
_SUPERVISED = _TRAINED | {"segment_words": None, "unify_tone_marks": False}
_PREDICTING: dict[str, Any] = _SUPERVISED | {"metrics": []}
_TEMPLATED = _TRAINED | {"chat_template": "none", "chat_template_kwargs": {}, "learn_template_tokens": False}
_TEMPLATED |= {"chat_template_date": None}
_CHAT = _TEMPLATED | {"metrics": []}
_SAMPLING = _CHAT | {"max_completion_length": 512, "temperature": 1.0, "max_prompt_words": None}
_GRPO = {"reward_weights": None, "num_generations": 8, "beta": 0.0, "loss_type": "dapo", "scale_rewards": "group"}
_DPO = {"beta": 0.1, "loss_type": "sigmoid", "loss_weights": None}
_DPO |= {"label_smoothing": 0.0, "simpo_gamma": 0.5, "discopop_tau": 0.05}
_KINDS: dict[str, dict[str, Any]] = {
    "tokenizer": {"algorithm": "bpe", "vocab_size": 16_000, "lowercase": False, "special_tokens": True},
    "mlm": _SUPERVISED | {"mlm_probability": 0.15},
    "classification": _PREDICTING | {"class_weights": None, "problem_type": "single_label_classification"},
    "regression": _PREDICTING,
    "tagging": _PREDICTING,
    "summarization": _PREDICTING | {"prefix": None, "max_target_length": 128},
    "translation": _PREDICTING | {"prefix": None, "source_language": None, "target_language": None},
    "clm": _TRAINED,
    "sft": _CHAT,
    "dpo": _CHAT | _DPO,
    "kto": _CHAT | {"beta": 0.1, "loss_type": "kto", "desirable_weight": None, "undesirable_weight": None},
    "reward": _TEMPLATED | {"center_rewards_coefficient": None},
    "grpo": _SAMPLING | _GRPO,
    "distill": _SAMPLING | {"on_policy": False, "beta": None},
    "merge": {"precision": "auto"},
}
NO_LONGER_COUNTED = ("prompts", "train.ddp_find_unused_parameters", "train.ddp_bucket_cap_mb")  # in fingerprints


def with_implied_keys(stage: Any) -> Any:
    """A stored stage with every key that it left out. What is not a stage is left for the schema to refuse."""
    if not isinstance(stage, dict):
        return stage
    filled = _KINDS.get(str(stage.get("kind")), _TRAINED) | stage
    for name, implied in (("train", _TRAIN), ("lora", _LORA)):
        if isinstance(filled.get(name), dict):
            filled[name] = implied | filled[name]
    if isinstance(filled.get("data"), list):
        filled["data"] = [_DATA | entry if isinstance(entry, dict) else entry for entry in filled["data"]]
    return filled
