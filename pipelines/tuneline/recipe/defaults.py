"""The `train` settings that depend on what is trained. docs/defaults.md has the measurements behind them."""

from typing import Any, Literal

Weights = Literal["full", "lora", "fresh"]

_LEARNING_RATES = {"full": 5e-5, "lora": 3e-4, "fresh": 1e-3}
_DPO_LEARNING_RATES = {"full": 1e-5, "lora": 5e-5, "fresh": 1e-3}


def train_defaults(kind: str, weights: Weights) -> dict[str, Any]:
    return {
        "learning_rate": (_DPO_LEARNING_RATES if kind == "dpo" else _LEARNING_RATES)[weights],
        "warmup_steps": 0.1 if weights == "fresh" else 0,
        "num_train_epochs": 1.0 if kind == "dpo" else 3.0,
    }
