"""Rounded batches and the replay of recorded passes. On a CPU a "graph" is the same work on the same fixed tensors."""

from itertools import pairwise

import pytest
import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention

from support import SGD, assert_same_update, both_sides, fit, quick, tokenizer_for, trained_weights
from tuneline.devices.device import current_device
from tuneline.engine.packing import attention
from tuneline.engine.training import graphs
from tuneline.engine.training.packed import PackedEngine

CASES = [
    ("sft", "gpt2", None, "instructions"),
    ("dpo", "mistral", None, "preferences"),
    ("mlm", "roberta", None, "instructions"),
    ("classification", "bert", None, "reviews"),
    ("classification", "tuneline", None, "reviews"),
    ("tagging", "distilbert", None, "entities"),
    ("translation", "tuneline", "seq2seq", "eng-spa"),
]


class Rerun:
    def __init__(self, fault=None):
        self.recorded, self.fault = 0, fault

    def warm_up(self, work):
        return work()

    def record(self, work):
        self.recorded += 1
        if self.fault == "raises" and self.recorded == 2:
            raise RuntimeError("operation not permitted when stream is capturing")
        return (lambda: None) if self.fault == "wrong" and self.recorded == 2 else work


def flash_by_formula(query, key, value, segments, options):
    """Like the GPU's kernel, it knows the batch only through tensors."""
    key, value = (attention._gathered(tokens, segments.key_index) for tokens in (key, value))
    bounds = [pairwise(edges.tolist()) for edges in (segments.cu_seqlens_q, segments.cu_seqlens_k)]
    mixed = []
    for (a, b), (c, d) in zip(*bounds, strict=True):
        visible = torch.ones(b - a, d - c, dtype=torch.bool)
        if options.causal:
            visible = visible.tril(d - c - b + a).triu(d - c - b + a + 1 - (options.window or d))
        parts = (part.transpose(0, 1) for part in (query[a:b], key[c:d], value[c:d]))
        mixed.append(
            scaled_dot_product_attention(*parts, visible, options.dropout, scale=options.scale, enable_gqa=True)
        )
    return torch.cat(mixed, dim=1).transpose(0, 1)


def with_replay(monkeypatch, recorder):
    monkeypatch.setattr(attention, "blockwise", flash_by_formula)
    fit_to_device = PackedEngine.fit_to_device
    monkeypatch.setattr(
        PackedEngine,
        "fit_to_device",
        lambda self, *given: (fit_to_device(self, *given), self.start_replaying(recorder)),
    )


def stage_of(kind, model, source):
    train = {
        "per_device_train_batch_size": 11,
        "weight_decay": 0.1,
        "max_grad_norm": 1.0,
        "lr_scheduler_type": "linear",
    }
    return quick(kind, model, f"sample:{source}", 5, micro_batch_tokens=200, train=SGD | train)


@pytest.mark.parametrize(("kind", "family", "head", "source"), CASES)
def test_replayed_steps_equal_plain_ones(tmp_path, tiny, monkeypatch, capsys, kind, family, head, source):
    stage = stage_of(kind, tiny(family, head), source)
    plain, first, expected = fit(tmp_path, stage)
    with_replay(monkeypatch, recorder := Rerun())
    replayed, _, losses = fit(tmp_path, stage)
    assert recorder.recorded and "warning" not in capsys.readouterr().err
    assert losses == pytest.approx(expected, abs=1e-5)
    assert_same_update(first, trained_weights(replayed), trained_weights(plain))


@pytest.mark.parametrize("fault", ["raises", "wrong"])
def test_a_failed_capture_is_reported_and_changes_nothing(tmp_path, tiny, monkeypatch, capsys, fault):
    stage = stage_of("sft", tiny("gpt2"), "instructions")
    plain, first, _ = fit(tmp_path, stage)
    with_replay(monkeypatch, Rerun(fault))
    replayed, *_ = fit(tmp_path, stage)
    assert "CUDA graph could not be used" in capsys.readouterr().err
    assert_same_update(first, trained_weights(replayed), trained_weights(plain))


