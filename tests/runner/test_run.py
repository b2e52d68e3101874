"""Reuse, the run folder, plan, smoke runs and reproducing."""

import json
import shutil
import subprocess
import sys
from importlib.metadata import version

import httpx2
import pytest
import torch
from huggingface_hub import errors

import tuneline
from support import cli, quick, sample, saved_weights, write_recipe, write_rows
from tuneline import UserError, hub
from tuneline.models import load
from tuneline.recipe import documents
from tuneline.runner.folder import sole_use


@pytest.fixture
def chain(tmp_path, tiny):
    source = write_rows(tmp_path / "rows.jsonl", sample("reviews", 20))
    return write_recipe(
        tmp_path, mlm=quick("mlm", tiny("bert"), source), c=quick("classification", "stage:mlm", "sample:reviews")
    )


def actions(recipe, out, *overrides):
    return [(stage["action"], stage["reason"]) for stage in tuneline.plan(recipe, out, overrides)["stages"].values()]


def test_every_stage_writes_the_promised_metrics(tour):
    for name in tour.metrics:
        metrics = json.loads((tour.folder / name / "metrics.json").read_text())
        assert metrics.keys() >= {"format", "engine", "resumed_from_step", "before", "after", "intervals", "history"}
        assert metrics["speed"].keys() >= {"train_seconds", "tokens_per_second"}
        assert metrics["before"].keys() == metrics["after"].keys() == metrics["intervals"].keys()
        assert all(side["rows"] == side["kept"] + sum(side["dropped"].values()) for side in metrics["data"].values())
        files = sorted(path.name for path in (tour.folder / name).iterdir())
        assert files == sorted(
            ["metrics.json", "model", "stage.json"] + ["events.jsonl", "resamples.json"] * bool(metrics["history"])
        )
        if metrics["history"]:
            assert metrics["engine"] == "packed" and metrics["history"][-1]["step"] == metrics["steps"]


def test_a_finished_recipe_is_reused_without_importing_torch(tour, tmp_path):
    shutil.copytree(tour.folder, tmp_path / "copy")
    script = "import sys, tuneline; tuneline.run('tour', sys.argv[1]); assert 'torch' not in sys.modules"
    done = subprocess.run([sys.executable, "-c", script, tmp_path / "copy"], capture_output=True, text=True)
    assert done.returncode == 0 and done.stderr.count("reused") == 15, done.stderr


def test_a_change_is_named_the_old_result_is_kept_and_comes_back(tmp_path, chain):
    out = tmp_path / "run"
    first = saved_weights(tuneline.run(chain, out).model("c"))
    assert [action for action, _ in actions(chain, out, "mlm.train.logging_steps=2", "c.train.save_steps=1")] == [
        "reuse",
        "reuse",
    ]
    assert actions(chain, out, "c.max_length=50")[1] == ("run", "max_length changed from the default to 50")
    assert actions(chain, out, "mlm.train.learning_rate=0.5") == [
        ("run", "train.learning_rate changed from 0.01 to 0.5"),
        ("run", "model changed (stage mlm)"),
    ]
    renamed = shutil.copy(tmp_path / "rows.jsonl", tmp_path / "renamed.jsonl")
    assert actions(chain, out, f"mlm.data={renamed}")[0][0] == "reuse"

    write_rows(tmp_path / "rows.jsonl", sample("reviews", 21))
    assert actions(chain, out)[0] == ("run", "the contents of data.source changed")
    tuneline.run(chain, out)
    torch.testing.assert_close(saved_weights(out / "c.1" / "model"), first, atol=0, rtol=0)
    assert [action for action, _ in actions(chain, out, f"mlm.data={renamed}")] == ["reuse", "reuse"]
    torch.testing.assert_close(
        saved_weights(tuneline.run(chain, out, [f"mlm.data={renamed}"]).model("c")), first, atol=0, rtol=0
    )


def test_a_folder_that_is_not_ours_or_is_in_use_is_left_alone(tmp_path, chain):
    write_rows(tmp_path / "run" / "c" / "mine.jsonl", [{}])
    with pytest.raises(UserError, match="is not a stage's folder"):
        tuneline.run(chain, tmp_path / "run")
    with sole_use(tmp_path / "busy"):
        assert "another run is using" in cli("run", chain, "--out", tmp_path / "busy", status=2).stderr


