"""Two processes give what one gives, and sharded weights are saved whole."""

import os
import subprocess
import sys

import pytest
import torch

import tuneline
from engine.test_equivalence import text_rows, train_with_trl
from support import ROOT, SGD, assert_same_update, both_sides, cli, every_kind, quick, saved_weights, write_recipe
from tuneline.recipe.bundled import bundled


@pytest.mark.slow
def test_two_processes_equal_one_in_every_kind_of_stage(tmp_path, tiny):
    stages = every_kind(tiny, dropout=0.0, **SGD, per_device_train_batch_size=2)
    stages |= {"trl": stages["dpo"] | {"engine": "trl"}, "trainer": stages["mlm"] | {"engine": "trainer"}}
    stages["sft"]["micro_batch_tokens"] = 80
    stages["merge"] = {"kind": "merge", "model": "stage:dpo"}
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


@pytest.mark.slow
def test_a_packed_step_on_a_sharded_model_and_its_saved_adapter(tmp_path, tiny):
    lora = {"r": 2, "target_modules": "all-linear"}
    data = both_sides(tmp_path, text_rows("sft")[:4])
    first = tuneline.run(write_recipe(tmp_path, a=quick("sft", tiny("llama"), data, lora=lora)), tmp_path / "first")
    stages = {
        "stacked": quick("sft", str(first.model("a")), data, 1, lora=lora, train=SGD),
        "full": quick("sft", tiny("gpt2"), data, 1, train=SGD),
    }
    recipe = write_recipe(tmp_path, **stages)
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    done = subprocess.run(
        [*launch, ROOT / "tests" / "runner" / "on_a_mesh.py", recipe, tmp_path],
        capture_output=True,
        text=True,
        env=os.environ | {"ACCELERATE_USE_CPU": "true"},
    )
    assert done.returncode == 0, done.stderr[-3000:]
    expected = tuneline.run(recipe, tmp_path / "plain")
    for name in stages:
        torch.testing.assert_close(
            saved_weights(tmp_path / name), saved_weights(expected.model(name)), atol=1e-6, rtol=0
        )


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
