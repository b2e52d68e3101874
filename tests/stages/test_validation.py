"""Validation rows, the step that is kept, early stopping and sweeps."""

import json
import os
import random
import signal

import pytest
import torch
import transformers

import tuneline
from support import at_step, make_stage, quick, sample, saved_weights, write_recipe, write_rows
from tuneline.engine.training.validation import Point, Selection, Validation
from tuneline.errors import Interrupted, UserError
from tuneline.evaluation.intervals import means


def numbered(count, start=0):
    return [{"text": f"review {number}", "label": "ab"[number % 2]} for number in range(start, start + count)]


def texts(stage, split):
    return {row["text"] for row in stage.rows.read(split)}


def classifier(tmp_path, tiny, data, **train):
    return make_stage(tmp_path, quick("classification", tiny("bert"), data, -1, train=train))


@pytest.mark.parametrize(
    ("files", "data", "expected"),
    [
        ({"train": 300, "validation": 30, "test": 40}, {}, (300, 30, 40)),
        ({"train": 300, "validation": 30}, {}, (280, 20, 30)),  # that split is the test
        ({"train": 300, "validation": 30, "test": 40}, {"eval_split": "validation"}, (280, 20, 30)),
        ({"train": 1000}, {}, (855, 45, 100)),
        ({"train": 199, "test": 40}, {}, (199, 0, 40)),
        ({"train": 199, "test": 40}, {"validation_limit": 50}, (149, 50, 40)),
        ({"train": 300, "validation": 30, "test": 40}, {"validation_limit": 0}, (300, 0, 40)),
        ({"train": 300, "validation": 30, "test": 40}, {"validation_limit": 10}, (300, 10, 40)),
        ({"train": 1000, "test": 40}, {"limit": 400}, (400, 20, 40)),
    ],
)
def test_where_the_validation_rows_come_from(tmp_path, tiny, files, data, expected):
    for at, (name, count) in enumerate(files.items()):
        write_rows(tmp_path / "data" / f"{name}.jsonl", numbered(count, 10_000 * at))
    stage = classifier(tmp_path, tiny, {"source": str(tmp_path / "data")} | data)
    parts = [texts(stage, split) for split in ("train", "validation", "eval")]
    assert tuple(map(len, parts)) == expected and len(set().union(*parts)) == sum(expected)


def test_a_cut_takes_what_limit_leaves_over_and_no_prompt_of_train(tmp_path, tiny):
    source = write_rows(tmp_path / "rows.jsonl", numbered(2000))
    cut, uncut = (classifier(tmp_path, tiny, {"source": source, "limit": 300, "validation_limit": n}) for n in (99, 0))
    assert [texts(cut, split) for split in ("train", "eval")] == [texts(uncut, split) for split in ("train", "eval")]
    repeated = classifier(tmp_path, tiny, write_rows(tmp_path / "thrice.jsonl", numbered(200) * 3))
    assert texts(repeated, "validation") and not texts(repeated, "validation") & texts(repeated, "train")


def test_validation_rows_are_never_the_test_rows_and_may_have_strange_labels(tmp_path, tiny):
    train, other = (write_rows(tmp_path / f"{n}.jsonl", numbered(20, n)) for n in (0, 100))
    with pytest.raises(UserError, match="are also the test rows"):
        classifier(tmp_path, tiny, {"source": train, "eval_source": other, "validation_source": other})
    strange = write_rows(tmp_path / "strange.jsonl", [*numbered(9, 500), {"text": "odd", "label": "c"}])
    counts = classifier(tmp_path, tiny, {"source": train, "validation_source": strange}).counts()["validation"]
    assert (counts["kept"], counts["dropped"]) == (9, {"no training row has its label": 1})


@pytest.mark.parametrize("seed", range(6))
def test_by_default_a_tenth_of_the_trained_tokens_is_scored_at_most(tmp_path, tiny, seed):
    rng = random.Random(seed)
    for name, count, start in (
        ("train", rng.choice([30, 400, 3000]), 0),
        ("validation", 900, 10**4),
        ("test", 9, 10**5),
    ):
        write_rows(tmp_path / "data" / f"{name}.jsonl", numbered(count, start))
    epochs = rng.choice([1, 3, 40])
    stage = classifier(tmp_path, tiny, str(tmp_path / "data"), num_train_epochs=epochs)
    trained, total = epochs * stage.train_examples.num_tokens.sum(), stage.step_source().total
    if stage.schedule is None:
        assert epochs * len(stage.train_examples) < 80
    else:
        times = -(-total // stage.schedule.steps(stage.spec, total))
        assert 0.02 * trained < times * stage.schedule.examples.num_tokens.sum() <= 0.102 * trained or times == 10


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sweep": {"train.learning_rate": [1e-3, 1e-2]}}, "`sweep` needs validation rows.*validation_limit"),
        ({"train": {"early_stopping_patience": 2}}, "`train.early_stopping_patience` needs validation rows"),
        ({"train": {"metric_for_best_model": "los"}}, "unknown metric 'los'"),
        ({"sweep": {"max_length": [8, 16]}}, "unknown key that can be swept 'max_length'"),
        ({"sweep": {"lora.r": [1, 2]}}, "needs a `lora` block"),
        ({"sweep": {"train.learning_rate": [1e-3, "high"]}}, "with train.learning_rate=high"),
        ({"sweep": {"train.data_seed": [1] * 9, "global_batch_size": [2] * 9}}, "81 trials"),
    ],
)
def test_what_cannot_be_steered_is_refused_before_training(tmp_path, tiny, settings, message):
    with pytest.raises(UserError, match=message):
        tuneline.plan(write_recipe(tmp_path, only=quick("sft", tiny("gpt2"), "sample:instructions", **settings)))


