"""A Transformer written from scratch. Importing this package registers it with the Auto classes as `tuneline`.

Read the files in this order: configuration_tuneline, attention, embeddings, blocks, stack, modeling_tuneline.

Tensor shapes are written in brackets, as in [batch, length, width]:

    batch       examples
    length      tokens in a row; in attention, the queries
    keys        tokens attended to: the row, with its cached past, or the source
    source      tokens in the encoder's row, seen from the decoder
    width       config.hidden_size
    heads       config.num_attention_heads
    head_width  width / heads
    vocab       tokens in the vocabulary
    labels      config.num_labels
"""

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from .configuration_tuneline import TunelineConfig
from .modeling_tuneline import (
    TunelineForCausalLM,
    TunelineForMaskedLM,
    TunelineForSeq2SeqLM,
    TunelineForSequenceClassification,
    TunelineForTokenClassification,
    TunelineModel,
)

__all__ = [
    "TunelineConfig",
    "TunelineForCausalLM",
    "TunelineForMaskedLM",
    "TunelineForSeq2SeqLM",
    "TunelineForSequenceClassification",
    "TunelineForTokenClassification",
    "TunelineModel",
]

transformers.AutoConfig.register(TunelineConfig.model_type, TunelineConfig)
transformers.AutoModel.register(TunelineConfig, TunelineModel)
transformers.AutoModelForMaskedLM.register(TunelineConfig, TunelineForMaskedLM)
transformers.AutoModelForSequenceClassification.register(TunelineConfig, TunelineForSequenceClassification)
transformers.AutoModelForTokenClassification.register(TunelineConfig, TunelineForTokenClassification)
transformers.AutoModelForCausalLM.register(TunelineConfig, TunelineForCausalLM)
transformers.AutoModelForSeq2SeqLM.register(TunelineConfig, TunelineForSeq2SeqLM)

# With label smoothing, the Trainer shifts labels only for the classes named here; others learn to copy their input.
MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[TunelineConfig.model_type] = TunelineForCausalLM.__name__
