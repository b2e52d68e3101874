"""What a run says about its result."""

import json
import random
import tracemalloc

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from typer.testing import CliRunner

import tuneline
from support import make_stage, quick, sample, saved_weights, write_recipe, write_rows
from tuneline.cli import show
from tuneline.cli.pipeline import commands
from tuneline.errors import UserError
from tuneline.evaluation import baselines
from tuneline.evaluation.findings import repeats_itself
from tuneline.evaluation.verdicts import verdict
from tuneline.stages import classification, merge
from tuneline.stages.chatting import ChatStage


def reviews(tmp_path, name, counts):
    rows = [
        {"text": f"{name} {label} number {number}", "label": label}
        for label, count in counts.items()
        for number in range(count)
    ]
    return write_rows(tmp_path / f"{name}.jsonl", rows)


def run_one(tmp_path, stage, out="run", **options):
    return tuneline.run(write_recipe(tmp_path, only=stage), tmp_path / out, **options)


def test_a_classifier_that_gives_one_answer_is_not_called_better(tmp_path, tiny, capsys):
    counts = {"good": 90, "poor": 10}
    data = {"source": reviews(tmp_path, "train", counts), "eval_source": reviews(tmp_path, "test", counts)}
    run = run_one(tmp_path, quick("classification", tiny("bert"), data, 3, class_weights=None))
    metrics = run.metrics["only"]
    assert metrics["details"]["after"]["classes"]["poor"]["predicted"] == 0
    prior = np.array([91, 11]) / 102
    assert metrics["majority"]["metrics"] == pytest.approx(
        {"accuracy": 0.9, "macro_f1": 0.9 / 1.9, "loss": -(np.log(prior) @ [0.9, 0.1])}
    )
    assert all(verdict(name, metrics).judged != "better" for name in metrics["after"])
    assert str(verdict("accuracy", metrics)) == "within noise of the majority class"
    show.run(run, False)
    for text in (capsys.readouterr().out, (run.folder / "report.html").read_text()):
        assert "never predicts" in text and "class_weights: balanced" in text and "worse than TF-IDF" in text


@pytest.mark.parametrize(
    ("counts", "settings", "weights"),
    [
        ({"a": 30, "b": 10}, {}, ()),
        ({"a": 60, "b": 10, "c": 2}, {}, (1, 6, 10)),
        ({"a": 60, "b": 10}, {"class_weights": None}, ()),
        ({"a": 60, "b": 10}, {"train": {"label_smoothing_factor": 0.1}}, ()),
    ],
)
def test_classes_are_weighed_by_default_only_if_their_sizes_are_far_apart(tmp_path, tiny, counts, settings, weights):
    data = {"source": reviews(tmp_path, "train", counts), "eval_source": reviews(tmp_path, "test", {"a": 1})}
    stage = make_stage(tmp_path, quick("classification", tiny("bert"), data, **settings))
    assert stage.objective().class_weights == weights


def test_many_labels_take_little_memory_and_are_still_told_apart():
    rng = random.Random(0)
    labels = [number % 300 for number in range(3000)]
    texts = [f"topic{label} " + " ".join(f"w{rng.randrange(3000)}" for _ in range(8)) for label in labels]
    tracemalloc.start()
    predicted = baselines.tfidf_predictions(texts[:2700], labels[:2700], texts[2700:])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (predicted == labels[2700:]).mean() > 0.95 and peak < 300 * 2**20


def test_a_baseline_that_fails_does_not_cost_the_run(tmp_path, tiny, monkeypatch, capsys):
    def failing(*_):
        raise MemoryError("Unable to allocate 39 GiB")

    monkeypatch.setattr(classification, "tfidf_predictions", failing)
    run = run_one(tmp_path, quick("classification", tiny("bert"), reviews(tmp_path, "rows", {"a": 11, "b": 12})))
    assert "baseline" not in run.metrics["only"] and "39 GiB" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("I am sorry about that. " * 8, True),
        ("我不知道。" * 12, True),
        (
            "Boil the water, pour it over the leaves, and wait. Then pour the tea, add the milk, and drink it hot.",
            False,
        ),
        ("Yes. Yes.", False),
    ],
)
def test_repeating(text, expected):
    assert repeats_itself(text) == expected


