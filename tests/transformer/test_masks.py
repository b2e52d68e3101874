"""What each position may see, and what it may not."""

import pytest
import torch
from transformers import AttentionInterface

from transformer.tiny import HEADS, assert_same, batch, build, tokens

both_attentions = pytest.mark.parametrize("attention", ["eager", "sdpa"])


@both_attentions
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    ("head", "pooling"), [(head, "mean") for head in HEADS] + [("sequence", p) for p in ("cls", "max", "attention")]
)
def test_padding_and_batch_mates_change_nothing(head, pooling, side, attention):
    model, inputs = build(head, attention, pooling=pooling), batch(head)
    if side == "left":
        inputs = {name: value.flip(1) for name, value in inputs.items()}
    together = model(**inputs)[0]
    for row, real in enumerate(inputs["attention_mask"].bool()):
        target = {"decoder_input_ids": inputs["decoder_input_ids"][row, None]} if head == "seq2seq" else {}
        alone = model(inputs["input_ids"][row, real][None], **target)[0][0]
        assert_same(together[row] if head in ("sequence", "seq2seq") else together[row, real], alone)


@both_attentions
@pytest.mark.parametrize("head", ["causal", "seq2seq"])
def test_each_position_sees_its_past_and_not_its_future(head, attention):
    model, vectors = build(head, attention), torch.randn(1, 5, 16, requires_grad=True)
    if head == "causal":
        logits = model(inputs_embeds=vectors).logits
    else:
        logits = model(tokens(1, 4), decoder_inputs_embeds=vectors).logits
    seen = [torch.autograd.grad(logits[0, at].sum(), vectors, retain_graph=True)[0][0].any(-1) for at in range(5)]
    assert torch.equal(torch.stack(seen), torch.ones(5, 5, dtype=torch.bool).tril())


@pytest.mark.parametrize("positions", ["none", "sinusoidal", "learned"])
def test_only_positions_break_permutation_equivariance(positions):
    model, ids, order = build("bare", positions=positions), tokens(3, 8), torch.randperm(8)
    assert torch.allclose(model(ids[:, order])[0], model(ids)[0][:, order], atol=1e-5) == (positions == "none")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@both_attentions
@pytest.mark.parametrize("head", ["sequence", "causal", "seq2seq"])
def test_a_fully_masked_row_gives_no_nan(head, attention, dtype):
    model, inputs = build(head, attention, pooling="max").to(dtype), batch(head, labelled=True)
    inputs["attention_mask"][1] = 0
    output = model(**inputs)
    output.loss.backward()
    assert output.logits.isfinite().all()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


def test_masks_follow_rows_when_there_are_as_many_rows_as_heads():
    model, inputs = build("bare", "eager", num_attention_heads=4), batch("bare")
    real = inputs["attention_mask"].bool()
    for weights in model(**inputs, output_attentions=True).attentions:
        assert torch.equal(weights > 0, real[:, None, None].expand(4, 4, 6, 6))
    with pytest.raises(ValueError, match=r"not \[4, 1, 6\]"):
        model(inputs["input_ids"], real[:, None])


def test_eager_returns_all_three_kinds_of_weights():
    output = build("seq2seq", "eager", num_decoder_layers=3)(**batch("seq2seq"), output_attentions=True)
    assert torch.stack(output.encoder_attentions).shape == (2, 4, 2, 6, 6)
    assert torch.stack(output.decoder_attentions).shape == (3, 4, 2, 5, 5)
    assert_same(torch.stack(output.cross_attentions).sum(-1), torch.ones(3, 4, 2, 5))


def attend_within_examples(module, query, key, value, attention_mask, *, scaling, dropout, lengths, **kwargs):
    assert attention_mask is None
    query_lengths, source_lengths = lengths
    key_lengths = source_lengths if module.is_cross_attention else query_lengths
    examples = zip(query.split(query_lengths, 2), key.split(key_lengths, 2), value.split(key_lengths, 2), strict=True)
    attend = torch.nn.functional.scaled_dot_product_attention
    mixed = [attend(*example, is_causal=module.is_causal, scale=scaling, dropout_p=dropout) for example in examples]
    return torch.cat(mixed, 2).transpose(1, 2), None


AttentionInterface.register("within_examples", attend_within_examples)
SOURCES, TARGETS = [9, 3, 12], [4, 15, 6]  # each adds up to more than max_position_embeddings


def pack(lengths):
    return {"input_ids": tokens(1, sum(lengths)), "position_ids": torch.cat([torch.arange(n) for n in lengths])[None]}


@pytest.mark.parametrize("head", ["masked", "token", "causal"])
def test_a_registered_attention_function_can_pack_examples(head):
    model, row = build(head), pack(SOURCES)
    expected = torch.cat([model(ids).logits for ids in row["input_ids"].split(SOURCES, 1)], 1)
    model.set_attn_implementation("within_examples")
    assert_same(model(**row, lengths=(SOURCES, None), use_cache=False).logits, expected)


def test_a_registered_attention_function_can_pack_pairs():
    model, source, target = build("seq2seq"), pack(SOURCES), pack(TARGETS)
    pairs = zip(source["input_ids"].split(SOURCES, 1), target["input_ids"].split(TARGETS, 1), strict=True)
    expected = torch.cat([model(ids, decoder_input_ids=decoder_ids).logits for ids, decoder_ids in pairs], 1)
    model.set_attn_implementation("within_examples")
    memory = model.get_encoder()(**source, lengths=(SOURCES, None)).last_hidden_state
    decoded = model.get_decoder()(**target, encoder_hidden_states=memory, use_cache=False, lengths=(TARGETS, SOURCES))
    assert_same(model.get_output_embeddings()(decoded.last_hidden_state), expected)


@pytest.mark.parametrize("positions", ["learned", "sinusoidal"])
@pytest.mark.parametrize("head", HEADS)
def test_the_packed_forward_reads_no_tensor_value_on_the_host(head, positions):
    # Tensors on the meta device have no values, so .item() or a branch on one raises.
    model = build(head, "within_examples", positions=positions).to("meta").train()
    row = {name: value.to("meta") for name, value in pack(SOURCES).items()}
    target = {f"decoder_{name}": value for name, value in row.items()} if head == "seq2seq" else {}
    assert model(**row, **target, lengths=(SOURCES, SOURCES))[0].is_meta
