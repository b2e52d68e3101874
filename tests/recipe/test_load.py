"""Recipes as people type them, and what a recipe may not do."""

import dataclasses
import enum

import peft
import pytest
import transformers

from tuneline import UserError
from tuneline.recipe import documents
from tuneline.recipe.load import load_recipe
from tuneline.recipe.sections import Lora, Train

RECIPE = """\
stages:
  sft:
    kind: sft
    model: someone/model
    data: rows.csv
    train: &train {learning_rate: 5e-5}
  dpo:
    kind: dpo
    model: stage:sft
    data: {source: someone/pairs}
    train: *train
"""


def load(tmp_path, text=RECIPE, *overrides):
    (tmp_path / "my recipe.yaml").write_bytes(text.encode())
    return load_recipe(tmp_path / "my recipe.yaml", overrides)


def test_a_byte_order_mark_and_crlf_change_nothing(tmp_path):
    assert load(tmp_path, "\ufeff" + RECIPE.replace("\n", "\r\n")) == load(tmp_path)


def test_scalars_are_what_they_look_like_and_survive_writing():
    document = documents.parse("{a: 5e-5, b: no, c: 010, d: 1_000, e: true, 0: 12:30, f: '12e45', g: '', h: 1.0e-05}")
    assert document == {
        "a": 5e-5,
        "b": "no",
        "c": "010",
        "d": 1000,
        "e": True,
        "0": "12:30",
        "f": "12e45",
        "g": "",
        "h": 1e-5,
    }
    assert documents.parse(documents.dump(document)) == document


def test_paths_start_at_the_recipe_or_for_set_at_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "here" / "pairs").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "here")
    stages = load(tmp_path, RECIPE, "dpo.data.source=pairs", "sft.data.limit=5").stages
    assert (stages["sft"].data[0].source, stages["sft"].data[0].limit) == ([str(tmp_path / "rows.csv")], 5)
    assert (stages["dpo"].data[0].source, stages["sft"].model) == ([str(tmp_path / "here" / "pairs")], "someone/model")


def test_an_override_reaches_one_stage_even_through_a_shared_anchor(tmp_path):
    recipe = load(tmp_path, RECIPE, "dpo.train.learning_rate=1e-6", "dpo.lora.r=4", "seed=7")
    assert [stage.train.learning_rate for stage in recipe.stages.values()] == [5e-5, 1e-6]
    assert (recipe.stages["dpo"].lora.r, recipe.seed, recipe.name) == (4, 7, "my_recipe")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sft.max_lenght=5", "sft: unknown key 'max_lenght'; did you mean 'max_length'"),
        ("sft.train.lerning_rate=1", "sft.train: unknown key 'lerning_rate'; did you mean 'learning_rate'"),
        ("stf.max_length=5", "unknown stage 'stf'; did you mean 'sft'"),
        ("dpo.model=stage:sfft", "unknown stage 'sfft'; did you mean 'sft'"),
        ("sft.model=stage:dpo", "must come before"),
        ("sft.kind=stf", "unknown kind 'stf'; did you mean 'sft'"),
        ("sft.data.limit=0", "sft.data.limit: Input should be greater than 0"),
        ("sft.engine=trainer", "sft.engine: Input should be 'auto', 'packed' or 'trl'"),
        ("sft.quantization=4bit", "add `lora`"),
        ("sft.train.warmup_ratio=0.1", "warmup_steps"),
        ("sft.train.group_by_length=true", "no padding"),
        ("dpo.label_smoothing=0.1", "would be ignored: it is for robust"),
        ("dpo.train.label_smoothing_factor=0.1", "would ignore"),
        ("sft.train.output_dir=/somewhere", "use `--out`"),
        ("sft.train.push_to_hub=true", "tuneline push"),
        ("sft.train.report_to=wandb", "sends nothing"),
        ("sft.train.deepspeed=x.json", "launch config"),
        ("sft.lora.megatron_core=os", "unknown key"),
        ("sft.trust_remote_code=true", "unknown key"),
        ("sft.model=!!python/object/apply:os.getcwd []", "could not determine a constructor"),
        ("name=../elsewhere", "name: String should match"),
        ("sft", "expected STAGE.KEY=VALUE"),
    ],
)
def test_mistakes_are_named(tmp_path, override, message):
    with pytest.raises(UserError, match=message):
        load(tmp_path, RECIPE, override)


BOMB = "a: &a [x, x]\n" + "".join(f"k{n}: &a{'a' * n} [{', '.join(['*' + 'a' * n] * 9)}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (RECIPE + "    kind: sft\n", "line 12: the key 'kind' is given twice"),
        (RECIPE.replace("    kind: sft", "\tkind: sft"), "line 3.*not tabs"),
        (RECIPE.replace("  dpo:", "  ../dpo:"), "stage name '../dpo'"),
        (RECIPE.replace("  dpo:", "  SFT:"), "must be unique"),
        ("", "expected `key: value` lines"),
        ("a: " + "[" * 5000, "nested more than 32 levels"),
        ("a: &a [*a]", "expands to more than"),
        (BOMB, "expands to more than 100,000 values"),
        ("#" * 2**21, "larger than 1 MiB"),
    ],
    ids=range(9),
)
def test_malformed_files_are_refused(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        load(tmp_path, text)


@pytest.mark.parametrize(
    "line",
    ["train: {hub_token: hf_secret}", "train: {hub_token: hf_secret: [", "model: https://me:hf_secret@host.invalid/m"],
)
def test_a_secret_in_a_recipe_does_not_reach_the_error(tmp_path, line):
    with pytest.raises(UserError) as refusal:
        load(tmp_path, f"stages:\n  sft:\n    kind: sft\n    {line}\n")
    assert "hf_secret" not in str(refusal.value)


@pytest.mark.parametrize(("section", "library"), [(Train, transformers.TrainingArguments), (Lora, peft.LoraConfig)])
def test_fields_have_the_names_and_defaults_of_the_librarys(section, library):
    theirs = {
        field.name: field.default_factory() if callable(field.default_factory) else field.default
        for field in dataclasses.fields(library)
    }
    ours = {"torch_compile", "seed", "logging_steps", "save_steps", "save_total_limit"}  # chosen by the engine
    ours |= {"r", "lora_alpha", "target_modules", "load_best_model_at_end"}
    theirs["early_stopping_patience"] = None  # of transformers' EarlyStoppingCallback
    for name, field in section.model_fields.items():
        default = theirs[name].value if isinstance(theirs[name], enum.Enum) else theirs[name]
        assert name in ours or field.default == default, name


def test_only_an_undecodable_recipe_is_told_to_be_saved_as_utf_8(tmp_path):
    for content, advised in ((b"description: caf\xe9", True), (b"stages:\n\tsft: 1", False)):
        (tmp_path / "recipe.yaml").write_bytes(content)
        with pytest.raises(UserError) as caught:
            load_recipe(tmp_path / "recipe.yaml")
        assert ("UTF-8" in str(caught.value)) == advised
