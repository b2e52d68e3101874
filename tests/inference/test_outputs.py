"""What `predict` gives beside its answers, and the files that it writes."""

import csv
import json
from unicodedata import normalize

import openpyxl
import pandas as pd
import pytest
import torch
import transformers

import tuneline
from support import quick, sample
from tuneline import UserError
from tuneline.data.sources.files import read_rows
from tuneline.inference.offsets import entities_in

TEXTS = ['=HYPERLINK("http://x")', 'A fine, "warm" room.\nMá', "", "-5", "bell \x07 _x0041_"]


@pytest.fixture
def sheet(tmp_path):
    with (tmp_path / "in.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(
            [["Ticket ID", "Text", "score"], *([f"00{at}", text, "@9"] for at, text in enumerate(TEXTS))]
        )
    return tmp_path / "in.csv"


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".jsonl", ".parquet"])
def test_a_file_has_the_inputs_columns_and_no_formula(tmp_path, tour, sheet, suffix):
    answers = list(tuneline.predict(tour.model("classify"), input=sheet, probabilities=True))
    assert list(answers[0]) == ["Ticket ID", "input_score", "text", "prediction", "score", "probabilities"]
    path = tuneline.predict(tour.model("classify"), input=sheet, probabilities=True, output=tmp_path / f"out{suffix}")
    rows = [row for _, row in read_rows(path, ["text"])]
    assert [name.written for name in rows[0]][:5] == ["Ticket ID", "Text", "input_score", "prediction", "score"]
    assert [row["ticket_id"] for row in rows] == [f"00{at}" for at in range(5)]
    assert [row["prediction"] or None for row in rows] == [answer["prediction"] for answer in answers]
    assert [row["text"] for row in rows] == ["'" * (suffix == ".csv") + TEXTS[0], *TEXTS[1:]]
    probability = rows[0].get("probability_positive") or rows[0]["probabilities"]["positive"]
    assert float(probability) == answers[0]["probabilities"]["positive"]
    if suffix == ".xlsx":
        assert [cell.data_type for cell in openpyxl.load_workbook(path).active[2]] == list("ssssnnn")
    assert {file.name for file in tmp_path.iterdir()} == {"in.csv", path.name}


def test_an_output_that_cannot_be_written_loses_nothing(tmp_path, tour, sheet):
    (earlier := tmp_path / "out.xlsx").write_text("earlier")
    for output, texts, message in [
        (sheet, {"input": sheet}, "is the input file"),
        (tmp_path / "out.txt", {"input": sheet}, "must be a file that ends in"),
        (tmp_path / "none" / "out.csv", {"input": sheet}, "does not exist"),
        (earlier, {"texts": ["word " * 7000]}, "32,767 characters"),
        (earlier, {"texts": [{"text": "Fine."}, {"body": "Bad."}]}, "row 2: found the columns body"),
    ]:
        with pytest.raises(UserError, match=message):
            tuneline.predict(tour.model("classify"), **texts, output=output)
    assert earlier.read_text() == "earlier" and {file.name for file in tmp_path.iterdir()} == {"in.csv", "out.xlsx"}


def test_probabilities_are_the_stock_ones_at_the_temperature_of_validation(tmp_path, tiny):
    stage = quick("classification", tiny("bert"), {"source": "sample:reviews", "validation_limit": 20}, 8)
    run = tuneline.run({"stages": {"only": stage}}, tmp_path / "run")
    temperature, text = run.metrics["only"]["calibration"]["temperature"], sample("reviews")[0]["text"]
    assert abs(temperature - 1) > 0.05
    assert json.loads((run.model("only") / "tuneline.json").read_text())["calibration"] == {"temperature": temperature}
    stock = transformers.pipeline("text-classification", str(run.model("only")))
    logits = {each["label"]: each["score"] for each in stock(text, top_k=None, function_to_apply="none")}
    expected = dict(zip(logits, (torch.tensor([*logits.values()]) / temperature).softmax(0).tolist(), strict=True))
    plain, calibrated = (
        next(tuneline.predict(run.model("only"), text, precision="fp32", probabilities=on)) for on in (False, True)
    )
    assert plain["score"] == pytest.approx(stock(text)[0]["score"], abs=1e-4)
    assert calibrated["probabilities"] == pytest.approx(expected, abs=1e-4) and calibrated["score"] == max(
        calibrated["probabilities"].values()
    )


def test_a_regression_model_from_elsewhere_gets_no_sigmoid(tiny):
    folder = tiny("bert", "sequence", num_labels=1)
    (expected,) = transformers.pipeline("text-classification", folder, function_to_apply="none")("A fine room.")
    assert next(tuneline.predict(folder, "A fine room.", precision="fp32"))["prediction"] == pytest.approx(
        expected["score"], abs=1e-5
    )
    with pytest.raises(UserError, match="is for classifiers"):
        tuneline.predict(folder, "A fine room.", probabilities=True)


@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_entities_have_their_offsets_in_the_text_as_it_was_given(form):
    text = normalize(form, "Chị  Hòa ở Hà Nội, Hòa ạ")
    words, tags = ["Chị", "Hoà", "ở", "Hà_Nội", ",", "Hoà", "ạ"], ["O", "B-PER", "O", "B-LOC", "O", "B-PER", "I-PER"]
    found = entities_in(text, words, tags)
    assert [(each["label"], normalize("NFC", text[each["start"] : each["end"]])) for each in found] == [
        ("PER", "Hòa"),
        ("LOC", "Hà Nội"),
        ("PER", "Hòa ạ"),
    ]


def test_a_tagger_gives_entities(tour):
    frame = pd.DataFrame({"text": ["  " + " ".join(row["tokens"]) for row in sample("entities", 8)]})
    answers = list(tuneline.predict(tour.model("tag"), frame))
    spans = [(answer["text"], entity) for answer in answers for entity in answer["entities"]]
    assert len(spans) > 4 and all(
        text[each["start"] : each["end"]] == each["text"] == each["text"].strip() for text, each in spans
    )


def test_filled_masks_go_into_parquet(tmp_path, tiny):
    (row,) = pd.read_parquet(tuneline.predict(tiny("bert"), "A [MASK].", output=tmp_path / "out.parquet")).itertuples()
    assert json.loads(row.candidates)[0][0] == row.prediction
