"""What is not known to be exact is not packed, and rounding never counts against a model."""

import numpy as np
import pytest
import torch
from torch import nn
from transformers.models.lfm2 import modeling_lfm2

import tuneline
from architectures import LORA, chain, save_twin
from plain import assert_decodes_as_alone, completion_log_probs
from support import assert_same_update, fit, make_stage, quick, write_recipe
from tuneline import UserError
from tuneline.data.example import Example, Node
from tuneline.engine.generation import cache
from tuneline.engine.layout import Layout
from tuneline.engine.packing import recurrent
from tuneline.engine.reload_check import disagreement
from tuneline.engine.scorer import Scorer

PRECISIONS = pytest.mark.parametrize(("dtype", "precision"), [(torch.float32, "fp32"), (torch.bfloat16, "bf16")])


def twin(family, folder, dtype=torch.float32):
    return save_twin(family, folder, dtype).from_pretrained(folder).eval()


def test_an_unknown_layer_falls_back_or_is_refused_by_plan(tmp_path, tiny, capsys):
    stage = make_stage(tmp_path, quick("sft", tiny("bloom"), "sample:instructions"))
    assert stage.scorer(stage.factory.build()).packed is None
    assert "BloomAttention is not a kind of layer" in capsys.readouterr().err
    with pytest.raises(UserError, match="BloomAttention is not a kind of layer"):
        make_stage(tmp_path, quick("sft", tiny("bloom"), "sample:instructions", engine="packed")).plan()


class SmearingNorm(nn.Module):
    """By its name, it treats each token alone."""

    def __init__(self, shift, share):
        super().__init__()
        self.shift, self.share = shift, share

    def forward(self, hidden):
        return hidden + self.share * nn.functional.pad(hidden, (0, 0, self.shift, -self.shift))


@PRECISIONS
def test_a_leak_that_is_smaller_than_rounding_is_found(tmp_path, dtype, precision):
    model = twin("llama", tmp_path, dtype)
    model.model.layers[1].input_layernorm = SmearingNorm(1, 0.01)
    with pytest.raises(UserError, match="change with its neighbour"):
        Scorer.checked(model, "causal", precision, "packed")


@PRECISIONS
def test_a_model_that_sees_ahead_is_refused(tmp_path, dtype, precision):
    model = twin("llama", tmp_path, dtype)
    model.model.layers[1].input_layernorm = SmearingNorm(-1, 0.3)
    with pytest.raises(UserError, match="is not causal"):
        Scorer.checked(model, "causal", precision)


@PRECISIONS
def test_wrong_positions_are_found(tmp_path, tiny, monkeypatch, dtype, precision):
    model = make_stage(tmp_path, quick("mlm", tiny("roberta"), "sample:reviews")).factory.build().to(dtype)
    assert Scorer.checked(model, "masked", precision).packed
    monkeypatch.setattr(Layout, "of", lambda model, head: Layout(head, position_offset=0))
    with pytest.raises(UserError, match=r"change with its neighbour|not the same"):
        Scorer.checked(model, "masked", precision, "packed")


def test_a_cache_that_disagrees_is_not_used(tmp_path, monkeypatch):
    model = twin("llama", tmp_path)
    assert Scorer.checked(model, "causal", "fp32").packed.decodes
    store = cache.KVCache.store
    monkeypatch.setattr(cache.KVCache, "store", lambda self, layer, slots, *new: store(self, layer, slots % 4, *new))
    assert not Scorer.checked(model, "causal", "fp32").packed.decodes


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["gpt2", "gemma4", "gpt_oss", "qwen3_5"])
def test_lora_in_bf16_is_packed_however_the_base_is_stored(tmp_path, family, stored):
    save_twin(family, tmp_path / "base", stored)
    stage = make_stage(tmp_path, chain(tmp_path, tmp_path / "base", lora=LORA, precision="bf16")["sft"])
    assert stage.scorer(stage.starting_model()).packed


def test_a_few_tokens_sent_to_other_experts_are_no_disagreement():
    expected = torch.randn(20, 50, generator=torch.Generator().manual_seed(0))
    flipped = expected + 0.01
    flipped[:3] = expected[3:6]
    assert disagreement(flipped, expected, exact=False) is None
    assert disagreement(expected + 0.3 * expected.flip(0), expected, exact=False)


@pytest.mark.parametrize("obeys", [True, False])
def test_a_kernel_gets_the_boundaries_only_if_it_keeps_them(tmp_path, monkeypatch, obeys):
    """The stand-in for causal-conv1d starts anew where `seq_idx` changes, as that kernel does."""
    reference, given = modeling_lfm2.causal_conv1d_fn, []

    def kernel(hidden, *args, seq_idx=None, **options):
        given.append(seq_idx)
        lengths = seq_idx[0].bincount().tolist() if obeys and seq_idx is not None else [hidden.shape[-1]]
        return torch.cat([reference(part, *args, **options) for part in hidden.split(lengths, -1)], -1)

    kernel.__wrapped__ = reference
    monkeypatch.setattr(modeling_lfm2, "causal_conv1d_fn", kernel)
    model, ids = twin("lfm2", tmp_path), np.arange(10, 40)
    scorer = Scorer.checked(model, "causal", "fp32")
    pair = Example.tree([Node(ids[:6]), Node(ids[6:10], 1, 0), Node(ids[10:15], 1, 0)])
    examples = [pair, Example.path(ids[20:], np.arange(10) > 0)]
    given.clear()
    scores = scorer.log_probs(examples)
    assert given and all((seq_idx is not None) == obeys for seq_idx in given)
    with torch.no_grad():
        for example, actual in zip(examples, scores, strict=True):
            np.testing.assert_allclose(actual, torch.cat(completion_log_probs(model, example)), atol=1e-5)


def test_a_hybrid_is_packed_but_decodes_through_generate(tmp_path):
    packed = Scorer.checked(twin("qwen3_5_text", tmp_path), "causal", "fp32").packed
    assert recurrent.recurrent_layers(packed.inner) and not packed.decodes


@pytest.mark.parametrize("kind", ["sft", "dpo"])
def test_the_routers_loss_is_trls(tmp_path, kind):
    save_twin("mixtral", tmp_path / "base")
    stage = chain(tmp_path, tmp_path / "base")[kind] | {"model": str(tmp_path / "base")}
    stage |= {"loss_type": "sigmoid"} if kind == "dpo" else {}
    (ours, first, losses), (theirs, _, expected) = (fit(tmp_path, stage | {"engine": e}) for e in ("packed", "trl"))
    assert losses == pytest.approx(expected, abs=1e-5) and losses[0] != pytest.approx(np.log(2), abs=1e-4)
    assert_same_update(first, *(dict(model.cpu().named_parameters()) for model in (ours, theirs)))


def test_a_soft_cap_that_trl_does_not_know_takes_the_models_own_forward_pass(tmp_path):
    save_twin("recurrent_gemma", tmp_path / "base")
    recipe = write_recipe(tmp_path, sft=chain(tmp_path, tmp_path / "base")["sft"])
    assert tuneline.run(recipe, tmp_path / "run").metrics["sft"]["engine"] == "padded"


def test_a_model_that_counts_padding_as_positions_decodes_as_alone(tmp_path):
    assert_decodes_as_alone(Scorer.checked(twin("bart", tmp_path), "causal", "fp32", "stock"))