def test_an_empty_reply_is_no_stop_and_bad_replies_are_named(tmp_path, tiny, monkeypatch):
    rounds = iter([["Fine."] * 12, [""] * 6 + ["so it goes on " * 9] * 4 + ["Fine."] * 2])

    def greedy(stage, generator, prompts):
        return [{"prompt": "", "reply": text, "tokens": 1, "stopped": len(text) < 9} for text in next(rounds)]

    monkeypatch.setattr(ChatStage, "greedy", greedy)
    data = {"source": "sample:instructions", "eval_limit": 12}
    metrics = run_one(tmp_path, quick("sft", tiny("gpt2"), data)).metrics["only"]
    assert metrics["after"]["stop_rate"] == pytest.approx(2 / 12)
    starts = ["6 of 12 replies are empty", "4 of 12 replies repeat themselves", "The stop rate fell from 1.00 to 0.17"]
    assert [line.partition(". Try")[0] for line in metrics["findings"]] == starts


def test_dpo_is_not_blamed_for_repeating_that_it_began_with(tmp_path, tiny, monkeypatch):
    replies = [{"prompt": "", "reply": "so it goes on " * 9, "tokens": 36, "stopped": False}] * 4
    monkeypatch.setattr(ChatStage, "greedy", lambda *_: replies)
    stage = quick("dpo", tiny("gpt2"), {"source": "sample:preferences", "eval_limit": 4})
    (finding,) = run_one(tmp_path, stage).metrics["only"]["findings"]
    assert finding.endswith("4 did before this stage. Try more SFT first.")


def test_forgetting_shows_on_the_earlier_stages_test_rows(tmp_path, tiny):
    noise = write_rows(tmp_path / "noise.jsonl", [{"prompt": f"{n}", "completion": " z" * 20} for n in range(20)])
    first, second = quick("sft", tiny("gpt2"), "sample:instructions", 20), quick("sft", "stage:first", noise, 10)
    run = tuneline.run(write_recipe(tmp_path, first=first, second=second), tmp_path / "run")
    scores = run.metrics["second"]["earlier"]["first"]
    assert scores["before"]["loss"] == pytest.approx(run.metrics["first"]["after"]["loss"])
    assert scores["after"]["loss"] > scores["before"]["loss"] + 0.2
    assert any(line.startswith("On the test rows of first, loss went") for line in run.metrics["second"]["findings"])
    assert "test rows of first" in (run.folder / "report.html").read_text()


def test_evaluate_leaves_out_what_any_stage_trained_on(tmp_path, tiny):
    rows = sample("instructions", 30)
    parts = {"a": rows[:8], "b": rows[8:16], "test": rows[16:], "all": rows}
    a, b, test, everything = (write_rows(tmp_path / f"{name}.jsonl", part) for name, part in parts.items())
    first = quick("sft", tiny("gpt2"), {"source": a, "eval_source": test})
    second = quick("sft", "stage:first", {"source": b, "eval_source": test}, lora={"r": 2})
    stages = {"first": first, "second": second, "merged": {"kind": "merge", "model": "stage:second"}}
    run = tuneline.run(write_recipe(tmp_path, **stages), tmp_path / "run")
    scores, own = tuneline.evaluate(run.model("merged"), "sft", everything), run.metrics["second"]
    assert (scores.rows["loss"], scores.data["dropped"]) == (14, {"trained on": 16})
    assert [scores["loss"], *scores.intervals["loss"]] == pytest.approx(
        [own["after"]["loss"], *own["intervals"]["loss"]]
    )
    for moment in ("before", "after"):
        assert run.metrics["merged"][moment]["loss"] == pytest.approx(scores["loss"], abs=1e-4)
    with pytest.raises(UserError, match="8 trained on; `--include-trained`"):
        tuneline.evaluate(run.model("second"), "sft", a)
    arguments = ["evaluate", str(run.model("second")), "--kind", "sft", "--data", a, "--include-trained", "--json"]
    assert json.loads(CliRunner().invoke(commands, arguments).stdout)["rows"]["loss"] == 8