def test_capturing_leaves_dropout_as_it_would_have_been(tmp_path, tiny, monkeypatch):
    stage = stage_of("sft", tiny("gpt2", resid_pdrop=0.2, attn_pdrop=0.2), "instructions")
    with_replay(monkeypatch, Rerun())
    replayed, first, _ = fit(tmp_path, stage)
    monkeypatch.setattr(graphs, "_MOST_GRAPHS", 0)
    uncaptured, *_ = fit(tmp_path, stage)
    assert_same_update(first, trained_weights(replayed), trained_weights(uncaptured))


def test_a_failed_compilation_is_reported_and_changes_nothing(tmp_path, tiny, monkeypatch, capsys):
    def broken(*_, **__):
        raise RuntimeError("no compiler")

    stage = stage_of("sft", tiny("gpt2"), "instructions")
    *_, expected = fit(tmp_path, stage)
    monkeypatch.setattr(torch, "compile", lambda *_, **__: broken)
    assert fit(tmp_path, stage | {"train": stage["train"] | {"torch_compile": True}})[2] == expected
    assert "compiling failed" in capsys.readouterr().err


@pytest.mark.slow
def test_compiled_blocks_equal_plain_ones(tmp_path, tiny, capsys):
    stage = stage_of("dpo", tiny("mistral"), "preferences")
    plain, first, expected = fit(tmp_path, stage)
    torch._dynamo.utils.counters.clear()
    compiled, _, losses = fit(tmp_path, stage | {"train": stage["train"] | {"torch_compile": True}})
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] and "warning" not in capsys.readouterr().err
    assert losses == pytest.approx(expected, abs=1e-4)
    assert_same_update(first, trained_weights(compiled), trained_weights(plain), 1e-3)


@pytest.mark.cuda
@pytest.mark.parametrize("mode", ["packed", "replayed", "compiled"])
@pytest.mark.parametrize(("kind", "family", "head", "source"), CASES)
def test_on_a_gpu_every_mode_equals_the_padded_model(
    tmp_path, tiny, monkeypatch, capsys, mode, kind, family, head, source
):
    stage = stage_of(kind, tiny(family, head), source) | {"precision": "bf16"}
    stock = {"engine": "trl" if kind in ("sft", "dpo") else "trainer", "micro_batch_tokens": None}
    padded, first, expected = fit(tmp_path, stage | stock)
    monkeypatch.setattr(graphs, "STEPS_TO_REPAY_GRAPHS", 10**9 if mode == "packed" else 0)
    ours, _, losses = fit(
        tmp_path, stage | {"engine": "packed", "train": stage["train"] | {"torch_compile": mode == "compiled"}}
    )
    assert "warning" not in capsys.readouterr().err
    assert losses == pytest.approx(expected, rel=0.02)
    assert_same_update(first, trained_weights(ours), trained_weights(padded), 0.05)


@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sft", "dpo"])
@pytest.mark.parametrize(("quantization", "gibibytes"), [("4bit", 8), (None, 24)])
def test_mistral_7b_fits_under_a_memory_cap(tmp_path, tiny, kind, quantization, gibibytes):
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.MistralConfig(vocab_size=32768, sliding_window=None), dtype=torch.bfloat16
        )
    model.save_pretrained(tmp_path / "mistral")
    del model
    current_device().release_memory()
    tokenizer_for("mistral").save_pretrained(tmp_path / "mistral")
    data = both_sides(
        tmp_path, [{"prompt": f"Count {n}:", "chosen": " one" * 600, "rejected": " two" * 600} for n in range(16)]
    )
    lora = {"r": 16, "target_modules": "all-linear"}
    stage = quick(
        kind,
        str(tmp_path / "mistral"),
        data,
        max_length=512,
        lora=lora,
        quantization=quantization,
        precision="bf16",
        train={"per_device_train_batch_size": 16, "learning_rate": 1e-5},
    )
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_per_process_memory_fraction(min(1.0, gibibytes * 2**30 / torch.cuda.mem_get_info()[1]))
    try:
        assert len(fit(tmp_path, stage)[2]) == 2
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.max_memory_reserved() <= gibibytes * 2**30