def selection_of(losses, **options):
    """Rows that all differ from one validation to the next by the same amount, plus a little noise."""
    selection = Selection(Validation(1, None, keeps_best=True, **options))
    for step, loss in enumerate(losses, 1):
        noise = torch.randn(100, generator=torch.Generator().manual_seed(step + int(1000 * loss)))
        selection.add(step, 10, means(loss=loss + 0.1 * (noise - noise.mean())))
    return selection


def test_the_last_step_is_kept_unless_an_earlier_one_is_better_beyond_noise():
    assert selection_of([2.0, 1.0, 1.01]).kept.step == 3
    assert selection_of([2.0, 1.0, 1.2]).kept.step == 2
    assert selection_of([200.0, 100.0, 100.1]).kept.step == 3  # beyond noise, but next to nothing
    assert [selection_of([2, 1, 1.1, 1.2][:count], patience=2).stopped for count in (3, 4)] == [
        None,
        "it stopped improving",
    ]
    rival = selection_of([1.0] * 10, rival=[]).points
    assert all(isinstance(point, Point) and point.draws for point in rival)
    stops = [selection_of(losses, rival=rival).stopped for losses in ([2] * 3, [2] * 4, [2, 2, 2, 1.0], [1.01] * 6)]
    assert stops == [None, "it fell behind", None, None]


@pytest.fixture
def overfitting(tmp_path, tiny):
    """Eight rows, seen forty times."""
    rows = sample("instructions", 60)
    parts = {"source": rows[:8], "validation_source": rows[8:40], "eval_source": rows[40:46]}
    data = {key: write_rows(tmp_path / f"{key}.jsonl", part) for key, part in parts.items()}
    train = {"per_device_train_batch_size": 8, "eval_steps": 4, "lr_scheduler_type": "constant"}
    return quick("sft", tiny("gpt2", resid_pdrop=0.1), data, 40, train=train)


def changed(stage, **train):
    return stage | {"train": stage["train"] | train}


def assert_same_model(one, other):
    torch.testing.assert_close(saved_weights(one.model("only")), saved_weights(other.model("only")), atol=0, rtol=0)


def test_a_run_that_overfits_ends_on_an_earlier_step_and_resumes_to_the_same(tmp_path, overfitting):
    whole = tuneline.run(recipe := write_recipe(tmp_path, only=overfitting), tmp_path / "whole")
    metrics = whole.metrics["only"]
    best = min(metrics["validation"], key=lambda entry: entry["loss"])
    assert metrics["best_step"] == best["step"] < metrics["steps"] == 40
    assert f"best at step {best['step']} of 40. That step was kept" in " ".join(metrics["findings"])

    short = changed(overfitting, max_steps=best["step"], eval_steps=None)
    short["data"] = short["data"] | {"validation_source": None}
    assert_same_model(whole, tuneline.run(write_recipe(tmp_path, "short.yaml", only=short), tmp_path / "short"))

    model, total, count = transformers.AutoModelForCausalLM.from_pretrained(whole.model("only")), 0.0, 0
    for example in make_stage(tmp_path, overfitting).validation_examples:
        ids = torch.tensor(example.input_ids).long()[None]
        labels = ids.where(torch.tensor(example.weights != 0), -100)
        total += torch.nn.functional.cross_entropy(model(ids).logits[0, :-1], labels[0, 1:], reduction="sum").item()
        count += len(example.target_ids)
    assert best["loss"] == pytest.approx(total / count, abs=1e-4)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Interrupted):
        at_step(patch, 33, lambda _: os.kill(os.getpid(), signal.SIGTERM))
        tuneline.run(recipe, tmp_path / "resumed")
    assert "only is training" in (page := (tmp_path / "resumed" / "report.html").read_text()) and "32 of 40" in page
    resumed = tuneline.run(recipe, tmp_path / "resumed")
    assert resumed.metrics["only"]["validation"] == metrics["validation"]
    assert_same_model(resumed, whole)
    assert "is training" not in (tmp_path / "resumed" / "report.html").read_text()


def test_patience_stops_a_run_and_the_last_step_can_be_insisted_on(tmp_path, overfitting):
    stage = changed(overfitting, early_stopping_patience=2, load_best_model_at_end=False)
    metrics = tuneline.run(write_recipe(tmp_path, only=stage), tmp_path / "run").metrics["only"]
    best = min(metrics["validation"], key=lambda entry: entry["loss"])["step"]
    assert metrics["best_step"] == metrics["steps"] == best + 8 < 40


