"""Rounded batches, CUDA graphs and compiled blocks, on a simulated GPU and on a real one."""

from functools import partial

import pytest
import torch

from simulated.graphs import TapeRecorder
from simulated.profiles import simulating
from support import SGD, assert_same_update, at_step, fit, make_stage, quick, trained_weights
from tuneline.devices.device import current_device
from tuneline.engine.packing.batch import Rounding, pack
from tuneline.engine.packing.model import PackedModel
from tuneline.engine.training import graphs
from tuneline.engine.training.steps import micro_batches

CASES = [
    ("sft", "gpt2", None, "instructions"),
    ("dpo", "mistral", None, "preferences"),
    ("mlm", "roberta", None, "instructions"),
    ("classification", "bert", None, "reviews"),
    ("classification", "tuneline", None, "reviews"),
    ("tagging", "distilbert", None, "entities"),
    ("translation", "tuneline", "seq2seq", "eng-spa"),
]


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(graphs, "STEPS_TO_REPAY_GRAPHS", 0)
    return partial(simulating, "h100")


def stage_of(kind, model, source):
    train = {
        "per_device_train_batch_size": 11,
        "weight_decay": 0.1,
        "max_grad_norm": 1.0,
        "lr_scheduler_type": "linear",
    }
    return quick(kind, model, f"sample:{source}", 5, micro_batch_tokens=200, train=SGD | train)


@pytest.mark.parametrize(("kind", "family", "head", "source"), CASES)
def test_replayed_steps_equal_plain_ones(tmp_path, tiny, gpu, capsys, kind, family, head, source):
    stage = stage_of(kind, tiny(family, head), source)
    plain, first, expected = fit(tmp_path, stage)
    with gpu() as device:
        replayed, _, losses = fit(tmp_path, stage)
    assert device.tapes and "warning" not in capsys.readouterr().err
    assert losses == pytest.approx(expected, abs=1e-5)
    assert_same_update(first, trained_weights(replayed), trained_weights(plain))


@pytest.mark.parametrize("fault", ["raises", "does nothing", "reads back", "keeps its batch"])
def test_a_graph_that_fails_is_reported_and_changes_nothing(tmp_path, tiny, gpu, monkeypatch, capsys, fault):
    stage = stage_of("sft", tiny("gpt2"), "instructions")
    plain, first, _ = fit(tmp_path, stage)
    outputs, record = PackedModel.training_outputs, TapeRecorder.record

    def refuse(*_):
        raise RuntimeError("operation not permitted when stream is capturing")

    def reading(*arguments):
        values, aux_loss = outputs(*arguments)
        return values + 0 * values.sum().item(), aux_loss

    def keeping(packed, batch, needs):  # the same on the host as in the plain run, but a constant in a graph
        values, aux_loss = outputs(packed, batch, needs)
        segments = batch.row.packing.own
        return values * (1 + (segments.cu_seqlens_q[1] - int(segments.queries[0])).abs()), aux_loss

    owner, name, faulty = {
        "raises": (TapeRecorder, "record", refuse),
        "does nothing": (TapeRecorder, "record", lambda *both: record(*both) and (lambda: None)),
        "reads back": (PackedModel, "training_outputs", reading),
        "keeps its batch": (PackedModel, "training_outputs", keeping),
    }[fault]
    monkeypatch.setattr(owner, name, faulty)
    with gpu():
        replayed, *_ = fit(tmp_path, stage)
    assert "CUDA graph could not be used" in capsys.readouterr().err
    assert_same_update(first, trained_weights(replayed), trained_weights(plain))


@pytest.mark.parametrize("faulty", [False, True])
def test_the_reference_is_replayed_unless_its_graphs_are_wrong(tmp_path, tiny, gpu, monkeypatch, faulty):
    def noting(recorder, work):
        replay, scoring = record(recorder, work), not torch.is_grad_enabled()
        return lambda: (replays.append(scoring), None if scoring and faulty else replay())

    stage, record, replays = stage_of("dpo", tiny("mistral"), "preferences"), TapeRecorder.record, []
    *_, expected = fit(tmp_path, stage)
    monkeypatch.setattr(TapeRecorder, "record", noting)
    with gpu():
        *_, losses = fit(tmp_path, stage)
    assert losses == pytest.approx(expected, abs=1e-5)
    assert (sum(replays) <= 4) == faulty  # so many are trials


