"""Fingerprints and caches cover every value that matters, defaults included, and no other."""

import pytest
from pydantic import BaseModel

import tuneline
from support import make_stage, quick, write_recipe
from tuneline.recipe import documents, schema, sections
from tuneline.recipe.released import with_implied_keys
from tuneline.recipe.sections import Affects
from tuneline.runner.fingerprint import dotted


@pytest.fixture
def new_default(monkeypatch):
    """Changes a default, as a later release would."""

    def rebuild():
        for section in (sections.Train, sections.Lora, sections.Data, *schema.Stage.__args__, schema.Recipe):
            section.model_rebuild(force=True)

    def change(section: type[BaseModel], name, value):
        monkeypatch.setattr(section.model_fields[name], "default", value)
        rebuild()

    yield change
    monkeypatch.undo()
    rebuild()


@pytest.fixture
def recipe(tmp_path, tiny):
    data = {"source": "sample:instructions", "eval_limit": 2}
    return write_recipe(tmp_path, only=quick("sft", tiny("gpt2"), data, lora={}, prompts=["Why?"]))


def action(recipe, out, *overrides):
    stage = tuneline.plan(recipe, out, overrides)["stages"]["only"]
    return stage["action"], stage["reason"]


def test_a_new_default_is_a_change_and_an_old_lock_keeps_its_own_values(tmp_path, recipe, new_default):
    first = tuneline.run(recipe, tmp_path / "run")
    assert action(recipe, first.folder, "only.train.weight_decay=0", "only.lora.r=16")[0] == "reuse"
    assert action(recipe, first.folder, "only.lora=null") == ("run", "lora was removed")
    lock = documents.read(first.folder / "recipe.lock.yaml")
    del lock["recipe"]["stages"]["only"]["lora"]["layers_to_transform"]  # 0.2.0 wrote no nulls
    (tmp_path / "old.yaml").write_text(documents.dump(lock))

    new_default(sections.Lora, "layers_to_transform", [0])
    assert "lora.layers_to_transform changed from the default to [0]" in action(recipe, first.folder)[1]
    assert tuneline.run(recipe, tmp_path / "new").metrics["only"]["after"] != first.metrics["only"]["after"]
    assert tuneline.reproduce(tmp_path / "old.yaml", tmp_path / "again").agrees


@pytest.mark.parametrize("kind", schema.KINDS)
def test_every_key_says_what_its_absence_from_a_stored_run_means(kind):
    required = {"kind": kind} | ({} if kind == "tokenizer" else {"model": "m"})
    required |= {} if kind == "merge" else {"data": [{"source": ["s"]}]}
    required |= {} if kind in ("tokenizer", "merge") else {"lora": {}}
    required |= {"grpo": {"rewards": ["valid_json"]}, "distill": {"teacher": "t"}}.get(kind, {})
    spec = schema.Recipe(name="r", stages={"only": required}).stages["only"]
    assert (
        dotted(spec.settings(Affects.TRAINING)).keys() - {"data.revision"} == dotted(with_implied_keys(required)).keys()
    )


def test_new_prompts_are_answered_without_training_again(tmp_path, recipe, monkeypatch):
    asked = ["only.prompts=['Who?', 'How?']"]
    expected = tuneline.run(recipe, tmp_path / "direct", asked).metrics["only"]["details"]
    first = tuneline.run(recipe, tmp_path / "run")
    assert (
        action(recipe, first.folder, *asked, "only.train.num_train_epochs=9", "only.train.ddp_bucket_cap_mb=1")[0]
        == "reuse"
    )
    monkeypatch.setattr("tuneline.stages.trained.TrainedStage.run", None)
    assert tuneline.run(recipe, first.folder, asked).metrics["only"]["details"] == expected
    assert "Who?" in (first.folder / "report.html").read_text()


def test_tokens_are_cached_across_settings_that_cannot_change_them(tmp_path, tiny):
    def folder(**settings):
        return make_stage(tmp_path, quick("dpo", tiny("gpt2"), "sample:preferences", **settings)).train_examples.folder

    assert folder() == folder(beta=0.5, prompts=["Hi"], lora={}, engine="trl", train={"learning_rate": 1.0})
    assert folder() == folder(max_length=96) != folder(max_length=60)


def test_reproduce_names_every_change_that_set_made(tmp_path, recipe):
    lock = tuneline.run(recipe, tmp_path / "run").folder
    result = tuneline.reproduce(lock, tmp_path / "again", ["only.train.learning_rate=0.011", "only.max_length=90"])
    assert result.differences == [
        "only.max_length: recorded None, now 90",
        "only.train.learning_rate: recorded 0.01, now 0.011",
    ]
    assert not result.agrees
