"""Classifiers, taggers and translators: the stock pipeline, `predict` and `evaluate` all agree with the stage."""

from dataclasses import replace

import pytest
import torch
import transformers

import tuneline
from support import both_sides, make_stage, quick, sample, write_recipe, write_rows
from tuneline import UserError
from tuneline.stages import classification

THREE = [row | {"label": ("low", "mid", "high")[number % 3]} for number, row in enumerate(sample("reviews", 12))]
TEXTS = [row["text"] for row in THREE]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("distilbert", {}),
        ("bert", {"lora": {"r": 2}}),
        ("roberta", {"lora": {"r": 2, "target_modules": "all-linear"}}),
        ("gpt2", {}),
        ("llama", {"lora": {"r": 2}, "quantization": "4bit"}),
    ],
)
def test_a_saved_classifier_has_its_labels_and_answers_alike_everywhere(tmp_path, tiny, family, settings):
    data = both_sides(tmp_path, THREE)
    run = tuneline.run(
        write_recipe(tmp_path, c=quick("classification", tiny(family), data, 6, **settings)), tmp_path / "run"
    )
    stock = transformers.pipeline("text-classification", str(run.model("c")))
    assert list(stock.model.config.id2label.values()) == ["high", "low", "mid"]
    expected, ours = stock(TEXTS), list(tuneline.predict(run.model("c"), TEXTS, precision="fp32"))
    assert [row["prediction"] for row in ours] == [row["label"] for row in expected]
    assert [row["score"] for row in ours] == pytest.approx([row["score"] for row in expected], abs=1e-4)
    after = run.metrics["c"]["after"]
    assert (
        after["accuracy"]
        == sum(row["label"] == truth["label"] for row, truth in zip(expected, THREE, strict=True)) / 12
    )
    assert tuneline.evaluate(run.model("c"), "classification", data["source"], include_trained=True) == after
    assert run.metrics["c"]["baseline"]["metrics"]["accuracy"] == 1


def test_a_head_is_kept_for_its_own_labels_and_redrawn_for_others(tmp_path, tiny):
    def head(labels):
        folder = tiny("bert", "sequence", id2label=dict(enumerate(labels)))
        stage = make_stage(tmp_path, quick("classification", folder, "sample:reviews"))
        stored = transformers.AutoModelForSequenceClassification.from_pretrained(folder).classifier.weight
        return stage.labels, torch.equal(stage.factory.build().classifier.weight.cpu(), stored)

    assert head(["positive", "negative"]) == (["positive", "negative"], True)
    assert head(["spam", "ham"]) == (["negative", "positive"], False)


def test_only_a_new_head_is_scored_on_a_sample_and_stages_share_their_baseline(tmp_path, tiny, monkeypatch):
    rows = [{"text": f"{number} {'ab'[number % 3 > 0]}", "label": "ab"[number % 3 > 0]} for number in range(510)]
    data, fits = both_sides(tmp_path, rows), []
    fit = classification.tfidf_predictions
    monkeypatch.setattr(classification, "tfidf_predictions", lambda *given: fits.append(given[-1]) or fit(*given))
    recipe = write_recipe(
        tmp_path,
        new=quick("classification", tiny("bert"), data),
        again=quick("classification", "stage:new", data),
        weighted=quick("classification", "stage:new", data, class_weights={"a": 2}),
    )
    new, again, _ = tuneline.run(recipe, tmp_path / "run").metrics.values()
    assert (new["before_rows"]["accuracy"], new["scored_rows"]["accuracy"]) == (255, 510)
    assert again["before"] == new["after"] and again["before_rows"]["accuracy"] == 510
    assert "on 255 of them" in (tmp_path / "run" / "report.html").read_text()
    assert fits == [(), (2, 1)] and again["baseline"]["metrics"]["accuracy"] == 1

    examples = make_stage(tmp_path, quick("classification", tiny("bert"), data)).test_examples
    sampled = [example.input_ids.tolist() for example in replace(examples, stride=2)]
    assert sampled == [example.input_ids.tolist() for example in examples][::2]


def test_balanced_weights_make_each_class_count_alike(tmp_path, tiny):
    rows = [{"text": str(number), "label": "ab"[number > 5]} for number in range(8)]
    stage = make_stage(
        tmp_path, quick("classification", tiny("bert"), both_sides(tmp_path, rows), class_weights="balanced")
    )
    assert stage.objective().class_weights == pytest.approx((8 / 12, 8 / 4))


