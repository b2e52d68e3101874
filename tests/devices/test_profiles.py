"""Every kind of stage on every simulated device, beside the same run on the CPU in fp32."""

import pytest
import torch
import transformers

import tuneline
from simulated.graphs import NoReadingBack
from simulated.profiles import PROFILES, simulating
from support import (
    SGD,
    assert_same_update,
    every_kind,
    fit,
    kinds_after_sft,
    kinds_with_scores,
    quick,
    saved_weights,
    trained_weights,
    write_recipe,
)
from tuneline import UserError
from tuneline.engine.training import graphs
from tuneline.engine.training.packed import PackedEngine
from tuneline.recipe import documents

PRECISIONS = dict.fromkeys(PROFILES, "bf16") | {"t4": "fp16", "apple": "fp32"}
LORA = {"r": 2, "lora_alpha": 4, "target_modules": "all-linear"}


def all_stages(tiny):
    stages = every_kind(
        tiny,
        dropout=0.0,
        **SGD,
        num_train_epochs=1,
        per_device_train_batch_size=8,
        eval_steps=2,
        load_best_model_at_end=False,
    )
    stages["clm"] = stages["sft"] | {"kind": "clm", "lora": None, "data": stages["mlm"]["data"]}
    return stages | {"merge": {"kind": "merge", "model": "stage:dpo"}}


