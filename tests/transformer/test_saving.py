"""A saved folder gives the same model back, with or without this package."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tuneline_models
from transformer.tiny import HEADS, assert_same, batch, build

CODE = {path.name for path in Path(tuneline_models.__file__).parent.glob("*.py")} - {"__init__.py"}


def assert_holds_the_code_for_every_head(folder):
    assert {path.name for path in folder.glob("*.py")} == CODE
    auto_map = json.loads((folder / "config.json").read_text())["auto_map"]
    assert set(auto_map) == {"AutoConfig", *(auto.__name__ for auto in HEADS.values())}


@pytest.mark.parametrize("positions", ["learned", "sinusoidal"])
@pytest.mark.parametrize("head", HEADS)
def test_saving_and_loading_twice_gives_the_same_outputs(head, positions, tmp_path):
    model, inputs = build(head, positions=positions, pooling="attention", init="xavier"), batch(head)
    expected = model(**inputs)[0]
    for folder in (tmp_path / "first", tmp_path / "second"):
        model.save_pretrained(folder)
        assert_holds_the_code_for_every_head(folder)
        model, report = HEADS[head].from_pretrained(folder, output_loading_info=True)
        assert not any(report.values())
        assert torch.equal(model(**inputs)[0], expected)


@pytest.mark.parametrize(
    ("head", "settings", "distinct"),
    [
        ("masked", {}, 1),
        ("causal", {}, 1),
        ("causal", {"tie_word_embeddings": False}, 2),
        ("seq2seq", {}, 1),
        ("seq2seq", {"target_vocab_size": 31}, 2),
        ("seq2seq", {"tie_word_embeddings": False}, 3),
    ],
)
def test_tying_survives_a_reload(head, settings, distinct, tmp_path):
    fresh = build(head, **settings)
    fresh.save_pretrained(tmp_path)
    for model in (fresh, HEADS[head].from_pretrained(tmp_path)):
        tables = (model.get_input_embeddings(), model.get_decoder().get_input_embeddings(), model.lm_head)
        assert len({id(table.weight) for table in tables}) == distinct
        assert_same(model.state_dict(), fresh.state_dict())


@pytest.mark.parametrize(
    ("saved", "loaded"),
    [
        ("masked", "bare"),
        ("masked", "sequence"),
        ("masked", "token"),
        ("masked", "seq2seq"),
        ("causal", "bare"),
        ("seq2seq", "bare"),
        ("seq2seq", "sequence"),
    ],
)
def test_another_head_starts_from_the_same_stack(saved, loaded, tmp_path):
    original, inputs = build(saved, pooling="attention"), batch("bare")
    original.save_pretrained(tmp_path)
    model, report = HEADS[loaded].from_pretrained(tmp_path, output_loading_info=True)
    assert_same(model.base_model(**inputs)[0], original.base_model(**inputs)[0])
    # New weights are allocated empty, so they are arbitrary unless initialisation reaches them.
    for name in report["missing_keys"]:
        weight = model.get_parameter(name)
        if weight.ndim == 2:
            assert 0.15 < weight.std() < 0.45
        else:
            assert (weight == name.endswith("norm.weight")).all()


WITHOUT_THE_PACKAGES = """
import sys
sys.modules["tuneline"] = sys.modules["tuneline_models"] = None  # importing either now fails

import torch, transformers

for name, (auto, inputs, expected) in torch.load("cases.pt").items():
    model = getattr(transformers, auto).from_pretrained(name, trust_remote_code=True)
    assert type(model).__module__.startswith("transformers_modules.")
    torch.testing.assert_close(model(**inputs)[0], expected)
    if model.can_generate():
        model.generate(inputs["input_ids"][:1], max_new_tokens=3, num_beams=2)
    model.save_pretrained(f"{name}_again")
transformers.AutoModelForSequenceClassification.from_pretrained("masked_again", trust_remote_code=True)
"""


@pytest.mark.slow
def test_a_folder_loads_and_saves_where_neither_package_can_be_imported(tmp_path):
    cases = {}
    for head, auto in HEADS.items():
        model, inputs = build(head, positions="sinusoidal"), batch(head)
        model.save_pretrained(tmp_path / head)
        cases[head] = (auto.__name__, inputs, model(**inputs)[0].detach())
    torch.save(cases, tmp_path / "cases.pt")

    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules"), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-c", WITHOUT_THE_PACKAGES]
    subprocess.run(command, cwd=tmp_path, env=environment, stdin=subprocess.DEVNULL, check=True, timeout=300)

    for head in HEADS:
        assert_holds_the_code_for_every_head(tmp_path / f"{head}_again")
