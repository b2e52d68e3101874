"""tuneline as a notebook uses it."""

import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
import transformers

import tuneline
from support import quick, sample
from tuneline import UserError
from tuneline.models import load

ROWS = [row | {"source": "web"} for row in sample("reviews", 24)]
TEXTS = [row["text"] for row in ROWS]


def recipe(tiny, data, **settings):
    return {"stages": {"only": quick("classification", tiny("bert"), data, **settings)}}


def test_a_table_counts_by_its_contents(tmp_path, tiny):
    def action(data):
        return tuneline.plan(recipe(tiny, data), tmp_path)["stages"]["only"]["action"]

    run = tuneline.run(recipe(tiny, pd.DataFrame(ROWS)), tmp_path)
    assert [action(same) for same in (ROWS, {"source": pd.DataFrame(ROWS)}, [{"source": ROWS}])] == ["reuse"] * 3
    assert action([*ROWS[:-1], ROWS[-1] | {"text": "Another."}]) == "run"
    assert tuneline.reproduce(run.folder, tmp_path / "again").agrees

    dataset = datasets.Dataset.from_list(ROWS).class_encode_column("label")
    splits = datasets.DatasetDict(train=dataset.select(range(20)), test=dataset.select(range(20, 24)))
    metrics = tuneline.run(recipe(tiny, splits), tmp_path).metrics["only"]
    assert metrics["data"]["eval"]["kept"] == 4 and metrics["details"]["after"]["labels"] == ["negative", "positive"]
    assert action({name: split.flatten_indices() for name, split in splits.items()}) == "reuse"
    assert action({"train": splits["train"], "eval": splits["test"]}) == "reuse"
    with pytest.raises(UserError, match="the splits are train, held_out"):
        action({"train": ROWS, "held_out": ROWS})


def test_texts_come_from_any_table_and_keep_its_columns(tour):
    frame = pd.DataFrame({"Text": [*TEXTS[:2], None], "n": pd.array([1, None, 3])}, pd.Index([7, 8, 9], name="id"))
    expected = list(tuneline.predict(tour.model("classify"), frame["Text"]))
    assert expected[0]["prediction"] and expected[2] == {"text": "", "prediction": None}
    expected = [{"id": at, "n": n} | row for at, n, row in zip((7, 8, 9), (1, None, 3), expected, strict=True)]
    for table in (frame, frame.reset_index().to_dict("records"), datasets.Dataset.from_pandas(frame)):
        assert list(tuneline.predict(tour.model("classify"), table)) == expected
    assert len(list(tuneline.embed(tour.model("classify"), frame))) == 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: tuneline.predict(None, "Hi"), "`model` cannot be this NoneType"),
        (lambda model: tuneline.predict(model, 5), "not int"),
        (lambda model: tuneline.predict(model, {"text": ["a"]}), "not dict"),
        (lambda model: tuneline.predict(model, model), "given as `input`"),
        (lambda model: list(tuneline.predict(model, [("a", "b", "c")])), "a list of 3"),
        (lambda model: tuneline.generate(model, "Hi", max_new_tokens="many"), "`max_new_tokens` cannot be this str"),
        (lambda model: tuneline.run(["tour"]), "`recipe` cannot be this list"),
        (lambda model: tuneline.run("tour", overrides="seed=1"), "`overrides` cannot be this str"),
        (lambda model: tuneline.run("tour", callbacks=[transformers.TrainerCallback()]), "`callbacks` cannot"),
        (lambda model: tuneline.evaluate(model, "classification", np.zeros(3)), "data"),
        (lambda model: tuneline.compare(model, 3), "`runs` cannot be this int"),
    ],
)
def test_a_wrong_type_is_a_user_error(tour, call, message):
    with pytest.raises(UserError, match=message):
        call(tour.model("classify"))


def test_callbacks_and_metric_functions(tmp_path, tiny, capsys):
    def broken(event):
        raise KeyError("oops")

    def positives(true, predicted):
        return (
            sum(a == b == "positive" for a, b in zip(true, predicted, strict=True)) + predicted.count("negative") / 100
        )

    heard, stage = [], recipe(tiny, {"source": ROWS, "eval_source": ROWS}, metrics=[positives], steps=12)
    run = tuneline.run(stage, tmp_path, callbacks=[broken, heard.append])
    assert [(each["stage"], each["event"]) for each in heard] == [
        ("only", "start"),
        *[("only", "log")] * 12,
        ("only", "test"),
    ]
    assert capsys.readouterr().err.count("a callback failed") == 1
    predicted = [row["prediction"] for row in tuneline.predict(run.model("only"), TEXTS, precision="fp32")]
    assert heard[-1]["positives"] == pytest.approx(positives([row["label"] for row in ROWS], predicted))
    with pytest.raises(UserError, match="the metric lambda failed with ZeroDivisionError"):
        tuneline.evaluate(
            run.model("only"), "classification", "sample:reviews", metrics=[lambda true, predicted: 1 / 0]
        )


def test_a_model_is_loaded_once_for_many_calls_from_many_threads(tmp_path, tour, monkeypatch):
    loads, load_weights = [], load.load_weights
    monkeypatch.setattr(load, "load_weights", lambda *a, **k: loads.append(a[0]) or load_weights(*a, **k))
    classifier = shutil.copytree(tour.model("classify"), tmp_path / "copy")

    def work(count):
        answers = list(tuneline.predict(classifier, TEXTS[:count], precision="fp32"))
        return answers, list(tuneline.generate(tour.model("clm"), TEXTS[:count], max_new_tokens=3))

    tuneline.unload()
    with ThreadPoolExecutor(4) as threads:
        together = list(threads.map(work, [1, 9, 2, 8] * 2))
    assert together == list(map(work, [1, 9, 2, 8] * 2)) and len(loads) == 2
    (config := classifier / "config.json").write_text(config.read_text().replace('"positive"', '"good"'))
    assert "good" in [row["prediction"] for row in tuneline.predict(classifier, TEXTS)] and len(loads) == 3


def test_a_run_shows_its_table_as_text(tour):
    metrics = {"<b>": tour.metrics["classify"]}
    page = type(tour)(tour.folder, metrics)._repr_html_()
    assert "<td>&lt;b&gt;</td><td>macro_f1</td>" in page and "<b>" not in page and len(repr(tour)) < 400
    assert {"run", "predict", "UserError"} <= set(dir(tuneline))


def test_a_run_leaves_random_numbers_and_logging_as_they_were(tmp_path, tiny):
    def state():
        return (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
            transformers.logging.get_verbosity(),
        )

    stage = recipe(tiny, ROWS)
    transformers.logging.set_verbosity_warning()
    before = state()
    tuneline.run(stage, tmp_path)
    assert state() == before


@pytest.mark.slow
def test_importing_changes_nothing(tour):
    script = """if True:
        import os, sys, warnings
        before = dict(os.environ), list(warnings.filters)
        import tuneline
        assert (dict(os.environ), warnings.filters) == before and "numpy" not in sys.modules
        next(tuneline.predict(sys.argv[1], "Fine."))
        import transformers
        assert transformers.logging.get_verbosity() == 30 and transformers.logging.is_progress_bar_enabled()
    """
    done = subprocess.run([sys.executable, "-c", script, tour.model("classify")], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
