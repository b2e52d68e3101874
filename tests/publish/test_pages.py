"""The report and the model cards."""

import json
import re
import shutil

import pytest
from huggingface_hub import ModelCard

import tuneline
from support import both_sides, quick, write_recipe
from tuneline.cli import show
from tuneline.evaluation.verdicts import number
from tuneline.publish.card import write_card
from tuneline.recipe import documents

MARKUP = '<img src=x onerror="alert(1)"> {{ 7*7 }} [red]x[/red] \x1b[2J | **b**'


@pytest.fixture(scope="module")
def marked_up(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("marked-up")
    rows = [{"text": f"{MARKUP} {number % 2}", "label": f"<b>{number % 3}</b>"} for number in range(6)]
    stages = {
        "c": quick("classification", tiny("bert"), both_sides(folder, rows)),
        "sft": quick("sft", tiny("gpt2"), {"source": "sample:instructions", "eval_limit": 2}, prompts=[MARKUP]),
    }
    return tuneline.run(write_recipe(folder, **stages), folder / "run", [f"description={json.dumps(MARKUP)}"])


def test_markup_stays_text_in_the_report_the_card_and_the_terminal(marked_up, capsys):
    page, card = (path.read_text() for path in (marked_up.folder / "report.html", marked_up.model("c") / "README.md"))
    assert "<img" not in page and "<b>0</b>" not in page and "&lt;img src=x" in page and "{{ 7*7 }}" in page
    assert "<img" not in card and "**b**" not in card and "&#60;img src=x" in card
    show.run(marked_up, smoke=False)
    printed = capsys.readouterr().out
    assert "[red]x[/red] \\x1b[2J" in printed and "\x1b[2J" not in printed


def test_a_card_holds_no_local_path_and_no_row(marked_up):
    card = (marked_up.model("c") / "README.md").read_text()
    assert (
        str(marked_up.folder.parents[1]) not in card and "rows.jsonl" not in card and card.count("onerror") == 1
    )  # the description


@pytest.mark.parametrize("stage", ["tokenizer", "mlm", "classify", "tag", "translate", "sft", "dpo", "merge"])
def test_each_card_has_its_results_and_a_snippet_that_runs(tour, stage, monkeypatch, capsys):
    card = ModelCard.load(tour.model(stage) / "README.md")
    assert {result.metric_type: result.metric_value for result in card.data.eval_results or []} == tour.metrics[stage][
        "after"
    ]
    assert "| tokenizer | tokenizer |" in card.text
    monkeypatch.chdir(tour.model(stage))
    exec(re.search(r"```python\n(.*?)```", card.text, re.S)[1], {})
    assert capsys.readouterr().out


def test_a_card_names_its_base_its_data_and_their_licences(tmp_path, marked_up):
    folder = shutil.copytree(marked_up.model("sft"), tmp_path / "model")
    lineage = documents.read(folder / "recipe.lock.yaml")
    lineage["recipe"]["stages"]["sft"] |= {"model": "someone/base", "data": [{"source": ["tatsu-lab/alpaca"]}]}
    write_card(folder, lineage)
    card = ModelCard.load(folder / "README.md")
    assert (card.data.base_model, card.data.base_model_relation, card.data.pipeline_tag) == (
        "someone/base",
        "finetune",
        "text-generation",
    )
    assert (card.data.datasets, card.data.language) == (["tatsu-lab/alpaca"], ["en"])
    assert "tatsu-lab/alpaca: cc-by-nc-4.0 (non-commercial use only)" in card.text


@pytest.mark.slow
@pytest.mark.parametrize(("width", "scheme"), [(1100, "light"), (360, "dark")])
def test_the_report_in_a_browser(tour, marked_up, width, scheme):
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page(
            viewport={"width": width, "height": 800}, color_scheme=scheme
        )
        events = []
        for name in ("console", "pageerror", "dialog"):
            page.on(name, lambda event: events.append(event))
        page.on("request", lambda request: request.url.endswith("/report.html") or events.append(request.url))
        for run in (marked_up, tour):
            page.goto((run.folder / "report.html").as_uri())
            text = page.inner_text("body")
            assert all(number(value) in text for metrics in run.metrics.values() for value in metrics["after"].values())
            curves = [
                {"grpo": 4}.get(each["kind"], 1) + (each["kind"] == "kto")
                for each in run.metrics.values()
                if each["history"]
            ]
            assert page.locator("svg polyline.line").count() == sum(curves)
            assert page.evaluate("document.documentElement.scrollWidth") <= width and page.locator("img").count() == 0
        assert page.locator("svg rect").count() and page.locator("table.confusion").count() and "within noise" in text
        assert (page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(255, 255, 255)") == (
            scheme == "light"
        )
    assert events == []
