"""How much memory a token takes in a model, estimated from its configuration."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tuneline.devices.device import DTYPES, current_device

_FEED_FORWARD_WIDTH = ("intermediate_size", "hidden_dim", "d_ff", "n_inner")


@dataclass(frozen=True)
class Sizes:
    width: int
    layers: int
    heads: int
    feed_forward: int
    key_width: int  # of all key heads together

    @classmethod
    def of(cls, config: Any) -> Sizes:
        config = config.get_text_config()

        def size(*names: str, default: int) -> int:
            """Some configurations have a value for each layer, and some none."""
            values = (vars(config).get(config.attribute_map.get(name, name)) for name in names)
            return int(np.max(next(filter(None, values), default)))

        width, layers = size("hidden_size", default=1024), size("num_hidden_layers", "num_layers", default=12)
        heads, inner = size("num_attention_heads", default=1), size(*_FEED_FORWARD_WIDTH, default=4 * width)
        if expert := size("moe_intermediate_size", default=0):
            inner = max(inner, (expert + width) * size("num_experts_per_tok", default=2))
        key_width = size("num_key_value_heads", default=heads) * size("head_dim", default=width // heads)
        return cls(width, layers, heads, inner, key_width)

    @property
    def activations(self) -> int:
        """The numbers that one layer computes for a token."""
        return 14 * self.width + 3 * self.feed_forward


def cached_token_bytes(config: Any, precision: str) -> int:
    """Its keys and values in every layer, and its activations in one."""
    sizes, number = Sizes.of(config), 4 if current_device().is_cpu else DTYPES[precision].itemsize
    return (2 * sizes.layers * sizes.key_width + sizes.activations) * number
