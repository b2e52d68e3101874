"""The package as a whole: its layers, its wheel, its command line and its bundled recipes."""

import ast
import graphlib
import json
import os
import re
import subprocess
import sys
import zipfile

import pytest

import tuneline
from support import ROOT, cli, sample, write_rows
from tuneline.recipe.bundled import bundled
from tuneline.recipe.load import load_recipe
from tuneline.recipe.schema import Recipe

# A part may import only parts that stand before it.
LAYERS = [
    *("errors", "calls", "imports", "patching", "console", "integrity", "storage", "devices", "hub", "recipe"),
    *("data.example", "data.formats", "data.sources", "data.encoding", "models", "objectives", "evaluation", "engine"),
    *("inference", "publish", "stages", "runner", "cli"),
]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def layer_of(module):
    return next(at for at, layer in enumerate(LAYERS) if f"{'.'.join(module)}.".startswith(f"{layer}."))


def test_imports_go_one_way():
    package, graph = ROOT / "pipelines" / "tuneline", {}
    for path in package.rglob("*.py"):
        module = path.relative_to(package).with_suffix("").parts
        ours = [tuple(name.split(".")[1:]) for name in imports(path) if name.startswith("tuneline.")]
        if module not in (("__init__",), ("__main__",), ("data", "__init__")):
            assert [name for name in ours if layer_of(name) > layer_of(module)] == [], path
            graph[module] = [name[:size] for name in ours for size in (1, 2, 3)]
    graphlib.TopologicalSorter(graph).prepare()  # raises on a cycle between modules


def test_only_the_devices_package_asks_torch_about_the_hardware():
    package = ROOT / "pipelines" / "tuneline"
    asking = re.compile(r"torch\.(cuda|mps|cpu|backends)\b|\.is_cuda|\.type [!=]= ")
    elsewhere = [path for path in package.rglob("*.py") if path.parent.name != "devices"]
    assert [path.name for path in elsewhere if asking.search(path.read_text(encoding="utf-8"))] == []


def test_our_transformer_imports_only_torch_and_transformers():
    found = {name.split(".")[0] for path in (ROOT / "custom_models").rglob("*.py") for name in imports(path)}
    assert found - set(sys.stdlib_module_names) <= {"torch", "transformers"}


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "tuneline", "--help"], capture_output=True, text=True
    )
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert not loaded & {"torch", "transformers", "numpy", "pydantic", "huggingface_hub"}
    assert all(f"\n  {name} " in done.stdout for name in tuneline.__all__ if name not in ("UserError", "unload"))


def test_a_mistake_exits_with_2_and_one_line():
    done = cli("run", "quikstart", status=2)
    assert done.stdout == "" and done.stderr.count("\n") == 1 and "did you mean 'quickstart'" in done.stderr


def test_recipes_lists_and_prints():
    listed = cli("recipes").stdout
    assert all(name in listed for name in tuneline.recipes())
    assert cli("recipes", "tour").stdout == (ROOT / "recipes" / "tour.yaml").read_text()


def test_the_json_schema_is_that_of_the_recipe_models():
    """`make schema` writes it again."""
    assert json.loads((ROOT / "docs" / "recipe.schema.json").read_text()) == Recipe.json_schema_for_editors()


@pytest.mark.slow
def test_the_wheel_runs_a_bundled_recipe_outside_the_checkout(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT], check=True, capture_output=True
    )
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    where = "import tuneline.recipe.bundled as b, tuneline_models as m\n"
    where += "print(b.bundled('accelerate_configs')['ddp'], m.__file__)"
    assert subprocess.check_output([sys.executable, "-c", where], text=True, **outside).count(str(tmp_path)) == 2
    assert "preference_accuracy" in cli("run", "tour", **outside).stdout
    assert (tmp_path / "runs" / "tour" / "report.html").exists()


TWIN_MODELS = {
    "gpt2": "gpt2",
    "SmolLM2": "llama",
    "Mistral": "mistral",
    "Qwen": "llama",
    "distilbert": "distilbert",
    "phobert": "roberta",
    "bert": "bert",
}
TWIN_DATA = {
    "alpaca": "instructions",
    "hh-rlhf": "preferences",
    "imdb": "reviews",
    "wikitext": "reviews",
    "tatoeba": "eng-spa",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", bundled("recipes"))
def test_every_bundled_recipe_passes_a_smoke_run_on_tiny_twins(tmp_path, tiny, name):
    feedback = [{"sentence": row["text"], "sentiment": row["label"]} for row in sample("reviews")]
    sums = [{"question": f"What is {n} + 2?", "answer": f"#### {n + 2}"} for n in range(40)]
    write_rows(tmp_path / "sums" / "main" / "train.jsonl", sums)
    twins = {hub: f"sample:{twin}" for hub, twin in TWIN_DATA.items()} | {
        "vietnamese": write_rows(tmp_path / "feedback.jsonl", feedback),
        "gsm8k": str(tmp_path / "sums"),
    }
    overrides = []
    for stage, spec in load_recipe(name).stages.items():
        model = getattr(spec, "model", "stage:")
        key, start = ("model", model) if isinstance(model, str) else ("model.tokenizer", model.tokenizer)
        if not start.startswith("stage:"):
            family = next(twin for hub, twin in TWIN_MODELS.items() if hub in start)
            overrides.append(f"{stage}.{key}={tiny(family, max_position_embeddings=514)}")
        for data in getattr(spec, "data", [])[:1]:
            if not data.source[0].startswith("sample:"):
                twin = next(twin for hub, twin in twins.items() if hub in data.source[0])
                overrides += [f"{stage}.data.source={twin}", f"{stage}.data.split=train"]
    run = tuneline.run(name, overrides=overrides, smoke=True)
    assert all(metrics["steps"] == 3 for metrics in run.metrics.values() if metrics["engine"])
