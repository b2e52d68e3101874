"""Each setting does what it says, and impossible ones are refused."""

import math

import pytest
import torch
from transformers import AutoConfig, AutoModel

from transformer.tiny import HEADS, SETTINGS, assert_same, batch, build, tokens


def test_the_sorting_model_has_101258_parameters():
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 256, "vocab_size": 10, "num_labels": 10}
    model = build("token", **sizes, positions="sinusoidal", final_norm=False, pad_token_id=None, bos_token_id=None)
    assert model.num_parameters() == 101_258


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("norm", "both"),
        ("activation", "swish"),
        ("positions", None),
        ("init", "he"),
        ("pooling", "last"),
        ("hidden_size", 15),
        ("num_attention_heads", 0),
        ("num_hidden_layers", 2.0),
        ("vocab_size", None),
        ("num_decoder_layers", 0),
        ("final_norm", "no"),
        ("dropout", 1.0),
        ("attention_dropout", "1e-1"),
        ("initializer_range", 0),
    ],
)
def test_a_bad_value_is_named(name, value):
    with pytest.raises(ValueError, match=f"{name} must be .*, not {value!r}"):
        AutoConfig.for_model("tuneline", **SETTINGS | {name: value})


def test_a_bad_override_on_loading_is_named(tmp_path):
    build("bare").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="norm must be"):
        AutoModel.from_pretrained(tmp_path, norm="both")


def test_heads_built_from_one_config_keep_their_own_roles():
    config = AutoConfig.for_model("tuneline", **SETTINGS)
    models = [HEADS[head].from_config(config) for head in ("causal", "seq2seq", "masked")]
    roles = [(model.config.is_decoder, model.config.is_encoder_decoder) for model in models]
    assert roles == [(True, False), (False, True), (False, False)]


def test_first_block_gets_scaled_tokens_plus_sinusoids():
    model = build("bare", hidden_size=4, positions="sinusoidal", scale_embeddings=True)
    ids = tokens(1, 30)  # longer than max_position_embeddings, which binds learned positions only
    waves = torch.tensor([[math.sin(p), math.cos(p), math.sin(p / 100), math.cos(p / 100)] for p in range(30)])
    first = model(ids, output_hidden_states=True).hidden_states[0]
    assert_same(first, 2 * model.get_input_embeddings().weight[ids] + waves)


def test_running_out_of_learned_positions_is_explained():
    with pytest.raises(ValueError, match=r"position 20 is beyond the 20 .* max_position_embeddings"):
        build("bare")(tokens(1, 21))


@pytest.mark.parametrize(("init", "std"), [("normal", 0.02), ("xavier", math.sqrt(2 / (64 + 256)))])
def test_initialisation(init, std):
    model = build("masked", init=init, initializer_range=0.02, hidden_size=64, intermediate_size=256, vocab_size=256)
    up = model.model.layers[0].feed_forward.up_proj
    assert up.weight.std().item() == pytest.approx(std, rel=0.03)
    assert model.get_input_embeddings().weight.std().item() == pytest.approx(std, rel=0.03)
    assert not up.bias.any()


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("name", ["dropout", "attention_dropout"])
def test_dropout_acts_in_training_only(name, attention):
    model, ids = build("bare", attention, **{name: 0.5}), tokens(2, 6)
    assert torch.equal(model(ids)[0], model(ids)[0])
    model.train()
    assert not torch.equal(model(ids)[0], model(ids)[0])


@pytest.mark.parametrize(
    ("pooling", "expected"),
    [("cls", [0.0, 4.0]), ("mean", [0.5, 3.0]), ("max", [1.0, 4.0]), ("attention", [0.75, 2.5])],
)
def test_pooling_worked_by_hand(pooling, expected):
    classifier = build("sequence", hidden_size=2, pooling=pooling).classifier
    if pooling == "attention":
        classifier.query.weight.data = torch.tensor([[math.log(3), 0.0]])  # weighs the two tokens 1 : 3
    hidden = torch.tensor([[[9.0, 9.0], [0.0, 4.0], [1.0, 2.0], [9.0, 9.0]]])
    assert_same(classifier.pool(hidden, torch.tensor([[0, 1, 1, 0]])), torch.tensor([expected]))
    assert_same(classifier.pool(hidden[:, 1:3]), torch.tensor([expected]))
    assert_same(classifier.pool(hidden, torch.zeros(1, 4)), torch.zeros(1, 2))


def test_a_separate_target_vocabulary():
    model = build("seq2seq", target_vocab_size=31)
    assert model(**batch("seq2seq")).logits.shape == (4, 5, 31)
    assert model.get_input_embeddings().num_embeddings == 23
    with pytest.raises(ValueError, match="one shared vocabulary"):
        model.resize_token_embeddings(40)


@pytest.mark.parametrize("head", ["masked", "causal", "seq2seq"])
def test_resizing_keeps_the_old_logits(head):
    model, inputs = build(head), batch(head)
    before = model(**inputs).logits
    model.resize_token_embeddings(30, mean_resizing=False)
    assert_same(model(**inputs).logits[..., :23], before)
    assert model(**{name: torch.full_like(ids, 29) for name, ids in inputs.items() if "ids" in name})[0].shape[-1] == 30
