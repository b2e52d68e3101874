"""The `train` settings that depend on what is trained. docs/defaults.md has the measurements behind them."""

from typing import Any, Literal

Weights = Literal["full", "lora", "fresh"]

_USUAL_RATES = {"full": 5e-5, "lora": 3e-4, "fresh": 1e-3}
_ALIGNING_RATES = {"full": 1e-5, "lora": 5e-5, "fresh": 1e-3}
_RATES = {
    **dict.fromkeys(("dpo", "kto", "grpo"), _ALIGNING_RATES),
    "reward": {"full": 2e-5, "lora": 2e-4, "fresh": 1e-3},
}


def train_defaults(kind: str, weights: Weights) -> dict[str, Any]:
    return {
        "learning_rate": _RATES.get(kind, _USUAL_RATES)[weights],
        "warmup_steps": 0.1 if weights == "fresh" else 0,
        "num_train_epochs": 1.0 if kind in _RATES else 3.0,
        "per_device_train_batch_size": 32 if kind == "grpo" else 8,  # there it counts samples, eight to a prompt
    }
