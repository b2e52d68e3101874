"""A run survives running out of memory, and leaves none held when it is stopped."""

import gc
import json
import weakref

import numpy as np
import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import tuneline
from simulated.profiles import simulating
from support import (
    SGD,
    assert_same_update,
    at_step,
    both_sides,
    fit,
    make_stage,
    quick,
    saved_weights,
    trained_weights,
    write_recipe,
)
from tuneline import UserError, console
from tuneline.devices.device import is_out_of_memory
from tuneline.engine import reload_check
from tuneline.engine.generation import generator
from tuneline.engine.generation.generator import Generator
from tuneline.engine.generation.sampling import Request, SamplingParams
from tuneline.engine.training import graphs, memory
from tuneline.engine.training.engine import Engine


class Card:
    """Runs out above `room` tokens: when training in the backward pass, with part of the gradient already added."""

    def __init__(self, monkeypatch, room=10**9):
        self.room, self.failures, self.seen, forward = room, 0, [], LlamaRMSNorm.forward

        def limited(norm, hidden):
            output, tokens = forward(norm, hidden), hidden.shape[:-1].numel()
            self.seen.append(tokens)
            if tokens > self.room and not output.requires_grad:
                self.fail()
            if tokens > self.room:
                output.register_hook(self.fail)
            return output

        monkeypatch.setattr(LlamaRMSNorm, "forward", limited)

    def fail(self, *_):
        self.failures += 1
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def stage_of(tiny, kind="sft", **settings):
    source = {"sft": "instructions", "dpo": "preferences"}[kind]
    train = SGD | {"per_device_train_batch_size": 12} | settings.pop("train", {})
    return quick(kind, tiny("llama"), f"sample:{source}", 4, train=train, **settings)


@pytest.mark.parametrize(
    ("kind", "engine", "replayed"),
    [("sft", "packed", False), ("sft", "packed", True), ("dpo", "packed", False), ("sft", "trl", False)],
)
def test_the_step_is_done_again_with_the_same_gradient(tmp_path, tiny, monkeypatch, capsys, kind, engine, replayed):
    stage = stage_of(tiny, kind, engine=engine)
    plain, first, expected = fit(tmp_path, stage)
    card = Card(monkeypatch)
    at_step(
        monkeypatch,
        1,
        lambda loop: (setattr(card, "room", 260), loop.engine.replay.graphs.by_shape.clear() if replayed else 0),
    )
    monkeypatch.setattr(graphs, "STEPS_TO_REPAY_GRAPHS", 0 if replayed else 200)
    with simulating("h100"):
        model, _, losses = fit(tmp_path, stage)
    said = capsys.readouterr().err
    assert 1 <= card.failures <= 5 and "out of memory" in said and "warning" not in said
    assert losses == pytest.approx(expected, abs=1e-4)
    assert_same_update(first, trained_weights(model), trained_weights(plain))


def test_the_reference_is_scored_again_too(tmp_path, tiny, monkeypatch):
    stage = stage_of(tiny, "dpo")
    *_, expected = fit(tmp_path, stage)
    card = Card(monkeypatch, 260)  # which a CPU's estimate knows nothing of
    assert fit(tmp_path, stage)[2] == pytest.approx(expected, abs=1e-4) and card.failures


def test_one_example_gets_checkpointing_and_then_a_refusal_that_keeps_the_checkpoint(tmp_path, tiny, monkeypatch):
    recipe = write_recipe(tmp_path, sft=stage_of(tiny, train={"save_steps": 1}))
    expected = tuneline.run(recipe, tmp_path / "plain")
    with monkeypatch.context() as patch:
        card = Card(patch)
        at_step(patch, 2, lambda _: setattr(card, "room", 5))
        with pytest.raises(UserError, match=r"one example of \d+ tokens does not fit.*max_length.*from step 2"):
            tuneline.run(recipe, tmp_path / "run")
    (lowered,) = tmp_path.glob("run/**/budget-*-lowered-0.json")
    budget = json.loads(lowered.read_text())
    assert budget["activation_checkpointing"]

    run_step, seen = Engine.run_step, []
    monkeypatch.setattr(Engine, "run_step", lambda self, *rest: (seen.append(self.budget), run_step(self, *rest))[1])
    resumed = tuneline.run(recipe, tmp_path / "run")
    assert seen == [memory.Budget(**budget)] * 2
    torch.testing.assert_close(saved_weights(resumed.model("sft")), saved_weights(expected.model("sft")))


def test_the_probe_approves_no_more_than_it_ran(tmp_path, tiny, monkeypatch):
    card, tried = Card(monkeypatch, 400), []
    at_step(monkeypatch, 0, lambda loop: tried.extend([loop.engine.budget.tokens, card.failures, *card.seen]))
    with simulating("h100"):
        fit(tmp_path, stage_of(tiny, "dpo"))
    approved, failures, *seen = tried
    assert approved in seen and approved <= 400 and card.failures == failures > 0


@pytest.mark.parametrize("optim", ["sgd", "adamw_torch_fused", "rmsprop", "adagrad", "adafactor", "adamw_8bit"])
def test_the_reserve_is_what_the_optimizer_keeps(tmp_path, tiny, monkeypatch, optim):
    kept = []

    def measure(loop):
        states = [value for state in loop.optimization.optimizer.state.values() for value in state.values()]
        kept.append(sum(getattr(value, "nbytes", 0) for value in states) / loop.engine.model.num_parameters())

    at_step(monkeypatch, 1, measure)
    model = tiny("llama", hidden_size=128, num_hidden_layers=1, tie_word_embeddings=True, intermediate_size=4096)
    fit(tmp_path, quick("sft", model, "sample:instructions", train={"optim": optim}))
    assert kept == [pytest.approx(memory.optimizer_bytes(optim), abs=0.4)]


