"""The manual's recipes and snippets are real, and it names every key and option."""

import json
import re
import shlex
import subprocess
import sys
import tomllib

import nbclient
import nbformat
import pandas as pd
import pytest
import typer

import tuneline
from support import ROOT, quick, sample, write_recipe, write_rows
from tuneline.cli import app
from tuneline.recipe import documents, schema, sections
from tuneline.recipe.load import build_recipe

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMANDS = typer.main.get_command(app).commands


def blocks(language):
    return [
        (page, text)
        for page in PAGES
        for text in re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.S)
    ]


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), (page, target)


def test_every_key_and_option_is_documented():
    keys, options = ((ROOT / "docs" / name).read_text() for name in ("recipes.md", "commands.md"))
    models = [schema.Recipe, *schema.Stage.__args__, sections.Data, sections.FromScratch, sections.Train, sections.Lora]
    assert [key for model in models for key in model.model_fields if f"`{key}`" not in keys] == []
    flags = [
        flag
        for command in COMMANDS.values()
        for parameter in command.params
        for flag in parameter.opts
        if flag.startswith("--")
    ]
    assert [flag for flag in flags if flag not in options] == []


def test_every_command_line_parses():
    lines = [line for _, text in blocks("sh") for line in text.replace("\\\n", " ").splitlines()]
    calls = [found[1] for line in lines if (found := re.search(r"(?:^|-m |bin/)tuneline (\w[^>|]*)", line))]
    assert len(calls) > 15
    for name, *arguments in (shlex.split(call, comments=True) for call in calls):
        COMMANDS[name].make_context(name, arguments)


@pytest.mark.slow
@pytest.mark.parametrize(
    "text", [text for _, text in blocks("yaml") if "stages:" in text], ids=lambda text: str(len(text))
)
def test_every_recipe_runs_with_tiny_models_in_place_of_the_hubs(tmp_path, tiny, text):
    twins = {
        "HuggingFaceTB/SmolLM2-135M": "llama",
        "openai-community/gpt2": "gpt2",
        "distilbert/distilbert-base-uncased": "distilbert",
    }
    for hub, family in twins.items():
        text = text.replace(hub, tiny(family, max_position_embeddings=514))
    text = text.replace("tatsu-lab/alpaca", "sample:instructions").replace("Anthropic/hh-rlhf", "sample:preferences")
    write_rows(tmp_path / "chats.jsonl", sample("instructions"))
    write_rows(tmp_path / "pairs.jsonl", sample("preferences"))
    (tmp_path / "reviews.csv").write_text(
        "Title,Review,Rating\n" + "".join(f'Mine,"{row["text"]}",{row["label"]}\n' for row in sample("reviews"))
    )
    (tmp_path / "recipe.yaml").write_text(text)
    stages = build_recipe({"name": "page"} | documents.parse(text), tmp_path).stages
    assert tuneline.run(tmp_path / "recipe.yaml", smoke=True).metrics.keys() == stages.keys()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "text"),
    [block for block in blocks("python") if "import tuneline\n" in block[1]],
    ids=lambda part: getattr(part, "name", ""),
)
def test_every_python_snippet_runs(tmp_path, monkeypatch, capsys, page, text):
    monkeypatch.chdir(tmp_path)
    exec(text, {})
    assert capsys.readouterr().out


@pytest.mark.slow
def test_the_example_of_a_new_kind_runs_from_a_package_of_its_own(tmp_path, tiny):
    (source,), ((_, project),) = [text for _, text in blocks("python") if "class Headline" in text], blocks("toml")
    ((group, points),) = tomllib.loads(project)["project"]["entry-points"].items()
    (installed := tmp_path / "headlines-1.0.dist-info").mkdir()  # as pip would leave it
    (installed / "METADATA").write_text("Name: headlines\nVersion: 1.0\n")
    (installed / "entry_points.txt").write_text(f"[{group}]\nheadline = {points['headline']}\n")
    (tmp_path / "headlines.py").write_text(source)
    write_rows(tmp_path / "news.jsonl", [{"text": row["text"], "title": row["label"]} for row in sample("reviews", 30)])
    write_recipe(tmp_path, title=quick("headline", tiny("gpt2"), "news.jsonl", 8, cue=" In short:"))
    script = """if True:
        import json, tuneline
        shown = [tuneline.plan("recipe.yaml", overrides=sets) for sets in ([], ["title.cue=' Title:'"])]
        run = tuneline.run("recipe.yaml", overrides=["title.data.eval_source=news.jsonl"])
        scores = tuneline.evaluate(run.model("title"), "headline", "news.jsonl", include_trained=True)
        assert tuneline.reproduce(run.folder, "again").agrees
        assert tuneline.run("recipe.yaml", overrides=["title.data.eval_source=news.jsonl"]).metrics == run.metrics
        print(json.dumps([[plan["stages"]["title"]["example"] for plan in shown], run.metrics["title"], scores]))
    """
    examples, metrics, scores = json.loads(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path))
    assert examples[0][0]["text"].endswith(" In short:") and examples[1][0]["text"].endswith(" Title:")
    assert metrics["after"]["loss"] < metrics["before"]["loss"] - 1 and scores == pytest.approx(metrics["after"])
    assert "headline" in (tmp_path / "runs" / "recipe" / "report.html").read_text()


@pytest.mark.slow
def test_the_notebook_runs_in_a_real_kernel_from_a_dataframe_to_a_csv_file(tmp_path, monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE")
    notebook = nbformat.read(ROOT / "docs" / "tickets.ipynb", 4)
    kept = []

    class Client(nbclient.NotebookClient):
        def process_message(self, message, cell, index):
            kept.append(str(message["content"]))
            return super().process_message(message, cell, index)

    Client(notebook, timeout=400, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("<td>macro_f1</td>" in output.get("data", {}).get("text/html", "") for output in outputs)
    assert any("<progress" in message for message in kept) and not any("x1b" in message for message in kept)
    written = pd.read_csv(tmp_path / "predictions.csv", dtype=str)
    assert list(written["Ticket"]) == ["00417", "00418", "00419"] and "probability_billing" in written
    assert list(written["prediction"]) == ["billing", "bug", "billing; bug"]
