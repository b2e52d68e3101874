"""Regression, several labels to a text, and summaries."""

import numpy as np
import pytest
import torch
import transformers
from rouge_score.rouge_scorer import RougeScorer
from scipy import stats
from scipy.special import expit, softmax
from sklearn import metrics

import tuneline
from support import SGD, assert_same_update, both_sides, fit, make_stage, quick, sample, trained_weights, write_rows
from tuneline import UserError
from tuneline.evaluation.calibration import fit_temperature, fit_thresholds
from tuneline.evaluation.classes import multi_label_scores
from tuneline.evaluation.regression import correlations, errors
from tuneline.evaluation.summaries import first_sentence, rouge
from tuneline.evaluation.verdicts import judged

RATINGS = sample("ratings")
WORDS = ("billing", "bug", "login")
TICKETS = [
    {"text": f"Ticket {number}: " + " and ".join(names), "label": names}
    for number in range(70)
    for names in [[word for at, word in enumerate(WORDS) if (number % 7 + 1) >> at & 1]]
]


def run_of(tmp_path, stage):
    run = tuneline.run({"stages": {"only": stage}}, tmp_path / "run")
    return run.model("only"), run.metrics["only"]


@pytest.mark.parametrize("engine", ["packed", "trainer"])
@pytest.mark.parametrize("family", ["distilbert", "tuneline"])
@pytest.mark.parametrize("kind", ["regression", "classification"])
def test_the_new_heads_equal_the_trainer_with_its_own_tokenizing_and_batching(tmp_path, tiny, kind, family, engine):
    if kind == "regression":
        folder, rows = tiny(family, "sequence", num_labels=1), RATINGS[:8]
        labels = [float(row["score"]) for row in rows]
    else:
        folder = tiny(family, "sequence", id2label=dict(enumerate(WORDS)), problem_type="multi_label_classification")
        rows, labels = TICKETS[:8], [[float(word in row["label"]) for word in WORDS] for row in TICKETS[:8]]
    train, split = SGD | {"learning_rate": 0.01}, {"micro_batch_tokens": 20} if engine == "packed" else {}
    model, first, losses = fit(
        tmp_path, quick(kind, folder, both_sides(tmp_path, rows), train=train, engine=engine, **split)
    )

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    dataset = [dict(tokenizer(row["text"]), labels=own) for row, own in zip(rows, labels, strict=True)]
    arguments = transformers.TrainingArguments(
        str(tmp_path),
        max_steps=2,
        per_device_train_batch_size=4,
        logging_steps=1,
        use_cpu=True,
        save_strategy="no",
        **train,
    )
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    start = trained_weights(stock)
    trainer = transformers.Trainer(stock, arguments, train_dataset=dataset, processing_class=tokenizer)
    trainer.train()
    assert losses == pytest.approx([entry["loss"] for entry in trainer.state.log_history[:2]], abs=1e-4)
    ours = {
        name: weight - first[name] + start[name] for name, weight in trained_weights(model).items()
    }  # less the offset
    assert_same_update(start, ours, trained_weights(stock), tolerance=3e-4)


@pytest.mark.parametrize(
    ("family", "unit", "offset", "settings"),
    [("bert", 1, 0, {}), ("bert", 10, 2000, {"lora": {"r": 4}, "precision": "bf16"}), ("llama", 1e-4, 0, {})],
)
def test_regression_learns_at_any_scale_and_loads_in_the_pipeline(tmp_path, tiny, family, unit, offset, settings):
    rows = [row | {"score": offset + unit * row["score"]} for row in RATINGS]
    train = {"learning_rate": 5e-3, "per_device_train_batch_size": 16}
    stage = quick("regression", tiny(family), both_sides(tmp_path, rows), 60, train=train, **settings)
    model, found = run_of(tmp_path, stage | {"metrics": [metrics.mean_absolute_error]})
    assert found["after"]["spearman"] > 0.9 and found["after"]["rmse"] < 0.5 * unit
    assert (
        found["majority"]["metrics"]["rmse"] == pytest.approx(2**0.5 * unit) and found["baseline"]["name"] == "TF-IDF"
    )
    for name in ("rmse", "mean_absolute_error", "pearson"):
        assert judged(name, found["change_intervals"][name], 80) == "better"
    texts = [row["text"] for row in rows[:5]]
    expected = [each["score"] for each in transformers.pipeline("text-classification", str(model))(texts)]
    ours = [each["prediction"] for each in tuneline.predict(model, texts, precision=settings.get("precision", "fp32"))]
    assert ours == pytest.approx(expected, abs=0.05 * unit) and expected == pytest.approx(
        [row["score"] for row in rows[:5]], abs=unit
    )
    again = tuneline.evaluate(model, "regression", rows, include_trained=True, metrics=[metrics.mean_absolute_error])
    assert again == pytest.approx(found["after"])