@pytest.mark.parametrize("engine", ["packed", "trl"])
def test_dpo_is_validated_against_the_model_that_it_started_from(tmp_path, tiny, engine):
    rows = sample("preferences", 30)
    data = {"source": write_rows(tmp_path / "a.jsonl", rows[:16])}
    data["validation_source"] = write_rows(tmp_path / "b.jsonl", rows[16:])
    run = tuneline.run(write_recipe(tmp_path, only=quick("dpo", tiny("llama"), data, 3, engine=engine)), tmp_path / "r")
    expected = tuneline.evaluate(run.model("only"), "dpo", data["validation_source"])
    (scores,) = run.metrics["only"]["validation"]
    assert scores == pytest.approx({"step": 3} | {name: expected[name] for name in scores if name != "step"}, abs=1e-4)


@pytest.fixture
def swept(overfitting):
    return changed(overfitting, max_steps=8, eval_steps=2) | {"sweep": {"train.learning_rate": [1e-4, 5e-3, 0, 1e30]}}


def test_a_sweep_gives_the_model_of_its_best_trial_and_stops_the_losers(tmp_path, swept, monkeypatch):
    following = quick("sft", "stage:only", "sample:instructions", 1, train={"learning_rate": 0})
    following["data"] = swept["data"] | {"validation_source": None}
    run = tuneline.run(recipe := write_recipe(tmp_path, only=swept, following=following), tmp_path / "run")
    metrics = run.metrics["only"]
    assert [(trial["winner"], trial["stopped_early"]) for trial in metrics["trials"]] == [
        (False, None),
        (True, None),
        (False, "it fell behind"),
        (False, "it diverged"),
    ]
    assert metrics["trials"][2]["steps"] == 4 and metrics["chosen"] == {"train.learning_rate": 5e-3}
    assert run.metrics["following"]["before"]["loss"] == pytest.approx(metrics["after"]["loss"])
    assert "train.learning_rate=0.005" in (run.model("only") / "README.md").read_text()
    events = list(map(json.loads, (run.folder / "only" / "events.jsonl").read_text().splitlines()))
    assert [event["loss"] for event in events if event["event"] == "log"] == [e["loss"] for e in metrics["history"]]
    plain = changed(swept, learning_rate=5e-3) | {"sweep": {}}
    assert_same_model(run, tuneline.run(write_recipe(tmp_path, "plain.yaml", only=plain), tmp_path / "plain"))

    def stop_the_third(loop):
        if loop.checkpoints.folder.name == "trial-3":
            os.kill(os.getpid(), signal.SIGTERM)

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        at_step(patch, 2, stop_the_third)
        tuneline.run(recipe, tmp_path / "resumed")
    at_step(monkeypatch, 0, lambda loop: loop.checkpoints.folder.name in ("trial-4", "checkpoints") or pytest.fail())
    resumed = tuneline.run(recipe, tmp_path / "resumed")
    assert resumed.metrics["only"]["trials"] == metrics["trials"]
    assert_same_model(resumed, run)


def test_no_choice_changes_when_the_test_rows_do(tmp_path, swept):
    """The second test rows are the training rows, on which the last step and the highest rate would win."""
    stage = changed(swept, max_steps=24, eval_steps=6) | {"sweep": {"train.learning_rate": [5e-3, 2e-2]}}
    runs = [
        tuneline.run(
            write_recipe(tmp_path, only=stage), tmp_path / key, [f"only.data.eval_source={stage['data'][key]}"]
        )
        for key in ("eval_source", "source")
    ]
    one, other = (run.metrics["only"] for run in runs)
    assert one["after"]["loss"] > other["after"]["loss"] + 0.5
    assert (one["trials"], one["best_step"]) == (other["trials"], other["best_step"])
    assert_same_model(*runs)


def test_a_swept_value_overrules_the_stages_own_and_the_lock_repeats_it(tmp_path, tiny):
    data = {"source": "sample:preferences", "limit": 12, "eval_limit": 4, "validation_limit": 6}
    stage = quick("dpo", tiny("llama"), data, 50, lora={"r": 2}, sweep={"beta": [0.5, 0.2], "lora.r": [3]})
    sets = ["only.sweep.train.num_train_epochs=[1]", "only.sweep.train.per_device_train_batch_size=[6]"]
    run = tuneline.run(write_recipe(tmp_path, only=stage), tmp_path / "run", sets)
    metrics = run.metrics["only"]
    assert (metrics["steps"], metrics["metric_for_best_model"]) == (2, "preference_accuracy")
    assert json.loads((run.model("only") / "adapter_config.json").read_text())["r"] == 3
    again = tuneline.reproduce(run.folder, tmp_path / "again")
    assert again.agrees and again.run.metrics["only"]["trials"] == metrics["trials"]
