"""Files that were damaged, edited at a bad moment, or are not the run's own."""

import os
import shutil
import signal

import pytest
import torch

import tuneline
from support import at_step, quick, sample, saved_weights, write_recipe, write_rows
from tuneline import UserError, integrity
from tuneline.data.sources import files
from tuneline.errors import Interrupted
from tuneline.recipe import documents
from tuneline.stages.trained import TrainedStage


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def flip(path):
    contents = bytearray(path.read_bytes())
    contents[-5] ^= 1
    path.write_bytes(contents)


def remove(path):
    path.unlink()


@pytest.fixture(scope="module")
def runs(tmp_path_factory, tiny):
    """A folder with a recipe, its `whole` run, and one `stopped` with checkpoints at steps 2 and 3."""
    folder, data = tmp_path_factory.mktemp("runs"), {"source": "sample:preferences", "eval_limit": 1}
    recipe = write_recipe(
        folder, only=quick("dpo", tiny("gpt2"), data, 4, train={"save_steps": 2, "save_total_limit": 2})
    )
    tuneline.run(recipe, folder / "whole")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Interrupted):
        at_step(patch, 2, lambda _: os.kill(os.getpid(), signal.SIGTERM))
        tuneline.run(recipe, folder / "stopped")
    return folder


def run_to_the_same_end(runs, out):
    run = tuneline.run(runs / "recipe.yaml", out)
    expected = saved_weights(runs / "whole" / "only" / "model")
    torch.testing.assert_close(saved_weights(run.model("only")), expected, atol=0, rtol=0)
    return run.metrics["only"]


@pytest.mark.parametrize(
    ("name", "damage", "sealed"),
    [
        ("trained.safetensors", flip, True),
        ("optimizer.pt", remove, True),
        (integrity.SEAL, cut, True),
        *((name, cut, False) for name in ("trained.safetensors", "optimizer.pt", "trainer_state.json")),
        ("scheduler.pt", remove, False),
    ],
)
def test_a_damaged_checkpoint_is_named_and_passed_over(tmp_path, runs, capsys, name, damage, sealed):
    checkpoint = shutil.copytree(runs / "stopped", tmp_path / "run") / "only" / "checkpoints" / "checkpoint-3"
    if not sealed:  # as those of 0.2.0 are
        (checkpoint / integrity.SEAL).unlink()
    damage(checkpoint / name)
    assert run_to_the_same_end(runs, tmp_path / "run")["resumed_from_step"] == 2
    assert f"passing over {checkpoint}, as {name} is" in capsys.readouterr().err


def test_damaged_reference_scores_are_those_of_the_start_again(tmp_path, runs):
    for path in (shutil.copytree(runs / "stopped", tmp_path / "run") / "only" / "checkpoints").glob("*.json"):
        cut(path)
    metrics = run_to_the_same_end(runs, tmp_path / "run")
    assert metrics["resumed_from_step"] == 3 and metrics["before"]["preference_accuracy"] == 0.5


def test_a_saved_model_that_is_damaged_before_it_is_scored_is_made_again(tmp_path, runs):
    out = shutil.copytree(runs / "stopped", tmp_path / "run")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TrainedStage, "saved_model", lambda *_: signal.default_int_handler(2, None))
        tuneline.run(runs / "recipe.yaml", out)
    cut(out / "only" / "model.partial" / "model.safetensors")
    assert run_to_the_same_end(runs, out)["resumed_from_step"] == 3


@pytest.mark.parametrize("damage", [cut, remove])
@pytest.mark.parametrize(
    "name", ["model/model.safetensors", "model/config.json", "model/tokenizer.json", "metrics.json"]
)
def test_a_result_that_is_not_whole_is_not_reused(tmp_path, runs, name, damage):
    damage(shutil.copytree(runs / "whole", tmp_path / "run") / "only" / name)
    stage = tuneline.plan(runs / "recipe.yaml", tmp_path / "run")["stages"]["only"]
    assert stage["action"] == "run" and name.removeprefix("model/") in stage["reason"]


@pytest.mark.parametrize("damage", [cut, flip, remove])
def test_a_damaged_cache_is_rebuilt(tmp_path, runs, monkeypatch, damage):
    monkeypatch.setenv("TUNELINE_CACHE", str(tmp_path / "cache"))
    tuneline.plan(runs / "recipe.yaml")
    for path in [*tmp_path.glob("cache/examples/*/*.arrow"), *tmp_path.glob("cache/rows/*/train.jsonl")]:
        damage(path)
    run_to_the_same_end(runs, tmp_path / "run")


@pytest.mark.parametrize("undone", [False, True])
def test_data_that_is_edited_while_it_is_read_is_not_cached_under_the_old_hash(tmp_path, tiny, undone):
    rows, path = sample("instructions", 30 + undone), tmp_path / "rows.jsonl"
    recipe, read = write_recipe(tmp_path, only=quick("sft", tiny("gpt2"), write_rows(path, rows))), files.read_rows

    def edited(*given):
        write_rows(path, rows[:15])
        yield from list(read(*given))
        write_rows(path, rows if undone else rows[:15])

    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.raises(UserError, match=r"rows\.jsonl was changed after the run"),
    ):
        patch.setattr(files, "read_rows", edited)
        tuneline.plan(recipe)
    write_rows(path, rows)
    assert sum(split["rows"] for split in tuneline.plan(recipe)["stages"]["only"]["data"].values()) == len(rows)


def test_a_model_that_is_replaced_during_an_earlier_stage_is_not_recorded_as_the_old_one(tmp_path, tiny, monkeypatch):
    folder = shutil.copytree(tiny("gpt2"), tmp_path / "model")
    stages = {
        name: quick("sft", model, "sample:instructions") for name, model in (("a", tiny("llama")), ("b", "model"))
    }
    at_step(monkeypatch, 0, lambda _: shutil.copytree(tiny("gpt2", initializer_range=0.2), folder, dirs_exist_ok=True))
    with pytest.raises(UserError, match=r"b: .*model was changed after the run began"):
        tuneline.run(write_recipe(tmp_path, **stages), tmp_path / "run")


@pytest.mark.parametrize("name", ["report.html", "recipe.lock.yaml"])
def test_a_file_of_the_users_is_never_overwritten(tmp_path, runs, name):
    (tmp_path / name).write_text("mine: true")
    for command in (tuneline.plan, tuneline.run):
        with pytest.raises(UserError, match=f"{name} is not one that a run wrote"):
            command(runs / "recipe.yaml", tmp_path)
    assert (tmp_path / name).read_text() == "mine: true"


def test_another_recipes_lock_and_report_are_kept(tmp_path, runs):
    out = shutil.copytree(runs / "whole", tmp_path / "run")
    theirs = [(out / name).read_bytes() for name in ("recipe.lock.yaml", "report.html")]
    other = write_recipe(tmp_path, words={"kind": "tokenizer", "data": "sample:reviews", "vocab_size": 300})
    for _ in range(2):
        tuneline.run(other, out)
    assert [(out / name).read_bytes() for name in ("recipe.lock.1.yaml", "report.1.html")] == theirs
    assert list(documents.read(out / "recipe.lock.yaml")["results"]) == ["words"] and not list(out.glob("*.2.*"))
