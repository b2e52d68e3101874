"""With the same weights, outputs and gradients equal those of torch.nn."""

import pytest
import torch
from torch import nn

from transformer.tiny import assert_same, build

REAL = torch.arange(6) < torch.tensor([[6], [3]])
FUTURE = torch.ones(5, 5, dtype=torch.bool).triu(1)


def module_pairs(ours, theirs):
    return [([ours.weight], theirs.weight), ([ours.bias], theirs.bias)]


def attention_pairs(ours, theirs):
    """Each of torch's parameters, after the list of ours that make it up."""
    inputs = [ours.q_proj, ours.kv_proj] if ours.is_cross_attention else [ours.qkv_proj]
    return [
        ([linear.weight for linear in inputs], theirs.in_proj_weight),
        ([linear.bias for linear in inputs], theirs.in_proj_bias),
        *module_pairs(ours.out_proj, theirs.out_proj),
    ]


def stack_pairs(ours, theirs):
    pairs = module_pairs(ours.norm, theirs.norm)
    for block, layer in zip(ours.layers, theirs.layers, strict=True):
        pairs += attention_pairs(block.self_attention, layer.self_attn)
        pairs += module_pairs(block.self_attention_norm, layer.norm1)
        pairs += module_pairs(block.feed_forward.up_proj, layer.linear1)
        pairs += module_pairs(block.feed_forward.down_proj, layer.linear2)
        pairs += module_pairs(block.feed_forward_norm, layer.norm3 if ours.reads_encoder else layer.norm2)
        if ours.reads_encoder:
            pairs += attention_pairs(block.cross_attention, layer.multihead_attn)
            pairs += module_pairs(block.cross_attention_norm, layer.norm2)
    return pairs


@torch.no_grad()
def copy_weights(pairs):
    for ours, theirs in pairs:
        for weight in ours:
            weight += 0.1 * torch.randn_like(weight)  # or all biases would be equal, and all norms
        theirs.copy_(torch.cat(ours))


def assert_same_outputs_and_gradients(actual, expected, pairs, inputs):
    assert_same(actual, expected)
    direction = torch.randn_like(actual) / 4
    our_inputs = torch.autograd.grad(actual, inputs, direction, retain_graph=True)
    assert_same(our_inputs, torch.autograd.grad(expected, inputs, direction, retain_graph=True))
    actual.backward(direction)
    expected.backward(direction)
    for ours, theirs in pairs:
        assert_same(torch.cat([weight.grad for weight in ours]), theirs.grad)


@pytest.mark.parametrize("cross", [False, True])
def test_attention_equals_multihead_attention(cross):
    block = build("seq2seq", "eager").decoder.layers[0]
    ours = block.cross_attention if cross else block.self_attention
    theirs = nn.MultiheadAttention(16, 2, batch_first=True)
    pairs = attention_pairs(ours, theirs)
    copy_weights(pairs)
    keys = torch.randn(2, 6, 16, requires_grad=True)
    queries = torch.randn(2, 5, 16, requires_grad=True) if cross else keys
    inputs = (queries, keys) if cross else (keys,)

    actual, weights = ours(*inputs, mask=REAL[:, None, None])
    expected, expected_weights = theirs(queries, keys, keys, key_padding_mask=~REAL, average_attn_weights=False)

    assert_same(weights, expected_weights)
    assert_same_outputs_and_gradients(actual, expected, pairs, inputs)


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("activation", ["relu", "gelu"])
@pytest.mark.parametrize("norm", ["pre", "post"])
def test_encoder_decoder_equals_transformer(norm, activation, attention):
    ours = build(
        "seq2seq", attention, norm=norm, activation=activation, positions="none", num_decoder_layers=3, init="xavier"
    )
    theirs = nn.Transformer(16, 2, 2, 3, 24, 0.0, activation, batch_first=True, norm_first=norm == "pre")
    pairs = stack_pairs(ours.get_encoder(), theirs.encoder) + stack_pairs(ours.get_decoder(), theirs.decoder)
    assert len(pairs) == len(list(theirs.parameters()))
    copy_weights(pairs)
    source, target = torch.randn(2, 6, 16, requires_grad=True), torch.randn(2, 5, 16, requires_grad=True)

    output = ours(inputs_embeds=source, attention_mask=REAL, decoder_inputs_embeds=target, output_hidden_states=True)
    expected = theirs(source, target, tgt_mask=FUTURE, src_key_padding_mask=~REAL, memory_key_padding_mask=~REAL)

    assert_same_outputs_and_gradients(output.decoder_hidden_states[-1], expected, pairs, (source, target))