def test_a_later_capture_that_fails_costs_nothing(tmp_path, tiny, gpu, monkeypatch, capsys):
    def refuse(recorder, work):
        record(recorder, work)
        raise RuntimeError("operation failed due to a previous error during capture")

    def from_now_on(loop):
        loop.engine.replay.graphs.by_shape.clear()
        monkeypatch.setattr(TapeRecorder, "record", refuse)

    stage, record = stage_of("sft", tiny("gpt2"), "instructions"), TapeRecorder.record
    plain, first, _ = fit(tmp_path, stage)
    at_step(monkeypatch, 2, from_now_on)
    with gpu():
        replayed, *_ = fit(tmp_path, stage)
    assert capsys.readouterr().err.count("no more are made") == 1
    assert_same_update(first, trained_weights(replayed), trained_weights(plain))


def test_capturing_leaves_dropout_as_it_would_have_been(tmp_path, tiny, gpu, monkeypatch):
    stage = stage_of("sft", tiny("gpt2", resid_pdrop=0.2, attn_pdrop=0.2), "instructions")
    with gpu() as device:
        replayed, first, _ = fit(tmp_path, stage)
        assert device.tapes
        monkeypatch.setattr(graphs, "_MOST_GRAPHS", 0)
        uncaptured, *_ = fit(tmp_path, stage)
    assert_same_update(first, trained_weights(replayed), trained_weights(uncaptured))


def test_a_shape_does_not_count_the_examples_and_no_segment_is_longer_than_the_longest(tmp_path, tiny):
    stage = make_stage(tmp_path, stage_of("dpo", tiny("mistral"), "preferences"))
    examples, layout = list(stage.train_examples), stage.scorer(stage.factory.build()).layout
    rounding, rest = Rounding.of(examples[:8]), {}
    for start in range(len(examples) - 8):
        for part in micro_batches(
            dict(enumerate(examples[start : start + 8])),
            stage.objective(),
            dict.fromkeys(range(8), 1),
            3 + start % 6,
            False,
        ):
            batch = pack(part.examples, layout, current_device(), rounding)
            segments = batch.row.packing.own
            assert max(segments.max_seqlen) <= rounding.longest
            sizes = segments.queries.sum(), segments.keys.sum(), len(batch.targets.ids)
            assert rest.setdefault(sizes, batch.shape()) == batch.shape()


def test_a_failed_compilation_is_reported_and_changes_nothing(tmp_path, tiny, monkeypatch, capsys):
    def broken(*_, **__):
        raise RuntimeError("no compiler")

    stage = stage_of("sft", tiny("gpt2"), "instructions")
    *_, expected = fit(tmp_path, stage)
    monkeypatch.setattr(torch, "compile", lambda *_, **__: broken)
    assert fit(tmp_path, stage | {"train": stage["train"] | {"torch_compile": True}})[2] == expected
    assert "compiling failed" in capsys.readouterr().err


def test_compiled_blocks_that_compute_something_else_are_left_out(tmp_path, tiny, monkeypatch, capsys):
    stage = stage_of("sft", tiny("gpt2"), "instructions")
    *_, expected = fit(tmp_path, stage)
    monkeypatch.setattr(
        torch, "compile", lambda forward, **_: lambda hidden, *a, **k: forward(hidden.flip(-1), *a, **k)
    )
    assert fit(tmp_path, stage | {"train": stage["train"] | {"torch_compile": True}})[2] == expected
    assert "differs from that of a plain run" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("profile", [None, "h100", "t4"])
def test_compiled_blocks_equal_plain_ones(tmp_path, tiny, monkeypatch, capsys, profile):
    """With a kernel a block is one graph, attention included. The CPU's blocks go through the real compiler."""
    stage = stage_of("dpo", tiny("mistral"), "preferences") | {"precision": "auto" if profile else "fp32"}
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    if profile:
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager", fullgraph=True))
    with simulating(profile or current_device()):
        plain, first, expected = fit(tmp_path, stage)
        compiled, _, losses = fit(tmp_path, stage | {"train": stage["train"] | {"torch_compile": True}})
    assert "warning" not in capsys.readouterr().err
    assert 1 <= torch._dynamo.utils.counters["stats"]["unique_graphs"] <= (4 if profile else 20)
    assert losses == pytest.approx(expected, abs=2e-2 if profile else 1e-4)
    assert_same_update(first, trained_weights(compiled), trained_weights(plain), 0.05 if profile else 1e-3)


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
