"""Tiny models and batches for the tests of the Transformer."""

import torch
import transformers

import tuneline_models  # noqa: F401

HEADS = {
    "bare": transformers.AutoModel,
    "masked": transformers.AutoModelForMaskedLM,
    "sequence": transformers.AutoModelForSequenceClassification,
    "token": transformers.AutoModelForTokenClassification,
    "causal": transformers.AutoModelForCausalLM,
    "seq2seq": transformers.AutoModelForSeq2SeqLM,
}
TRAINABLE = [head for head in HEADS if head != "bare"]
VOCAB = 23
SETTINGS = {
    "vocab_size": VOCAB,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 24,
    "max_position_embeddings": 20,
    "dropout": 0.0,
    "initializer_range": 0.3,  # large enough that attention is far from even, so a wrong mask shows
    "num_labels": 3,
    "pad_token_id": 0,
    "bos_token_id": 1,
}


def build(head, attention="sdpa", **settings):
    config = transformers.AutoConfig.for_model("tuneline", **SETTINGS | settings)
    return HEADS[head].from_config(config, attn_implementation=attention).eval()


def tokens(*shape):
    return torch.randint(2, VOCAB, shape)


def batch(head, labelled=False):
    """Four rows of six tokens, of which 6, 4, 2 and 5 are real."""
    mask = (torch.arange(6) < torch.tensor([[6], [4], [2], [5]])).long()
    inputs = {"input_ids": tokens(4, 6) * mask, "attention_mask": mask}
    if labelled and head == "sequence":
        inputs["labels"] = torch.tensor([0, 2, 1, 2])
    elif labelled:
        inputs["labels"] = torch.randint(3 if head == "token" else VOCAB, (4, 6)).masked_fill(mask == 0, -100)
    elif head == "seq2seq":
        inputs["decoder_input_ids"] = tokens(4, 5)
    return inputs


def gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)
