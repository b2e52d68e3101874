"""The cache changes the cost of generation and nothing else."""

import pytest
import torch

from transformer.tiny import assert_same, batch, build, tokens

MODELS = {
    "causal": ("causal", {}),
    "seq2seq": ("seq2seq", {"positions": "sinusoidal"}),
    "deep decoder, own vocabulary": ("seq2seq", {"num_decoder_layers": 3, "target_vocab_size": 31}),
    "shallow decoder": ("seq2seq", {"num_decoder_layers": 1, "norm": "post"}),
}
SEARCHES = {"greedy": {}, "sampling": {"do_sample": True}, "beams": {"num_beams": 3}}


def left_padded():
    return {name: value.flip(1) for name, value in batch("causal").items()}


@pytest.mark.parametrize(("seed", "attention"), [(0, "eager"), (1, "sdpa"), (2, "sdpa")])
@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("name", MODELS)
def test_cached_generation_equals_uncached(name, search, seed, attention):
    torch.manual_seed(seed)
    head, settings = MODELS[name]
    model, inputs = build(head, attention, tie_word_embeddings=False, **settings), left_padded()
    options = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True, **SEARCHES[search]}
    results = []
    for use_cache in (True, False):
        torch.manual_seed(seed)
        results.append(model.generate(**inputs, **options, use_cache=use_cache))
    cached, uncached = results
    assert cached.cache.get_seq_length() > 0
    assert torch.equal(cached.sequences, uncached.sequences)
    assert_same(cached.logits, uncached.logits)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("head", ["causal", "seq2seq"])
def test_greedy_generation_in_a_batch_equals_a_plain_loop(head, cache):
    model, inputs = build(head, tie_word_embeddings=False), left_padded()
    generated = model.generate(**inputs, max_new_tokens=5, cache_implementation=cache)
    for row, real in enumerate(inputs["attention_mask"].bool()):
        prompt = inputs["input_ids"][row, real][None]
        text = prompt if head == "causal" else torch.tensor([[model.config.bos_token_id]])
        for _ in range(5):
            output = model(text) if head == "causal" else model(prompt, decoder_input_ids=text)
            text = torch.cat([text, output.logits[:, -1:].argmax(-1)], 1)
        assert torch.equal(generated[row, -5:], text[0, -5:])


def test_the_source_is_encoded_and_projected_once():
    model, calls = build("seq2seq"), []
    model.get_encoder().register_forward_hook(lambda *_: calls.append("encoder"))
    model.get_decoder().layers[1].cross_attention.kv_proj.register_forward_hook(lambda *_: calls.append("keys"))
    model.generate(tokens(2, 4), max_new_tokens=5)
    assert calls == ["encoder", "keys"]


@pytest.mark.filterwarnings("ignore:.*past_key_values")
@pytest.mark.parametrize("name", ["cache", "past_key_values"])
def test_a_forward_continues_from_a_cache_under_either_name(name):
    model, ids = build("causal"), tokens(2, 7)
    cache = model(ids[:, :4]).cache
    assert_same(model(ids[:, 4:], **{name: cache}).logits, model(ids).logits[:, 4:])


def test_logits_to_keep():
    model, ids = build("causal"), tokens(2, 7)
    logits = model(ids).logits
    assert_same(model(ids, logits_to_keep=2).logits, logits[:, -2:])
    assert_same(model(ids, logits_to_keep=torch.tensor([0, 3])).logits, logits[:, [0, 3]])


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        ({"decoder_start_token_id": 9}, [9, 5, 6, 0]),
        ({}, [1, 5, 6, 0]),
        ({"bos_token_id": None}, [0, 5, 6, 0]),
        ({"bos_token_id": None, "pad_token_id": None, "eos_token_id": 2}, [2, 5, 6, 2]),
    ],
)
def test_training_and_generation_start_the_decoder_from_the_same_token(ids, expected):
    model = build("seq2seq", **ids)
    assert model.prepare_decoder_input_ids_from_labels(torch.tensor([[5, 6, -100, -100]])).tolist() == [expected]
    assert model.generate(tokens(1, 3), max_new_tokens=1)[0, 0] == expected[0]


def test_missing_decoder_inputs_are_explained():
    model, ids = build("seq2seq", bos_token_id=None, pad_token_id=None), tokens(1, 3)
    with pytest.raises(ValueError, match="set decoder_start_token_id"):
        model(ids, labels=ids)
    with pytest.raises(ValueError, match="pass labels"):
        model(ids)
    with pytest.raises(ValueError, match="needs encoder_hidden_states"):
        model.get_decoder()(ids)