def test_a_refused_recipe_leaves_no_folder(tmp_path):
    with pytest.raises(UserError, match="does not exist"):
        tuneline.run(write_recipe(tmp_path, only=quick("sft", "./gone/", "sample:instructions")), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_later_format_is_refused(tour, tmp_path):
    shutil.copytree(tour.folder, tmp_path / "copy")
    (tmp_path / "copy" / "mlm" / "stage.json").write_text('{"format": 2}')
    with pytest.raises(UserError, match="upgrade tuneline"):
        tuneline.run("tour", tmp_path / "copy")


def test_plan_loads_no_weights_and_predicts_the_run(tour, tmp_path, monkeypatch):
    monkeypatch.setattr(load, "load_weights", None)
    stages = tuneline.plan("tour", tmp_path / "new")["stages"]
    assert not (tmp_path / "new").exists()
    for name in ("mlm", "classify", "tag", "translate", "sft", "dpo"):
        assert (stages[name]["steps"], stages[name]["data"]) == (
            tour.metrics[name]["steps"],
            tour.metrics[name]["data"],
        )
        assert stages[name]["trainable_parameters"] == sum(
            weight.numel() for weight in saved_weights(tour.model(name)).values()
        )
    prompt, reply = stages["sft"]["example"]
    assert (
        prompt["text"].endswith("Assistant:")
        and not prompt["scored"]
        and reply["scored"]
        and reply["text"].endswith("</s>")
    )


def test_a_smoke_run_touches_nothing(tmp_path, chain):
    run = tuneline.run(chain, tmp_path / "run", ["mlm.train.max_steps=50"], smoke=True)
    assert [stage["steps"] for stage in run.metrics.values()] == [3, 3]
    assert not (tmp_path / "run").exists() and not run.folder.exists()


@pytest.mark.slow
def test_the_tour_reproduces_from_its_lock_alone_and_an_altered_metric_fails(tour, tmp_path):
    lock = shutil.copy(tour.folder / "recipe.lock.yaml", tmp_path)
    result = tuneline.reproduce(lock, tmp_path / "again")
    assert result.differences == [] and len(result.comparisons) > 20
    assert all(comparison.repeated == comparison.recorded for comparison in result.comparisons)
    assert "is reproduced" in cli("reproduce", lock, "--out", tmp_path / "again").stdout

    altered = documents.read(tmp_path / "recipe.lock.yaml")
    altered["results"]["classify"]["metrics"]["accuracy"] -= 0.001
    (tmp_path / "recipe.lock.yaml").write_text(documents.dump(altered))
    assert cli("reproduce", lock, "--out", tmp_path / "again", status=1).stdout.count("DIFFERS") == 1


def test_reproducing_names_what_differs_and_refuses_changed_data(tmp_path, chain):
    path = tuneline.run(chain, tmp_path / "run").folder / "recipe.lock.yaml"
    lock = documents.read(path)
    lock["results"]["c"]["versions"]["torch"] = "1.0"
    lock["results"]["c"]["metrics"]["loss"] += 1e-4
    path.write_text(documents.dump(lock))
    result = tuneline.reproduce(path, tmp_path / "again")
    assert result.agrees and result.differences == [f"torch: recorded 1.0, now {version('torch')}"]
    with pytest.raises(UserError, match="own run folder"):
        tuneline.reproduce(path, tmp_path / "run")
    write_rows(tmp_path / "rows.jsonl", sample("reviews", 21))
    with pytest.raises(UserError, match=r"the data in .*rows.jsonl has changed"):
        tuneline.reproduce(path, tmp_path / "third")


def test_a_models_own_code_runs_only_with_the_flag(tmp_path, tiny):
    folder = shutil.copytree(tiny("gpt2"), tmp_path / "custom")
    config = json.loads((folder / "config.json").read_text()) | {
        "model_type": "custom",
        "auto_map": {"AutoConfig": "own.Config"},
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(UserError, match="--trust-remote-code"):
        tuneline.run(write_recipe(tmp_path, sft=quick("sft", str(folder), "sample:instructions")), tmp_path / "run")
    fresh = {"type": "gpt2", "tokenizer": tiny("gpt2"), "config": {"_attn_implementation": "someone/kernel"}}
    with pytest.raises(UserError, match="unknown key '_attn_implementation'"):
        tuneline.plan(write_recipe(tmp_path, sft=quick("sft", fresh, "sample:instructions")))
    assert not (tmp_path / "ran").exists()


def test_a_gated_model_says_how_to_get_access_before_anything_trains(tmp_path, tiny, monkeypatch):
    def refuse(*_, **__):
        raise errors.GatedRepoError(
            "gated", response=httpx2.Response(403, request=httpx2.Request("GET", "http://127.0.0.1"))
        )

    monkeypatch.setattr(hub, "pin_revision", lambda *_: "a" * 40)
    monkeypatch.setattr(hub, "hf_hub_download", refuse)
    stages = {
        "a": quick("sft", tiny("gpt2"), "sample:instructions"),
        "b": quick("sft", "someone/gated", "sample:instructions"),
    }
    with pytest.raises(
        UserError, match=r"Accept its terms at https://huggingface.co/someone/gated, then run `hf auth login`"
    ):
        tuneline.run(write_recipe(tmp_path, **stages), tmp_path / "run")
    assert not (tmp_path / "run" / "a").exists()
