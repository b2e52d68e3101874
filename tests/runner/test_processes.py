"""Two processes give what one gives, and sharded weights are saved whole."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

import tuneline
from engine.test_equivalence import text_rows, train_with_trl
from support import (
    ROOT,
    SGD,
    assert_same_update,
    both_sides,
    cli,
    every_kind,
    kinds_after_sft,
    kinds_with_scores,
    quick,
    saved_weights,
    write_recipe,
    write_rows,
)
from tuneline.recipe.bundled import bundled


def getting_worse(tmp_path, tiny):
    """Each step takes it further from its validation rows."""
    rows = {"source": [" z" * 20] * 16, "validation_source": [" the" * 9] * 8, "eval_source": [" a"] * 2}
    data = {
        key: write_rows(
            tmp_path / f"{key}.jsonl", [{"prompt": f"{n}", "completion": text} for n, text in enumerate(texts)]
        )
        for key, texts in rows.items()
    }
    return quick("sft", tiny("gpt2"), data, 3, train=SGD | {"eval_steps": 1})


@pytest.mark.slow
def test_two_processes_equal_one_in_every_kind_of_stage(tmp_path, tiny):
    stages = every_kind(tiny, dropout=0.0, **SGD, per_device_train_batch_size=2)
    stages |= {"trl": stages["dpo"] | {"engine": "trl"}, "trainer": stages["mlm"] | {"engine": "trainer"}}
    stages["sft"]["micro_batch_tokens"] = 80
    stages["trl"]["data"] = stages["dpo"]["data"] | {"limit": 23}  # whose last step is not shared evenly
    stages["merge"] = {"kind": "merge", "model": "stage:dpo"}
    stages |= kinds_after_sft(tiny, dropout=0.0, **SGD, per_device_train_batch_size=2)
    stages["swept"] = getting_worse(tmp_path, tiny) | {"sweep": {"train.learning_rate": [0.3, 0.1]}}
    cli("run", write_recipe(tmp_path, **stages), "--out", tmp_path / "two", processes=2)
    two = tuneline.run(tmp_path / "recipe.yaml", tmp_path / "two")
    result = tuneline.reproduce(two.folder / "recipe.lock.yaml", tmp_path / "one")
    assert result.agrees and result.differences == ["processes: recorded 2, now 1"]
    for name, one in result.run.metrics.items():
        assert [entry["loss"] for entry in two.metrics[name]["history"]] == pytest.approx(
            [entry["loss"] for entry in one["history"]], abs=1e-4
        )
        assert two.metrics[name]["after"] == pytest.approx(one["after"], rel=1e-4)
        torch.testing.assert_close(
            saved_weights(two.model(name)), saved_weights(result.run.model(name)), atol=2e-5, rtol=0
        )


@pytest.mark.slow
def test_two_packed_processes_equal_trl(tmp_path, tiny):
    train = SGD | {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    stages = {
        kind: quick(
            kind, tiny("mistral"), both_sides(tmp_path / kind, text_rows(kind)), train=train, micro_batch_tokens=40
        )
        for kind in ("sft", "dpo")
    }
    cli("run", write_recipe(tmp_path, **stages), "--out", tmp_path / "run", processes=2)
    run = tuneline.run(tmp_path / "recipe.yaml", tmp_path / "run")
    for kind in stages:
        expected, losses = train_with_trl(tmp_path, kind, tiny("mistral"))
        assert [entry["loss"] for entry in run.metrics[kind]["history"]] == pytest.approx(losses, abs=1e-4)
        assert_same_update(saved_weights(tiny("mistral")), saved_weights(run.model(kind)), expected)


def on_two_ranks(script, *arguments):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    paths = os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    done = subprocess.run(
        [*launch, "--nproc-per-node=2", "-m", f"simulated.{script}", *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONPATH": paths},
        timeout=400,
    )
    assert done.returncode == 0, "\n".join(line for line in done.stderr.splitlines() if "[rank1]" not in line)[-9000:]
    return done.stderr


def assert_equals_one_process(recipe, folder):
    two, one = tuneline.run(recipe, folder), tuneline.run(recipe, folder.with_name("one"))
    for name, expected in one.metrics.items():
        ours, tolerance = two.metrics[name], 2e-2 if expected.get("precision") == "bf16" else 1e-4
        assert (ours["engine"], ours["hardware"]["processes"]) == (expected["engine"], 2)
        for key in ("loss", "grad_norm"):
            histories = ([entry[key] for entry in each["history"]] for each in (ours, expected))
            assert next(histories) == pytest.approx(next(histories), rel=3 * tolerance, abs=1e-5), (name, key)
        for mine, theirs in zip(ours["validation"], expected["validation"], strict=True):
            key = "reward" if name == "grpo" else "loss"
            assert mine[key] == pytest.approx(theirs[key], rel=tolerance), name
        for moment in ("before", "after"):
            assert ours[moment].get("loss", 0) == pytest.approx(expected[moment].get("loss", 0), rel=tolerance), name
        if tolerance < 1e-3:
            assert ours["after"] == pytest.approx(expected["after"], rel=tolerance), name
        weights = saved_weights(two.model(name)), saved_weights(one.model(name))
        torch.testing.assert_close(*weights, atol=tolerance / 4, rtol=5e-6, check_dtype=False)  # ZeRO-3: 16 bits
    return two


def in_steps_of_eight(stages):
    """So that a step has the same examples in any number of processes."""
    return {name: stage if name == "merge" else stage | {"global_batch_size": 8} for name, stage in stages.items()}


@pytest.mark.slow
def test_fsdp2_equals_one_process_in_every_kind_of_stage_and_resumes(tmp_path, tiny):
    stages = every_kind(tiny, dropout=0.0, **SGD | {"max_grad_norm": 1.0}, num_train_epochs=1, eval_steps=2)
    stages |= kinds_with_scores(tiny, tmp_path, **SGD)
    stages |= kinds_after_sft(tiny, dropout=0.0, **SGD | {"max_grad_norm": 1.0}, num_train_epochs=1, eval_steps=2)
    sft, half, adam = (
        stages["sft"],
        tiny("llama", dtype=torch.bfloat16),
        {"optim": "adamw_torch_fused", "adam_epsilon": 1.0},
    )
    stages |= {
        "merge": {"kind": "merge", "model": "stage:dpo"},
        "clm": sft | {"kind": "clm", "lora": None, "data": stages["mlm"]["data"], "train": sft["train"] | adam},
        "bert": stages["mlm"] | {"model": tiny("bert"), "micro_batch_tokens": 60},
        "worse": getting_worse(tmp_path, tiny),
        "t5": stages["translation"] | {"model": tiny("t5")},
        "trl": stages["dpo"] | {"engine": "trl"},
        "half": stages["dpo"] | {"model": half, "lora": None, "precision": "bf16", "micro_batch_tokens": 150},
        "qlora": sft | {"model": half, "quantization": "4bit", "precision": "bf16"},
    }
    stages["half"]["train"] = sft["train"] | {"activation_checkpointing": True}
    recipe = write_recipe(tmp_path, **in_steps_of_eight(stages))
    on_two_ranks("fsdp", recipe, tmp_path / "two", 1)
    two = assert_equals_one_process(recipe, tmp_path / "two")
    assert {metrics["resumed_from_step"] for name, metrics in two.metrics.items() if name != "merge"} == {1}
    assert (two.metrics["worse"]["best_step"], two.metrics["worse"]["steps"]) == (1, 3)
    assert two.metrics["half"]["history"][0]["rewards/margins"] == 0  # the reference went through the same shards


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed")
def test_zero3_equals_one_process_in_every_kind_of_stage_and_resumes(tmp_path, tiny):
    stages = every_kind(tiny, dropout=0.0, optim="adamw_torch", adam_epsilon=1.0, learning_rate=0.1, num_train_epochs=1)
    stages["trl"] = stages["dpo"] | {"engine": "trl"}
    stages["half"] = stages["dpo"] | {"model": tiny("llama", dtype=torch.bfloat16), "lora": None, "precision": "bf16"}
    stages["half-lora"] = stages["half"] | {"lora": {"r": 2}, "micro_batch_tokens": 150}
    recipe = write_recipe(tmp_path, **in_steps_of_eight(stages))
    on_two_ranks("zero3", recipe, tmp_path / "two", 1)
    two = assert_equals_one_process(recipe, tmp_path / "two")
    assert [two.metrics[name]["history"][0]["rewards/margins"] for name in ("half", "half-lora")] == [0, 0]


@pytest.mark.slow
def test_two_gpus_replay_graphs_and_one_of_them_survives_running_out_of_memory(tmp_path, tiny):
    stages = every_kind(tiny, dropout=0.0, **SGD, ddp_bucket_cap_mb=1, eval_steps=2)
    recipe = write_recipe(tmp_path, **in_steps_of_eight({name: stages[name] for name in ("mlm", "sft", "dpo")}))
    said = on_two_ranks("two_gpus", recipe, tmp_path / "two")
    assert "could not be used" not in said
    assert_equals_one_process(recipe, tmp_path / "two")


@pytest.mark.slow
@pytest.mark.cuda
@pytest.mark.parametrize("config", ["fsdp2", "zero3"])
def test_sharded_launches_on_one_gpu(tmp_path, tiny, config):
    if config == "zero3":
        pytest.importorskip("deepspeed")
    stages = every_kind(tiny, dropout=0.0)
    recipe = write_recipe(tmp_path, **{name: stages[name] | {"precision": "bf16"} for name in ("mlm", "sft", "dpo")})
    launch = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--config_file",
        bundled("accelerate_configs")[config],
        "--num_processes=1",
    ]
    subprocess.run([*launch, "-m", "tuneline", "run", recipe, "--out", tmp_path / "sharded"], check=True)
    sharded, plain = (tuneline.run(recipe, tmp_path / out) for out in ("sharded", "plain"))
    for name, metrics in plain.metrics.items():
        assert sharded.metrics[name]["after"]["loss"] == pytest.approx(metrics["after"]["loss"], rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"WORLD_SIZE": "2"}, "no launcher connects them"),
        ({"ACCELERATE_USE_FSDP": "true", "ACCELERATE_USE_CPU": "true"}, "need GPUs"),
    ],
)
def test_a_launch_that_would_silently_do_something_else_is_refused(tmp_path, variables, message):
    assert message in cli("run", "tour", "--out", tmp_path, status=2, env=os.environ | variables).stderr


@pytest.mark.parametrize("path", bundled("accelerate_configs").values(), ids=lambda path: path.stem)
def test_accelerate_reads_each_launch_config(path):
    from accelerate.commands.config.config_args import load_config_from_file

    config = load_config_from_file(str(path))
    assert (config.distributed_type.value == "NO") == (config.num_processes == 1)
