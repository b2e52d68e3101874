"""Embeddings, blocks and a final norm: the body of every model here."""

from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel, initialization
from transformers.cache_utils import Cache, DynamicCache, EncoderDecoderCache
from transformers.masking_utils import create_bidirectional_mask, create_causal_mask
from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions
from transformers.utils.deprecation import deprecate_kwarg
from transformers.utils.output_capturing import OutputRecorder, capture_outputs

from .attention import CrossAttention, SelfAttention
from .blocks import Block, layer_norm
from .configuration_tuneline import TunelineConfig
from .embeddings import Embeddings, count_positions

# Without this, a cache passed under its former name would vanish into **kwargs and the past would be lost unnoticed.
accept_former_cache_name = deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")


class TunelinePreTrainedModel(PreTrainedModel):
    """How weights start out, and what transformers may do with them."""

    config: TunelineConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = ["Block"]
    _skip_keys_device_placement = ["cache"]
    _supports_sdpa = True
    _supports_attention_backend = True

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)  # matrices from N(0, initializer_range), biases 0, norms 1
        if self.config.init == "xavier" and isinstance(module, nn.Linear | nn.Embedding):
            initialization.xavier_uniform_(module.weight)


class TunelineStack(TunelinePreTrainedModel):
    """An encoder; with `config.is_decoder`, a causal one; with `reads_encoder`, the decoder of a pair."""

    _can_record_outputs = {
        "hidden_states": Block,
        "attentions": OutputRecorder(SelfAttention, index=1),
        "cross_attentions": OutputRecorder(CrossAttention, index=1),
    }

    def __init__(self, config: TunelineConfig, reads_encoder: bool = False) -> None:
        config.check()  # from_pretrained applies its overrides after the config has checked itself
        super().__init__(config)
        self.reads_encoder = reads_encoder
        self.is_causal = reads_encoder or config.is_decoder
        sizes = config.get_text_config(decoder=True) if reads_encoder else config
        self.embeddings = Embeddings(config, sizes.vocab_size)
        self.layers = nn.ModuleList(
            Block(config, index, self.is_causal, reads_encoder) for index in range(sizes.num_hidden_layers)
        )
        self.norm = layer_norm(config) if config.final_norm else nn.Identity()
        self.post_init()

    @capture_outputs
    @accept_former_cache_name
    def forward(
        self,
        input_ids: Tensor | None = None,  # [batch, length]
        attention_mask: Tensor | None = None,  # [batch, keys]: 1 for a token, 0 for padding
        position_ids: Tensor | None = None,  # [batch or 1, length]
        inputs_embeds: Tensor | None = None,  # [batch, length, width], in place of input_ids
        encoder_hidden_states: Tensor | None = None,  # [batch, source, width]
        encoder_attention_mask: Tensor | None = None,  # [batch, source]
        cache: Cache | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,  # these reach the attention function
    ) -> BaseModelOutputWithPastAndCrossAttentions:
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("pass exactly one of input_ids and inputs_embeds")
        if (encoder_hidden_states is not None) != self.reads_encoder:
            raise ValueError("the decoder of an encoder-decoder needs encoder_hidden_states, and no other model does")
        for given in (attention_mask, encoder_attention_mask):
            if given is not None and given.ndim not in (2, 4):  # broadcasting would line its batch up with the heads
                raise ValueError(f"a mask is [batch, keys] or [batch, 1, length, keys], not {list(given.shape)}")

        vectors = self.embeddings.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        cache = self.choose_cache(cache, use_cache)

        # transformers shapes each mask for the chosen attention function, and builds none if that needs none.
        if self.is_causal:
            mask = create_causal_mask(self.config, vectors, attention_mask, cache, position_ids)
        else:
            mask = create_bidirectional_mask(self.config, vectors, attention_mask)
        memory_mask = None
        if self.reads_encoder:
            memory_mask = create_bidirectional_mask(self.config, vectors, encoder_attention_mask, encoder_hidden_states)

        if position_ids is None:
            position_ids = count_positions(vectors, attention_mask, 0 if cache is None else cache.get_seq_length())
        hidden = self.embeddings(vectors, position_ids)
        for layer in self.layers:
            # Reentrant checkpointing sends gradients to positional arguments only, and drops a cache by its keyword.
            hidden = layer(hidden, mask, encoder_hidden_states, memory_mask, cache=cache, **kwargs)
        return BaseModelOutputWithPastAndCrossAttentions(last_hidden_state=self.norm(hidden), cache=cache)

    def choose_cache(self, cache: Cache | None, use_cache: bool | None) -> Cache | None:
        """The caller's cache, a new one, or none. Training makes none unless asked: it would only copy the keys."""
        if not self.is_causal:
            return None
        if use_cache is None:
            use_cache = self.config.use_cache and not self.training
        if cache is None and use_cache:
            return EncoderDecoderCache(DynamicCache(), DynamicCache()) if self.reads_encoder else DynamicCache()
        return cache
