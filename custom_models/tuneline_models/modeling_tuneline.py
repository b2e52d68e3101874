"""One class for each Auto class: the stack, with a head on top.

They share a file because `save_pretrained` copies the file of the class that is saved, with the files it imports, and
a saved folder should open under any head. Setting `_auto_class` is what turns that copying on.
"""

from typing import Any

from torch import Tensor, nn
from transformers import GenerationMixin
from transformers import modeling_outputs as outputs
from transformers.cache_utils import Cache
from transformers.modeling_utils import slice_logits_to_keep
from transformers.utils import can_return_tuple

from .configuration_tuneline import TunelineConfig
from .encoder_decoder import TunelineEncoderDecoder
from .losses import cross_entropy, sequence_loss
from .pooling import PooledClassifier
from .stack import TunelinePreTrainedModel, TunelineStack, accept_former_cache_name


class TunelineModel(TunelineStack):
    """The bare stack: a vector for each token."""

    _auto_class = "AutoModel"


class TunelineForMaskedLM(TunelinePreTrainedModel):
    """Predicts the token at each position from both sides: logits [batch, length, vocab]."""

    _auto_class = "AutoModelForMaskedLM"
    _tied_weights_keys = {"lm_head.weight": "model.embeddings.embed_tokens.weight"}

    def __init__(self, config: TunelineConfig) -> None:
        super().__init__(config.for_head())
        self.model = TunelineModel(self.config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        **kwargs: Any,
    ) -> outputs.MaskedLMOutput:
        body = self.model(input_ids, attention_mask, position_ids, inputs_embeds, return_dict=True, **kwargs)
        logits = self.lm_head(body.last_hidden_state)
        loss = None if labels is None else cross_entropy(logits, labels, kwargs.get("num_items_in_batch"))
        return outputs.MaskedLMOutput(loss, logits, body.hidden_states, body.attentions)


class TunelineForSequenceClassification(TunelinePreTrainedModel):
    """Labels each text: logits [batch, labels]."""

    _auto_class = "AutoModelForSequenceClassification"

    def __init__(self, config: TunelineConfig) -> None:
        super().__init__(config.for_head())
        self.model = TunelineModel(self.config)
        self.classifier = PooledClassifier(config)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        **kwargs: Any,
    ) -> outputs.SequenceClassifierOutput:
        body = self.model(input_ids, attention_mask, position_ids, inputs_embeds, return_dict=True, **kwargs)
        logits = self.classifier(body.last_hidden_state, attention_mask)
        loss = None if labels is None else sequence_loss(logits, labels, self.config, kwargs.get("num_items_in_batch"))
        return outputs.SequenceClassifierOutput(loss, logits, body.hidden_states, body.attentions)


class TunelineForTokenClassification(TunelinePreTrainedModel):
    """Labels each token: logits [batch, length, labels]."""

    _auto_class = "AutoModelForTokenClassification"

    def __init__(self, config: TunelineConfig) -> None:
        super().__init__(config.for_head())
        self.model = TunelineModel(self.config)
        self.classifier = nn.Linear(config.hidden_size, config.num_labels)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        **kwargs: Any,
    ) -> outputs.TokenClassifierOutput:
        body = self.model(input_ids, attention_mask, position_ids, inputs_embeds, return_dict=True, **kwargs)
        logits = self.classifier(body.last_hidden_state)
        loss = None if labels is None else cross_entropy(logits, labels, kwargs.get("num_items_in_batch"))
        return outputs.TokenClassifierOutput(loss, logits, body.hidden_states, body.attentions)


class TunelineForCausalLM(TunelinePreTrainedModel, GenerationMixin):
    """Predicts each next token from those before it: logits [batch, length, vocab]."""

    _auto_class = "AutoModelForCausalLM"
    _tied_weights_keys = {"lm_head.weight": "model.embeddings.embed_tokens.weight"}

    def __init__(self, config: TunelineConfig) -> None:
        super().__init__(config.for_head(is_decoder=True))
        self.model = TunelineModel(self.config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size)
        self.post_init()

    @can_return_tuple
    @accept_former_cache_name
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        cache: Cache | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        **kwargs: Any,
    ) -> outputs.CausalLMOutputWithPast:
        inputs = (input_ids, attention_mask, position_ids, inputs_embeds)
        body = self.model(*inputs, cache=cache, use_cache=use_cache, return_dict=True, **kwargs)
        logits = self.lm_head(slice_logits_to_keep(body.last_hidden_state, logits_to_keep))
        # The library's own loss shifts the labels just as the Trainer assumes when it counts them.
        loss = None if labels is None else self.loss_function(logits, labels, logits.shape[-1], **kwargs)
        return outputs.CausalLMOutputWithPast(
            loss=loss, logits=logits, cache=body.cache, hidden_states=body.hidden_states, attentions=body.attentions
        )


class TunelineForSeq2SeqLM(TunelineEncoderDecoder, GenerationMixin):
    """Predicts each next target token from the source and the target so far: logits [batch, length, vocab]."""

    _auto_class = "AutoModelForSeq2SeqLM"

    def __init__(self, config: TunelineConfig) -> None:
        super().__init__(config.for_head(is_encoder_decoder=True))