@pytest.mark.parametrize(("precision", "saved"), [("auto", torch.float32), ("bf16", torch.bfloat16)])
def test_a_merge_that_rounding_would_harm_is_saved_in_fp32(tmp_path, tiny, monkeypatch, precision, saved):
    def coarsely(adapter, folder, dtype):  # in bf16, as if the rounding had lost the whole update
        save_merged(adapter, folder, dtype)
        if dtype == torch.bfloat16:
            (folder / "model.safetensors").write_bytes((adapter.base().folder / "model.safetensors").read_bytes())

    save_merged = merge.save_merged
    monkeypatch.setattr(merge, "save_merged", coarsely)
    monkeypatch.setattr(merge, "require_same_logits", lambda *_: None)
    tuned = quick("sft", tiny("llama", dtype=torch.bfloat16), "sample:instructions", 6, lora={"r": 2})
    merging = {"kind": "merge", "model": "stage:tuned", "precision": precision}
    run = tuneline.run(write_recipe(tmp_path, tuned=tuned, merged=merging), tmp_path / "run")
    metrics = run.metrics["merged"]
    assert {weight.dtype for weight in saved_weights(run.model("merged")).values()} == {saved}
    is_kept = abs(metrics["after"]["loss"] - metrics["before"]["loss"]) < 0.01
    assert is_kept == (precision == "auto") == (not metrics["findings"])


def test_compare_pairs_the_runs_that_share_their_test_rows(tmp_path, tiny):
    recipe = write_recipe(tmp_path, only=quick("sft", tiny("gpt2"), "sample:instructions", 4))
    changes = {"still": "only.train.learning_rate=0", "trained": "seed=42", "other": "only.data.eval_limit=7"}
    runs = [tuneline.run(recipe, tmp_path / name, [change]) for name, change in changes.items()]
    still, trained, other = tuneline.compare(*(run.folder for run in runs))["stages"]["only"]
    assert trained["change_intervals"]["loss"] == pytest.approx(runs[1].metrics["only"]["change_intervals"]["loss"])
    assert trained["verdicts"]["loss"] == "better" and not still["verdicts"] and not other["verdicts"]
    assert trained["differences"] == ["train.learning_rate changed from 0.0 to 0.01"]
    shown = CliRunner().invoke(commands, ["compare", *(str(run.folder / "only") for run in runs)]).stdout
    assert "better (change -" in shown and "other/only has no verdict, as the test rows or their tokens differ" in shown
    with pytest.raises(UserError, match="neither a run folder"):
        tuneline.compare(runs[0].folder, tmp_path)


def test_tensorboard_gets_the_curves_and_the_test_scores(tmp_path, tiny):
    data = {"source": "sample:instructions", "validation_limit": 8}
    stage = quick("sft", tiny("gpt2"), data, 4, train={"eval_steps": 2})
    with pytest.raises(UserError, match="unknown tracker 'tensorbord'"):
        run_one(tmp_path, stage, report_to="tensorbord")
    metrics = run_one(tmp_path, stage, report_to="tensorboard").metrics["only"]
    events = EventAccumulator(str(tmp_path / "run" / "only" / "tensorboard" / "only")).Reload()
    curves = {
        "train": metrics["history"],
        "validation": metrics["validation"],
        "test": [{"step": 4} | metrics["after"]],
    }
    for name, curve in curves.items():
        scalars = events.Scalars(f"{name}/loss")
        assert [event.step for event in scalars] == [entry["step"] for entry in curve]
        assert [event.value for event in scalars] == pytest.approx([entry["loss"] for entry in curve])
