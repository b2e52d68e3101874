"""Two stacks joined by cross-attention, with a language-model head on the second."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput, Seq2SeqLMOutput
from transformers.utils import can_return_tuple

from .configuration_tuneline import TunelineConfig
from .losses import IGNORE, cross_entropy
from .stack import TunelinePreTrainedModel, TunelineStack, accept_former_cache_name

SOURCE_TABLE = "model.embeddings.embed_tokens.weight"
TARGET_TABLE = "decoder.embeddings.embed_tokens.weight"


class TunelineEncoderDecoder(TunelinePreTrainedModel):
    """The body of `TunelineForSeq2SeqLM`: `model` reads the source, `decoder` and `lm_head` write the target."""

    def __init__(self, config: TunelineConfig) -> None:
        super().__init__(config)
        # The encoder has the name that the stack has under every other head, so their checkpoints fit each other.
        self.model = TunelineStack(config)
        self.decoder = TunelineStack(config, reads_encoder=True)
        self.lm_head = nn.Linear(config.hidden_size, config.target_vocab_size or config.vocab_size)
        if config.target_vocab_size is None:
            self._tied_weights_keys = {TARGET_TABLE: SOURCE_TABLE, "lm_head.weight": SOURCE_TABLE}
        else:
            self._tied_weights_keys = {"lm_head.weight": TARGET_TABLE}
        self.post_init()

    @can_return_tuple
    @accept_former_cache_name
    def forward(
        self,
        input_ids: Tensor | None = None,  # [batch, source]
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,  # [batch, length]; by default the labels, one step late
        decoder_attention_mask: Tensor | None = None,
        decoder_position_ids: Tensor | None = None,
        decoder_inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,  # [batch, length]
        encoder_outputs: BaseModelOutput | tuple[Tensor, ...] | None = None,  # `generate` encodes once and passes this
        cache: EncoderDecoderCache | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> Seq2SeqLMOutput:
        if decoder_input_ids is None and decoder_inputs_embeds is None:
            if labels is None:
                raise ValueError("the decoder has no input: pass labels, decoder_input_ids or decoder_inputs_embeds")
            decoder_input_ids = self.prepare_decoder_input_ids_from_labels(labels)

        encoded = encoder_outputs
        if encoded is None:
            encoded = self.model(input_ids, attention_mask, position_ids, inputs_embeds, return_dict=True, **kwargs)
        decoded = self.decoder(
            decoder_input_ids,
            decoder_attention_mask,
            decoder_position_ids,
            decoder_inputs_embeds,
            encoder_hidden_states=encoded[0],
            encoder_attention_mask=attention_mask,
            cache=cache,
            use_cache=use_cache,
            return_dict=True,
            **kwargs,
        )
        logits = self.lm_head(decoded.last_hidden_state)
        return Seq2SeqLMOutput(
            loss=None if labels is None else cross_entropy(logits, labels, kwargs.get("num_items_in_batch")),
            logits=logits,
            cache=decoded.cache,
            decoder_hidden_states=decoded.hidden_states,
            decoder_attentions=decoded.attentions,
            cross_attentions=decoded.cross_attentions,
            encoder_last_hidden_state=encoded[0],
            encoder_hidden_states=getattr(encoded, "hidden_states", None),
            encoder_attentions=getattr(encoded, "attentions", None),
        )

    def prepare_decoder_input_ids_from_labels(self, labels: Tensor) -> Tensor:
        """Teacher forcing: the start token, then every label but the last."""
        start, pad = self.config.decoder_start_token_id, self.config.pad_token_id
        if start is None:
            raise ValueError("the decoder has no token to start from: set decoder_start_token_id in the config")
        shifted = torch.cat([torch.full_like(labels[:, :1], start), labels[:, :-1]], dim=1)
        return shifted.masked_fill(shifted == IGNORE, start if pad is None else pad)

    def get_encoder(self, modality: str | None = None) -> TunelineStack:
        return self.model

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> nn.Embedding:
        # transformers resizes the encoder's table and the output layer, which is right only if all three are one.
        if self.config.target_vocab_size is not None or not self.config.tie_word_embeddings:
            raise ValueError("an encoder-decoder can be resized only with one shared vocabulary and tied embeddings")
        table = super().resize_token_embeddings(*args, **kwargs)
        self.decoder.get_input_embeddings().num_embeddings = table.num_embeddings
        return table