def test_thresholds_come_from_validation_and_predict_uses_them(tmp_path, tiny):
    data = {"source": TICKETS[:42], "validation_source": TICKETS[42:56], "eval_source": TICKETS[56:]}
    model, found = run_of(tmp_path, quick("classification", tiny("bert"), data, 25, lora={"r": 4}))
    stock = transformers.pipeline("text-classification", str(model), top_k=None)

    def probabilities(rows):
        scores = [{each["label"]: each["score"] for each in row} for row in stock([row["text"] for row in rows])]
        return np.array([[row[word] for word in WORDS] for row in scores])

    def true(rows):
        return np.array([[word in row["label"] for word in WORDS] for row in rows])

    thresholds, held_out = list(found["calibration"]["thresholds"].values()), probabilities(TICKETS[42:56])
    for column, has, threshold in zip(held_out.T, true(TICKETS[42:56]).T, thresholds, strict=True):
        assert metrics.f1_score(has, column >= threshold) == max(metrics.f1_score(has, column >= cut) for cut in column)
    chosen = probabilities(TICKETS[56:]) >= thresholds
    assert [row["prediction"] for row in tuneline.predict(model, TICKETS[56:])] == [
        list(np.array(WORDS)[row]) for row in chosen
    ]
    assert found["after"]["macro_f1"] == pytest.approx(metrics.f1_score(true(TICKETS[56:]), chosen, average="macro"))
    assert (
        found["baseline"]["metrics"]["micro_f1"] > 0.9 and "By label" in (tmp_path / "run" / "report.html").read_text()
    )
    as_cells = [row | {"label": "; ".join(row["label"])} for row in TICKETS[56:]]
    assert tuneline.evaluate(model, "classification", as_cells) == pytest.approx(found["after"])


@pytest.mark.parametrize(
    ("cells", "settings", "labels"),
    [
        (["a;b", "a", "c"], {}, ["a", "b", "c"]),
        (["a|b", "b | c"], {}, ["a", "b", "c"]),
        (["a, b", "a", "b"], {}, ["a", "b"]),
        (["['a', 'b c']", '["a"]', "['d' 'a']", "[]"], {}, ["a", "b c", "d"]),
        (["Paris, France", "Lyon, France"], {}, ["Lyon, France", "Paris, France"]),
        (["a,b", "c"], {"problem_type": "multi_label_classification"}, ["a", "b", "c"]),
        (["a;b", "a"], {"problem_type": "single_label_classification"}, ["a", "a;b"]),
        (["1.1", "1.2", "2.1"], {"problem_type": "single_label_classification"}, ["1.1", "1.2", "2.1"]),
        (["[1, 5]", "[6, 9]"], {"problem_type": "single_label_classification"}, ["[1, 5]", "[6, 9]"]),
        ([["a"], ["b"]], {}, ["a", "b"]),
    ],
)
def test_the_labels_that_cells_hold(tmp_path, tiny, cells, settings, labels):
    rows = [{"text": f"Text {number}", "label": cell} for number, cell in enumerate(cells)]
    assert (
        make_stage(tmp_path, quick("classification", tiny("bert"), both_sides(tmp_path, rows), **settings)).labels
        == labels
    )


def test_scores_as_sheets_have_them(tmp_path, tiny):
    cells = {"a": "1,200.5", "b": "1.200,5", "c": "1 200", "d": "4,5", "e": "1.200", "f": "n/a", "Total": "3607"}
    data = both_sides(tmp_path, [{"text": text, "score": cell} for text, cell in cells.items()])
    stage = make_stage(tmp_path, quick("regression", tiny("bert"), data))
    assert [row["score"] for row in stage.test_rows()] == [1200.5, 1200.5, 1200, 4.5, 1.2]
    assert stage.test_examples.counts["dropped"] == {"empty label": 1, "a sheet's total": 1}


def test_a_column_for_each_label(tmp_path, tiny):
    (file := tmp_path / "rows.csv").write_text("text,Billing,Bug\none,1,0\ntwo,x,TRUE\nthree,0,0\nfour,,\n")
    data = {"source": str(file), "eval_source": str(file), "columns": {"label": ["Billing", "Bug"]}}
    stage = make_stage(tmp_path, quick("classification", tiny("bert"), data))
    assert [each.extras["scores"].tolist() for each in stage.train_examples] == [[1, 0], [1, 1], [0, 0]]
    assert stage.labels == ["billing", "bug"] and stage.train_examples.counts["dropped"] == {"empty label": 1}


