"""The engine's parts, each against its plain form or a value worked by hand."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

import tuneline
from support import CONFIGS
from tuneline import UserError
from tuneline.data.example import Example
from tuneline.devices.cpu_dropout import dropout_on_cpu
from tuneline.devices.device import Device, using_device
from tuneline.engine.batching import group_padded
from tuneline.engine.packing import attention, head
from tuneline.engine.packing.batch import pack
from tuneline.engine.packing.model import PackedModel
from tuneline.engine.packing.segments import Packing, Segments
from tuneline.engine.scorer import inferring
from tuneline.models.load import load_for_inference
from tuneline.models.locate import locate_model
from tuneline.objectives.dpo import Preference

CPU = Device(torch.device("cpu"), "any")


@pytest.mark.parametrize("seed", range(24))
def test_attention_equals_one_dense_mask(seed):
    random = np.random.default_rng(seed)
    torch.manual_seed(seed)
    lengths = random.integers(1, [8, 40, 150][seed % 3], size=random.integers(1, 7))
    causal, window = bool(seed % 2), [None, 5][seed // 2 % 2]
    tokens, dropout = int(lengths.sum()), [0.0, 1e-300][seed // 12]  # any dropout takes the written-out formula
    query, key, value = (
        torch.randn(1, heads, tokens, 8, dtype=torch.double, requires_grad=True) for heads in (4, 2, 2)
    )

    owner, ahead = (
        torch.from_numpy(np.repeat(np.arange(len(lengths)), lengths)),
        torch.arange(tokens) - torch.arange(tokens)[:, None],
    )
    visible = (owner == owner[:, None]) & (ahead <= (0 if causal else tokens)) & (ahead.abs() < (window or tokens))
    expected = functional.scaled_dot_product_attention(query, key, value, visible, enable_gqa=True).transpose(1, 2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "dropout_on_cpu", lambda weights, p: weights)
        packing, layer = Packing(Segments(lengths, lengths, CPU)), SimpleNamespace(is_causal=causal)
        actual, _ = attention.packed_attention(
            layer, query, key, value, None, packing, dropout=dropout, sliding_window=window
        )

    upstream = torch.randn_like(expected)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(output, (query, key, value), upstream) for output in (actual, expected))
    )


@pytest.mark.parametrize(("scale", "softcap"), [(1.0, None), (0.5, None), (0.5, 2.0)])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("tile", [2**27, 150])
@pytest.mark.parametrize("vocab_multiple", [1, 64])
def test_the_tiled_head_equals_cross_entropy(monkeypatch, vocab_multiple, tile, smoothing, scale, softcap):
    monkeypatch.setattr(head, "_TILE", tile)
    torch.manual_seed(0)
    hidden, layer = 4 * torch.randn(11, 6, requires_grad=True), torch.nn.Linear(6, 37)
    targets, upstream = torch.randint(37, (11,)).index_fill(0, torch.tensor([3, 10]), -100), torch.randn(11)
    logits = softcap * torch.tanh(scale * layer(hidden) / softcap) if softcap else scale * layer(hidden)
    expected = -functional.cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)
    with using_device(replace(CPU, softmax_chunk=100, vocab_multiple=vocab_multiple)):
        actual = head.FusedHead(layer, scale, softcap).log_probs(hidden, targets, smoothing)
        gradients = [
            torch.autograd.grad(output, [hidden, *layer.parameters()], upstream) for output in (actual, expected)
        ]
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*gradients)


def test_logits_far_from_zero_keep_their_precision_in_bf16():
    torch.manual_seed(0)
    hidden, layer, targets = torch.randn(64, 32) + 1, torch.nn.Linear(32, 640, bias=False), torch.randint(640, (64,))
    torch.nn.init.normal_(layer.weight, -3, 0.3)
    exact = head.selective_log_softmax(layer(hidden), targets)
    with torch.autocast("cpu", torch.bfloat16):
        ours, plain = (
            head.FusedHead(layer).log_probs(hidden, targets),
            head.selective_log_softmax(layer(hidden), targets),
        )
    assert (ours - exact).abs().mean() < 0.02 < 0.1 < (plain - exact).abs().mean()


def test_dropout_has_its_rate_and_scale_and_follows_the_seed():
    values = torch.ones(400_001, requires_grad=True)
    torch.manual_seed(1)
    first, second = dropout_on_cpu(values, 0.1), dropout_on_cpu(values, 0.1)
    assert (first == 0).float().mean().item() == pytest.approx(0.1, abs=0.002)
    assert first.max().item() == pytest.approx(1 / 0.9, rel=1e-4)
    assert ((first == 0) & (second == 0)).float().mean().item() == pytest.approx(0.01, abs=0.001)
    assert torch.equal(torch.autograd.grad(first.sum(), values)[0], first)
    torch.manual_seed(1)
    assert torch.equal(dropout_on_cpu(values, 0.1), first)


def test_dpo_losses_worked_by_hand():
    def dpo_loss(policy, reference, lengths, beta, loss_type="sigmoid"):
        return Preference(beta, {loss_type: 1}).by_pair(policy, reference, lengths, -policy[::2] / 4)["loss"]

    policy, reference, lengths = torch.tensor([-10.0, -20.0]), torch.tensor([-12.0, -17.0]), torch.tensor([4, 6])
    # The ratios are +2 and -3. Sigmoid: the margin is 0.1 * 5. IPO: 2/4 + 3/6 = 1, against 1 / (2 * 0.1) = 5.
    assert dpo_loss(policy, reference, lengths, 0.1).item() == pytest.approx(math.log(1 + math.exp(-0.5)))
    assert dpo_loss(policy, reference, lengths, 0.1, "ipo").item() == pytest.approx(16)
    assert dpo_loss(policy, reference, lengths, 0.1, "sft").item() == pytest.approx(10 / 4)
    assert dpo_loss(policy, policy, lengths, 0.1).item() == pytest.approx(math.log(2))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_frozen_layers_equal_the_plain_ones_and_are_put_back(precision):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(256, 300), Conv1D(257, 300), torch.nn.Linear(257, 300, bias=False))
    torch.nn.init.normal_(model[1].bias)
    for inputs in (torch.randn(256), torch.randn(1, 1, 256), torch.randn(3, 256, 70).mT):
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
            expected = model(inputs)
        with inferring(model, precision):
            actual = model(inputs)
        torch.testing.assert_close(actual, expected, atol=1e-5 if precision == "fp32" else 0.02, rtol=0.0)
        assert model(inputs).requires_grad and not actual.requires_grad
        model[0].weight.data.mul_(-1)  # as training would: no copy may outlive its use


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert", "distilbert", "tuneline"])
def test_the_last_feed_forward_network_sees_only_what_is_in_the_loss(tiny, family):
    head = CONFIGS[family][0]
    packed, widths = PackedModel(load_for_inference(locate_model(tiny(family)), head, "fp32"), head), []
    for layer in packed.model.modules():
        if type(layer) in (torch.nn.Linear, Conv1D):
            layer.register_forward_hook(lambda _, inputs, output: widths.append((1, *output.shape)[-2:]))
    with packed.active():
        packed.log_probs(pack([Example.path(np.arange(5, 25), [0] * 17 + [1] * 3)], packed.layout, CPU))
    inner = [tokens for tokens, width in widths if width == (128 if family == "gpt2" else 64)]
    assert (inner[0], inner[-1]) == (20, 3)


@pytest.mark.parametrize("seed", range(5))
def test_a_padded_batch_keeps_to_its_budget_with_its_padding(seed):
    sizes = np.sort(np.random.default_rng(seed).pareto(1, 300) * 5 + 1).astype(int)[::-1]
    batches = group_padded(range(300), sizes, 200)
    assert [index for batch in batches for index in batch] == list(range(300))
    assert all(len(batch) == 1 or len(batch) * sizes[batch].max() <= 200 for batch in batches) and len(batches) < 100


def test_a_decoder_without_a_start_token_is_refused(tiny):
    with pytest.raises(UserError, match="set decoder_start_token_id"):
        tuneline.evaluate(tiny("t5", decoder_start_token_id=None), "translation", "sample:eng-spa")