def test_lora_pretraining_carries_into_a_classifier(tmp_path, tiny):
    stages = {
        "mlm": quick("mlm", tiny("bert"), "sample:reviews", lora={"r": 2, "target_modules": "all-linear"}),
        "c": quick("classification", "stage:mlm", "sample:reviews", train={"learning_rate": 0.0}),
    }
    run = tuneline.run(write_recipe(tmp_path, **stages), tmp_path / "run")
    ids = torch.arange(5, 15)[None]
    base, adapted, classifier = (
        auto.from_pretrained(folder).bert(ids).last_hidden_state
        for auto, folder in [
            (transformers.AutoModelForMaskedLM, tiny("bert")),
            (transformers.AutoModelForMaskedLM, run.model("mlm")),
            (transformers.AutoModelForSequenceClassification, run.model("c")),
        ]
    )
    assert (adapted - base).abs().max() > 1e-3
    torch.testing.assert_close(classifier, adapted, atol=1e-5, rtol=0)


def test_a_perfect_tagger_scores_one_whatever_the_padding(tmp_path, tiny):
    rows = [
        {"tokens": ["in", "Paris", "now"][:length] * 2, "tags": ["O", "B-LOC", "O"][:length] * 2}
        for length in (1, 2, 3, 3)
    ]
    stage = quick("tagging", tiny("bert"), both_sides(tmp_path, rows), 40, engine="trainer")
    run = tuneline.run(write_recipe(tmp_path, tag=stage), tmp_path / "run")
    assert [run.metrics["tag"]["after"][name] for name in ("accuracy", "sequence_accuracy", "entity_f1")] == [1, 1, 1]
    (answer,) = tuneline.predict(run.model("tag"), "in Paris now")
    assert (answer["tokens"], answer["prediction"]) == (["in", "Paris", "now"], ["O", "B-LOC", "O"])
    stock = transformers.pipeline("token-classification", str(run.model("tag")), aggregation_strategy="none")(
        "in Paris now"
    )
    assert stock[0]["entity"] == "B-LOC"


@pytest.mark.parametrize(("family", "head", "engine"), [("tuneline", "seq2seq", "packed"), ("t5", None, "trainer")])
def test_a_translator_learns_its_rows_and_unseen_sources_are_scored_apart(tmp_path, tiny, family, head, engine):
    rows, new = sample("eng-spa", 4), {"source_text": "Never seen", "target_text": "zzz qqq www kkk"}
    data = {
        "source": write_rows(tmp_path / "a.jsonl", rows),
        "eval_source": write_rows(tmp_path / "b.jsonl", [*rows, new]),
    }
    run = tuneline.run(
        write_recipe(tmp_path, t=quick("translation", tiny(family, head), data, 120, prefix="es: ")), tmp_path / "run"
    )
    for beams in (1, 3):
        assert [row["prediction"] for row in tuneline.predict(run.model("t"), input=data["source"], beams=beams)] == [
            row["target_text"] for row in rows
        ]
    result = run.metrics["t"]
    assert result["engine"] == engine and result["after"]["bleu"] > 60 and result["after"]["bleu_unseen"] == 0
    assert result["data"]["eval"]["also_in_train"] == 4


@pytest.mark.parametrize(
    ("stage", "kind", "sources"),
    [
        ("mlm", "mlm", ["instructions", "reviews"]),
        ("tag", "tagging", ["entities"]),
        ("translate", "translation", ["eng-spa"]),
        ("sft", "sft", ["instructions"]),
        ("dpo", "dpo", ["preferences"]),
    ],
)
def test_evaluate_gives_the_stages_own_numbers(tmp_path, tour, stage, kind, sources):
    held_out = make_stage(
        tmp_path, quick(kind, str(tour.model(stage)), [f"sample:{name}" for name in sources])
    ).rows.read("eval")
    scores = tuneline.evaluate(tour.model(stage), kind, write_rows(tmp_path / "rows.jsonl", held_out))
    assert scores == pytest.approx(
        {name: value for name, value in tour.metrics[stage]["after"].items() if "unseen" not in name}
    )


def test_evaluate_invents_neither_a_head_nor_a_reference(tiny):
    with pytest.raises(UserError, match="no trained head for classifying"):
        tuneline.evaluate(tiny("bert"), "classification", "sample:reviews")
    assert set(tuneline.evaluate(tiny("gpt2"), "dpo", "sample:preferences", ["data.eval_limit=2"])) == {
        "likelihood_accuracy",
        "stop_rate",
    }


def test_an_encoder_is_not_trained_as_a_language_model(tmp_path, tiny):
    with pytest.raises(UserError, match="is not causal"):
        tuneline.plan(write_recipe(tmp_path, sft=quick("sft", tiny("bert"), "sample:instructions")))