@pytest.mark.parametrize("engine", ["packed", "trl"])
def test_scoring_and_generating_go_on_in_smaller_batches(tmp_path, tiny, monkeypatch, engine):
    stage = make_stage(tmp_path, stage_of(tiny, engine=engine))
    scorer, examples = stage.scorer(stage.factory.build()), list(stage.train_examples)[:20]
    requests = [Request(example.prompt_ids.tolist(), seed=number) for number, example in enumerate(examples)]

    def results():
        sampled = Generator(scorer.model, "fp32", scorer.packed).generate_batch(
            requests, SamplingParams(4, temperature=1)
        )
        return np.concatenate(scorer.log_probs(examples)), sampled

    expected, card = results(), Card(monkeypatch, 200)
    log_probs, sampled = results()
    assert 2 <= card.failures <= 8 and sampled == expected[1]
    np.testing.assert_allclose(log_probs, expected[0], atol=1e-5)
    card.room = 5
    with pytest.raises(UserError, match="scoring does not fit in memory"):
        scorer.log_probs(examples)


def test_the_cache_is_sized_from_free_memory(tmp_path, tiny, monkeypatch):
    stage = make_stage(tmp_path, stage_of(tiny))
    scorer, sizes, decode = stage.scorer(stage.factory.build()), [], generator.PackedDecoder.decode
    monkeypatch.setattr(
        generator.PackedDecoder,
        "decode",
        lambda self, sampler: (sizes.append(len(sampler.sequences)), decode(self, sampler)),
    )
    with simulating("h100") as device:
        # A token has 2 layers of 2 x 16 keys and values, and 14 x 32 + 3 x 64 activations: 2,816 bytes in fp32.
        monkeypatch.setattr(type(device), "free_memory", lambda _: 2 * 2816 * 64)
        Generator(scorer.model, "fp32", scorer.packed).generate_batch([Request([5] * 14)] * 10, SamplingParams(2))
    assert sizes == [4, 4, 2]


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("MPS backend out of memory (MPS allocated: 17.92 GB, other allocations: 1.02 GB)", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_other_words_for_it(message, expected):
    assert is_out_of_memory(RuntimeError(message)) == expected


@pytest.mark.parametrize("error", [KeyboardInterrupt, UserError])
@pytest.mark.parametrize("call", [120, 900])  # while scoring or generating, and while training
def test_a_kept_traceback_does_not_keep_the_model(tmp_path, tiny, monkeypatch, error, call):
    forward, norms = LlamaRMSNorm.forward, []

    def interrupted(norm, hidden):
        norms.append(weakref.ref(norm.weight))
        if (call == 120 and len(norms) == call) or (call == 900 and torch.is_grad_enabled()):
            raise error("stop")
        return forward(norm, hidden)

    monkeypatch.setattr(LlamaRMSNorm, "forward", interrupted)
    with pytest.raises(error) as kept:
        tuneline.run(write_recipe(tmp_path, sft=stage_of(tiny)), tmp_path / "run")
    gc.collect()
    assert kept.value.__traceback__ and norms[-1]() is None


def test_a_model_that_does_not_fit_at_all_is_refused_with_what_would_help(tmp_path, tiny, monkeypatch):
    Card(monkeypatch, 0)
    with pytest.raises(UserError, match=r"the model does not fit in memory.*lora.*fsdp2"):
        tuneline.run(write_recipe(tmp_path, sft=stage_of(tiny)), tmp_path / "run")


def test_the_reload_check_holds_the_logits_of_a_few_tokens_only(tmp_path, tiny, monkeypatch):
    logits, held = reload_check.padded_logits, []
    monkeypatch.setattr(reload_check, "padded_logits", lambda *given: held.append(logits(*given)) or held[-1])
    data = both_sides(tmp_path, [{"text": f"{number} and so on " * 300} for number in range(4)])
    stage = quick("clm", tiny("llama", max_position_embeddings=600), data, 1, max_length=600)
    tuneline.run(write_recipe(tmp_path, clm=stage), tmp_path / "run")
    assert [len(each) for each in held] == [2 * 255] * 2


def test_a_sharded_run_stops_and_resumes_with_a_lower_budget(tmp_path, tiny, monkeypatch):
    recipe, card = write_recipe(tmp_path, sft=stage_of(tiny, train={"save_steps": 1})), Card(monkeypatch)

    def run_out(loop):
        loop.engine.is_independent, card.room = False, loop.engine.budget.tokens // 4

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"others were waiting.*same command goes on"):
        at_step(patch, 2, run_out)
        tuneline.run(recipe, tmp_path / "run")
    failed, card.room, budgets = max(card.seen[-5:]), 10**9, []
    at_step(monkeypatch, 2, lambda loop: budgets.append(loop.engine.budget.tokens))
    assert tuneline.run(recipe, tmp_path / "run").metrics["sft"]["resumed_from_step"] == 2
    assert budgets == [failed * 2 // 3]


def test_an_error_of_another_process_than_the_first_is_heard(monkeypatch, capsys):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setattr(console.stderr, "quiet", True)
    monkeypatch.setattr(console, "_SECONDS_FOR_THE_FIRST", 0)
    console.say_error(UserError("it does not fit"))
    assert capsys.readouterr().err == "error: it does not fit\n"