@pytest.fixture(scope="module")
def plain(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("plain")
    return tuneline.run(write_recipe(folder, **all_stages(tiny)), folder / "run")


@pytest.mark.slow
@pytest.mark.parametrize("profile", PROFILES)
def test_every_kind_of_stage_equals_the_plain_run(tmp_path, tiny, plain, monkeypatch, capsys, profile):
    monkeypatch.setattr(graphs, "STEPS_TO_REPAY_GRAPHS", 0)
    stages = {name: stage | {"precision": "auto"} for name, stage in all_stages(tiny).items()}
    with simulating(profile) as device:
        run = tuneline.run(write_recipe(tmp_path, **stages), tmp_path / "run")
    assert bool(device.tapes) == bool(device.kernels) and "could not be used" not in capsys.readouterr().err
    tolerance = {"bf16": 2e-2, "fp16": 3e-3, "fp32": 1e-4}[PRECISIONS[profile]]
    for name, expected in plain.metrics.items():
        ours = run.metrics[name]
        assert name == "merge" or (ours["precision"], ours["engine"]) == (PRECISIONS[profile], "packed")
        for key in ("loss", "grad_norm"):
            assert [entry[key] for entry in ours["history"]] == pytest.approx(
                [entry[key] for entry in expected["history"]], rel=tolerance * (1 if key == "loss" else 3)
            )
        assert ours["after"].get("loss", 0) == pytest.approx(expected["after"].get("loss", 0), rel=tolerance)
        weights = saved_weights(run.model(name)), saved_weights(plain.model(name))
        torch.testing.assert_close(*weights, atol=tolerance / 4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("profile", ["t4", "h100", "apple"])
def test_the_other_kinds_equal_the_plain_run(tmp_path, tiny, monkeypatch, capsys, profile):
    """In fp32, since rounding would now and then change a sample, and with it all that follows."""
    monkeypatch.setattr(graphs, "STEPS_TO_REPAY_GRAPHS", 0)
    stages = kinds_after_sft(tiny, dropout=0.0, **SGD, num_train_epochs=1)
    stages["orpo"] = stages["kto"] | {"kind": "dpo", "loss_type": "orpo"}
    recipe = write_recipe(tmp_path, **(stages := stages | kinds_with_scores(tiny, tmp_path, **SGD)))
    plain = tuneline.run(recipe, tmp_path / "plain")
    with simulating(profile) as device:
        run = tuneline.run(recipe, tmp_path / "run")
        in_half = tuneline.run(recipe, tmp_path / "half", [f"{name}.precision=auto" for name in stages])
    assert bool(device.tapes) == bool(device.kernels) and "could not be used" not in capsys.readouterr().err
    for name, expected in plain.metrics.items():
        assert run.metrics[name]["after"] == pytest.approx(expected["after"], abs=1e-3, rel=1e-4)
        torch.testing.assert_close(
            saved_weights(run.model(name)), saved_weights(plain.model(name)), atol=1e-4, rtol=1e-4
        )
        assert (in_half.metrics[name]["precision"], in_half.metrics[name]["engine"]) == (PRECISIONS[profile], "packed")


@pytest.mark.parametrize("profile", ["t4", "h100", "apple"])
@pytest.mark.parametrize(
    ("kind", "family", "source", "settings"),
    [
        ("dpo", "mistral", "preferences", {"lora": LORA}),
        ("sft", "llama", "instructions", {"lora": LORA, "quantization": "4bit"}),
        ("mlm", "modernbert", "instructions", {}),
        ("classification", "bert", "reviews", {"class_weights": "balanced"}),
    ],
)
def test_nothing_is_read_back_in_a_micro_batch(tmp_path, tiny, monkeypatch, profile, kind, family, source, settings):
    accumulate, calls = PackedEngine.accumulate, []

    def guarded(*arguments):
        with NoReadingBack():
            calls.append(accumulate(*arguments))
        return calls[-1]

    monkeypatch.setattr(PackedEngine, "accumulate", guarded)
    with simulating(profile):
        fit(tmp_path, quick(kind, tiny(family), f"sample:{source}", 1, precision="auto", **settings))
    assert calls


@pytest.mark.parametrize(
    ("profile", "model_type", "stored", "expected"),
    [
        ("t4", "mistral", torch.bfloat16, "fp16"),
        ("t4", "gpt2", None, "fp16"),
        ("t4", "gemma3_text", torch.bfloat16, "fp32"),
        ("t4", "t5", None, "fp32"),
        ("h100", "llama", torch.float16, "bf16"),
        ("apple", "llama", torch.float16, "fp16"),
        ("apple", "llama", torch.bfloat16, "bf16"),
        ("apple", "gpt2", torch.float32, "fp32"),
    ],
)
def test_the_precision_that_auto_stands_for(profile, model_type, stored, expected):
    config = transformers.AutoConfig.for_model(model_type, dtype=stored)
    assert PROFILES[profile].resolve_precision("auto", config) == expected


@pytest.mark.parametrize("engine", ["packed", "trl"])
def test_a_step_whose_gradients_overflow_fp16_is_done_again(tmp_path, tiny, monkeypatch, engine):
    stage = quick("sft", tiny("llama"), "sample:instructions", 3, train=SGD, engine=engine)
    expected, first, losses = fit(tmp_path, stage)
    scaler = torch.amp.GradScaler
    monkeypatch.setattr(torch.amp, "GradScaler", lambda device: scaler(device, init_scale=2.0**26))
    with simulating("t4"):
        model, _, ours = fit(tmp_path, stage | {"precision": "auto"})
    assert ours == pytest.approx(losses, rel=2e-3)
    assert_same_update(first, trained_weights(model), trained_weights(expected), 0.01)


def test_a_model_that_overflows_fp16_is_refused_before_training(tmp_path, tiny):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny("llama"))
    model.model.layers[0].mlp.up_proj.weight.data *= 1e6
    model.save_pretrained(tmp_path / "model")
    transformers.AutoTokenizer.from_pretrained(tiny("llama")).save_pretrained(tmp_path / "model")
    recipe = write_recipe(tmp_path, sft=quick("sft", str(tmp_path / "model"), "sample:instructions", precision="auto"))
    with simulating("t4"), pytest.raises(UserError, match=r"overflow in fp16.*fp32"):
        tuneline.run(recipe, tmp_path / "run")


@pytest.mark.parametrize("quantization", [None, "4bit"])
@pytest.mark.parametrize(("profile", "stored"), [("t4", torch.bfloat16), ("h100", torch.float16)])
def test_a_base_stored_in_the_other_half_type_stays_half(tmp_path, tiny, monkeypatch, profile, stored, quantization):
    monkeypatch.setattr(graphs, "STEPS_TO_REPAY_GRAPHS", 0)
    stage = quick("sft", tiny("llama", dtype=stored), "sample:instructions", lora=LORA, quantization=quantization)
    *_, expected = fit(tmp_path, stage)
    with simulating(profile) as device:
        model, _, losses = fit(tmp_path, stage | {"precision": "auto"})
    frozen = {weight.dtype for weight in model.parameters() if not weight.requires_grad} - {torch.uint8}
    assert frozen == {torch.float16, torch.bfloat16} - {stored} and device.tapes
    assert losses == pytest.approx(expected, rel=5e-3)


def test_a_lock_that_ran_in_fp32_on_a_t4_repeats_in_fp32(tmp_path, tiny):
    run = tuneline.run(write_recipe(tmp_path, a=quick("mlm", tiny("bert"), "sample:reviews")), tmp_path / "run")
    lock = documents.read(path := run.folder / "recipe.lock.yaml")
    lock["recipe"]["stages"]["a"]["precision"] = "auto"
    lock["results"]["a"]["hardware"] |= {"device": "cuda", "name": "Tesla T4"}
    path.write_text(documents.dump(lock))
    with simulating("t4"):
        again = tuneline.reproduce(path, tmp_path / "again")
    assert again.agrees and again.run.metrics["a"]["precision"] == "fp32"