@pytest.mark.parametrize(
    ("kind", "cells", "message"),
    [
        ("classification", [1, 1.5, 2.25, 4.5], "use `kind: regression`"),
        ("classification", list(range(100, 130)), "use `kind: regression`"),
        ("classification", [[0, 1, 1], [1, 0, 0]], "a list of 0s and 1s"),
        ("classification", [[0, 1], [1, 0]], "a list of 0s and 1s"),
        ("regression", [1, "good"], r"line 2: a score must be a number, not 'good'.*`kind: classification`"),
        ("regression", [1, "1,200"], "not '1,200'"),
        ("regression", [0, 1, 1], "use `kind: classification`"),
        ("regression", [3, 3], "every training row has the score 3"),
    ],
)
def test_labels_of_the_other_task_are_refused(tmp_path, tiny, kind, cells, message):
    rows = [{"text": f"Text {number}", "label": cell} for number, cell in enumerate(cells)]
    with pytest.raises(UserError, match=message):
        tuneline.plan({"stages": {"only": quick(kind, tiny("bert"), both_sides(tmp_path, rows))}})


@pytest.mark.parametrize("seed", range(2))
def test_the_metrics_equal_scipys_and_scikit_learns(seed):
    draw = np.random.default_rng(seed)
    true = draw.integers(2000, 2006, 50).astype(float)
    predicted = true + draw.normal(size=50)
    expected = {
        "spearman": stats.spearmanr(predicted, true)[0],
        "pearson": stats.pearsonr(predicted, true)[0],
        "rmse": metrics.root_mean_squared_error(true, predicted),
        "loss": metrics.mean_squared_error(true, predicted) / 100,
    }
    assert (correlations(predicted, true) | errors(predicted, true, 10)).values == pytest.approx(expected)
    has, claimed = draw.random((2, 300, 4)) < 0.6
    expected = {f"{mean}_f1": metrics.f1_score(has, claimed, average=mean) for mean in ("macro", "micro")}
    assert multi_label_scores(claimed, has).values == pytest.approx(
        expected | {"accuracy": metrics.accuracy_score(has, claimed)}
    )


def test_the_temperature_undoes_overconfidence_but_a_few_right_rows_give_no_certainty():
    draw = np.random.default_rng(0)
    logits = draw.normal(size=(5000, 3))
    one = (logits + draw.gumbel(size=logits.shape)).argmax(1)[:, None] == np.arange(3)
    assert fit_temperature(3 * logits, one, independent=False) == pytest.approx(3, rel=0.06)
    assert fit_temperature(3 * logits, draw.random(logits.shape) < expit(logits), independent=True) == pytest.approx(
        3, rel=0.06
    )
    right = np.array([[1.0, 0]] * 8)
    assert softmax(right[0] / fit_temperature(right, right == 1, independent=False))[0] == pytest.approx(0.9, abs=1e-3)
    assert fit_thresholds(right[:2], right[:2] == 1).tolist() == [0.5, 0.5]


def test_rouge_equals_its_package_and_reads_other_scripts():
    rows = sample("instructions", 40)
    ours, theirs = (
        [row[name].encode("ascii", "replace").decode() for row in rows] for name in ("output", "instruction")
    )
    scorer = RougeScorer(["rouge1", "rouge2", "rougeL"])
    expected = np.mean(
        [[each.fmeasure for each in scorer.score(b, a).values()] for a, b in zip(ours, theirs, strict=True)], 0
    )
    assert list(rouge(ours, theirs).values.values()) == pytest.approx(expected)
    assert rouge(["má mà", "今天下雨"], ["ma mà", "今天下雪"]).values["rouge_l"] == pytest.approx((1 / 2 + 3 / 4) / 2)
    assert (
        first_sentence("Dr. Li uses nets, e.g. GANs, at 0.5 m. They work.") == "Dr. Li uses nets, e.g. GANs, at 0.5 m."
    )


def test_a_summarizer_has_two_lengths_and_stands_beside_the_first_sentence(tmp_path, tiny):
    rows = [
        {"article": f"The room was good. {row['output']} " * 4, "highlights": "The room was very good."}
        for row in sample("instructions", 8)
    ]
    stage = quick("summarization", tiny("t5"), both_sides(tmp_path, rows), 30, max_length=40, max_target_length=4)
    example = make_stage(tmp_path, stage).train_examples[0]
    assert (len(example.extras["source_ids"]), len(example.input_ids)) == (40, 4)
    model, found = run_of(tmp_path, stage)
    assert found["baseline"]["name"] == "the first sentence" and found["baseline"]["metrics"][
        "rouge_l"
    ] == pytest.approx(8 / 9)
    tokenizer, stock = (
        transformers.AutoTokenizer.from_pretrained(model),
        transformers.AutoModelForSeq2SeqLM.from_pretrained(model),
    )
    ids = torch.tensor([tokenizer.encode("summarize: " + rows[0]["article"], truncation=True, max_length=40)])
    expected = tokenizer.decode(stock.generate(ids, max_new_tokens=4)[0], skip_special_tokens=True).strip()
    answer = next(tuneline.predict(model, input=write_rows(tmp_path / "new.jsonl", rows)))
    assert answer["prediction"] == expected == found["details"]["after"]["replies"][0]["reply"] and expected.startswith(
        "The"
    )
