"""Every choice that shapes the model."""

import copy
from typing import Any, Self

from transformers import PreTrainedConfig

CHOICES = {
    "norm": ("pre", "post"),
    "activation": ("relu", "gelu"),
    "positions": ("sinusoidal", "learned", "none"),
    "init": ("normal", "xavier"),
    "pooling": ("cls", "mean", "max", "attention"),
}
SIZES = (
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "intermediate_size",
    "max_position_embeddings",
)
OPTIONAL_SIZES = ("target_vocab_size", "num_decoder_layers")
SWITCHES = ("final_norm", "scale_embeddings", "tie_word_embeddings")
PROBABILITIES = ("dropout", "attention_dropout")

# transformers would list only the class that saved a folder. With all of them, any head can start from it.
AUTO_MAP = {
    "AutoConfig": "configuration_tuneline.TunelineConfig",
    "AutoModel": "modeling_tuneline.TunelineModel",
    "AutoModelForMaskedLM": "modeling_tuneline.TunelineForMaskedLM",
    "AutoModelForSequenceClassification": "modeling_tuneline.TunelineForSequenceClassification",
    "AutoModelForTokenClassification": "modeling_tuneline.TunelineForTokenClassification",
    "AutoModelForCausalLM": "modeling_tuneline.TunelineForCausalLM",
    "AutoModelForSeq2SeqLM": "modeling_tuneline.TunelineForSeq2SeqLM",
}


class TunelineConfig(PreTrainedConfig):
    """The settings of a tuneline Transformer. One config serves every head."""

    model_type = "tuneline"
    keys_to_ignore_at_inference = ["cache", "encoder_last_hidden_state"]
    _auto_class = "AutoConfig"  # makes save_pretrained copy this file

    vocab_size: int = 10_000
    target_vocab_size: int | None = None  # None: the decoder shares the source's vocabulary
    hidden_size: int = 256
    num_hidden_layers: int = 4
    num_decoder_layers: int | None = None  # None: as deep as the encoder
    num_attention_heads: int = 4
    intermediate_size: int = 1024
    max_position_embeddings: int = 512

    norm: str = "pre"
    final_norm: bool = True
    activation: str = "gelu"
    positions: str = "learned"
    scale_embeddings: bool = False
    tie_word_embeddings: bool = True
    pooling: str = "mean"

    init: str = "normal"
    initializer_range: float = 0.02
    layer_norm_eps: float = 1e-5
    dropout: float = 0.1
    attention_dropout: float = 0.0

    pad_token_id: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    decoder_start_token_id: int | None = None
    is_decoder: bool = False
    use_cache: bool = True

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        self.auto_map = dict(AUTO_MAP)
        self.check()

    def check(self) -> None:
        """Raise a ValueError that names the first setting with an impossible value."""

        def require(name: str, holds: bool, expected: str) -> None:
            if not holds:
                raise ValueError(f"{name} must be {expected}, not {getattr(self, name)!r}")

        for name, choices in CHOICES.items():
            require(name, getattr(self, name) in choices, f"one of {', '.join(map(repr, choices))}")
        for name in SIZES + OPTIONAL_SIZES:
            value = getattr(self, name)
            if value is not None or name in SIZES:
                require(name, type(value) is int and value > 0, "a positive integer")
        for name in SWITCHES:
            require(name, isinstance(getattr(self, name), bool), "true or false")
        for name in PROBABILITIES:
            value = getattr(self, name)
            require(name, isinstance(value, int | float) and 0 <= value < 1, "a number from 0 to below 1")
        for name in ("initializer_range", "layer_norm_eps"):
            value = getattr(self, name)
            require(name, isinstance(value, int | float) and value > 0, "a positive number")
        heads = self.num_attention_heads
        require("hidden_size", self.hidden_size % heads == 0, f"a multiple of num_attention_heads ({heads})")

    def for_head(self, *, is_decoder: bool = False, is_encoder_decoder: bool = False) -> Self:
        """A copy for one head to keep, so that building another from the same config cannot change it."""
        config = copy.deepcopy(self)
        config.is_decoder, config.is_encoder_decoder = is_decoder, is_encoder_decoder
        if is_encoder_decoder and config.decoder_start_token_id is None:
            candidates = (config.bos_token_id, config.pad_token_id, config.eos_token_id)
            config.decoder_start_token_id = next((token for token in candidates if isinstance(token, int)), None)
        return config

    def get_text_config(self, decoder: bool | None = None, encoder: bool | None = None) -> PreTrainedConfig:
        """`generate` sizes its cache from the decoder's view of the config, which must show the decoder's depth."""
        config = super().get_text_config(decoder=decoder, encoder=encoder)
        if self.is_encoder_decoder and decoder and not encoder:  # `config` is a copy in just this case
            config.num_hidden_layers = self.num_decoder_layers or self.num_hidden_layers
            config.vocab_size = self.target_vocab_size or self.vocab_size
        return config
