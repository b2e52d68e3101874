"""What earlier releases stored still opens.

Each archive in `stored/` holds a recipe, its data and the run folder that the release of that name made from them,
stopped by SIGTERM in the stages named `unfinished`. `expected.json` has their metrics from a run that was not stopped.
"""

import json
import tarfile
from pathlib import Path

import pytest
import yaml

import tuneline

FINISHED = ("tokenizer", "mlm", "classify", "sft", "dpo")


@pytest.fixture(params=sorted(Path(__file__).with_name("stored").iterdir()), ids=lambda path: path.name)
def old(request, tmp_path):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path / "old", filter="data")
    return tmp_path / "old"


def recorded(old, stage):
    return json.loads((old / "run" / stage / "metrics.json").read_text())


def test_finished_stages_are_reused_and_the_stopped_one_goes_on(old):
    before = {stage: recorded(old, stage) for stage in FINISHED}
    run = tuneline.run(old / "recipe.yaml", old / "run")
    assert {stage: run.metrics[stage] for stage in FINISHED} == before
    for stage, expected in json.loads((old / "expected.json").read_text()).items():
        assert run.metrics[stage]["resumed_from_step"] == 3
        assert run.metrics[stage]["after"] == pytest.approx(expected, abs=1e-4)
        assert [entry["step"] for entry in run.metrics[stage]["history"]][:5] == [1, 2, 3, 4, 5]
    assert not list((old / "run").glob("*.1*"))
    assert all(stage in (old / "run" / "report.html").read_text() for stage in run.metrics)


def test_its_lock_reproduces(old, tmp_path):
    files = {
        "tokenizer": "reviews",
        "mlm": "reviews",
        "classify": "reviews",
        "sft": "instructions",
        "dpo": "preferences",
    }
    moved = [f"{stage}.data.0.source={old / name}.jsonl" for stage, name in files.items()]
    again = tuneline.reproduce(old / "run", tmp_path / "again", moved)
    assert again.agrees and any(line.startswith("tuneline: recorded") for line in again.differences)
    for stage in ("mlm", "classify", "sft", "dpo"):
        assert again.run.metrics[stage]["after"] == pytest.approx(recorded(old, stage)["after"], abs=1e-4)


def test_its_models_answer_as_they_did(old):
    mistakes = recorded(old, "classify")["details"]["after"]["mistakes"]
    answers = list(tuneline.predict(old / "run" / "classify", [row["text"] for row in mistakes], precision="fp32"))
    assert mistakes and [row["prediction"] for row in answers] == [row["prediction"] for row in mistakes]
    assert [1 - row["score"] for row in answers] == pytest.approx(
        [row["label_probability"] for row in mistakes], abs=1e-4
    )
    shown = recorded(old, "dpo")["details"]["after"]["replies"][0]
    question = shown["prompt"].removeprefix("Human: ").removesuffix("\n\nAssistant:")
    assert tuneline.chat(old / "run" / "dpo", max_new_tokens=shown["tokens"]).say(question) == shown["reply"]


def test_its_masked_model_sees_no_stray_space_before_the_mask(old):
    """The tokenizers of 0.1.0 make a token of that space."""
    spaced, joined = tuneline.predict(old / "run" / "mlm", ["It was <mask> today.", "It was<mask> today."])
    assert spaced["candidates"] == joined["candidates"]


def test_it_keeps_the_former_defaults_unless_the_recipe_sets_the_key(old):
    tuneline.run(old / "recipe.yaml", old / "run")
    locked = yaml.safe_load((old / "run" / "recipe.lock.yaml").read_text())["recipe"]["stages"]["dpo"]
    assert (locked["chat_template"], locked["learn_template_tokens"], locked["data"][0]["streaming"]) == (
        "none",
        False,
        False,
    )
    planned = tuneline.plan(old / "recipe.yaml", old / "run", ["dpo.chat_template=auto"])["stages"]
    assert (planned["sft"]["action"], planned["dpo"]["action"]) == ("reuse", "run")
