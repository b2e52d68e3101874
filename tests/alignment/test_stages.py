"""KTO, reward models, GRPO and distillation, as whole stages."""

import numpy as np
import pytest
import torch
import transformers

import tuneline
from support import SGD, both_sides, make_stage, quick, sample, training_of, write_recipe
from templates import assistant, user
from tuneline import UserError
from tuneline.recipe import documents

QUESTIONS = [{"prompt": row["instruction"]} for row in sample("instructions", 24)]


def test_grpo_raises_the_reward_and_reports_how(tmp_path, tiny):
    settings = {"rewards": [{"regex": "^ [a-z]"}], "max_completion_length": 2, "beta": 0.001}
    train = {"per_device_train_batch_size": 32, "eval_steps": 10, "lr_scheduler_type": "constant"}
    data = both_sides(tmp_path, [{"prompt": f"Number {n}"} for n in range(80)]) | {"validation_limit": 8}
    run = tuneline.run(
        {"stages": {"rl": quick("grpo", tiny("gpt2"), data, 20, train=train, **settings)}}, tmp_path / "run"
    )
    metrics, report = run.metrics["rl"], (run.folder / "report.html").read_text()
    assert metrics["change_intervals"]["reward"][0] > 0.1 and metrics["global_batch_size"] == 32
    first, last = metrics["history"][0], metrics["history"][-1]
    assert first["kl"] == pytest.approx(0, abs=1e-8) and last["kl"] > 0.1 and last["entropy"] < first["entropy"]
    assert [entry["step"] for entry in metrics["samples"]] == [1, 6, 11, 16, 20]
    assert [entry["step"] for entry in metrics["validation"] if "reward" in entry] == [10, 20]
    assert all(
        title in report for title in ("Reward, and validation", "Tokens in a sample", "Entropy", "KL from", "Step 20")
    )
    again = tuneline.evaluate(run.model("rl"), "grpo", tmp_path / "rows.jsonl", include_trained=True)
    assert again == pytest.approx(metrics["after"])


@pytest.mark.parametrize("beta", [0, 0.1])
def test_a_group_of_equal_rewards_is_trained_on_only_for_the_kl_term(tmp_path, tiny, beta):
    settings = {"rewards": [{"regex": ""}], "max_completion_length": 5, "num_generations": 4, "beta": beta}
    training = training_of(tmp_path, quick("grpo", tiny("gpt2"), both_sides(tmp_path, QUESTIONS), **settings))
    prepared = training.prepare(0, training.source.step(0))
    (tree,) = prepared.step.values()
    assert len(tree.branches()) == 4 if beta else tree.num_tokens == 2
    assert prepared.figures["frac_reward_zero_std"] == 1


def test_rewards_that_never_differ_are_a_finding(tmp_path, tiny):
    stage = quick(
        "grpo",
        tiny("gpt2"),
        both_sides(tmp_path, QUESTIONS[:4]),
        rewards="valid_json",
        num_generations=2,
        max_completion_length=2,
    )
    assert "all samples had the same reward" in "".join(
        tuneline.run({"stages": {"rl": stage}}, tmp_path / "run").metrics["rl"]["findings"]
    )


def test_grpo_after_an_adapter_is_held_to_that_adapter_and_merges(tmp_path, tiny):
    sft = quick("sft", tiny("llama"), {"source": "sample:instructions", "limit": 8, "eval_limit": 2}, lora={"r": 2})
    settings = {"rewards": [{"regex": "e"}], "max_completion_length": 3, "num_generations": 2, "beta": 0.1}
    rl = sft | {"kind": "grpo", "model": "stage:sft"} | settings
    run = tuneline.run(
        write_recipe(tmp_path, sft=sft, rl=rl, merge={"kind": "merge", "model": "stage:rl"}), tmp_path / "run"
    )
    assert run.metrics["rl"]["history"][0]["kl"] == pytest.approx(0, abs=1e-8)
    assert run.metrics["merge"]["after"] == pytest.approx(run.metrics["merge"]["before"], abs=1e-4)


@pytest.mark.parametrize(
    ("row", "settings", "prompt", "answer"),
    [
        ({"prompt": "One two  three four", "answer": 5}, {"max_prompt_words": 3}, "One two three", 5),
        ({"messages": [user("Hi"), assistant("Yes")]}, {}, "\n\nHuman: Hi\n\nAssistant:", "Yes"),
        ({"prompt": "2+2?", "completion": "5", "label": False}, {}, "2+2?", None),
        ({"messages": [user("Hi")]}, {}, "\n\nHuman: Hi\n\nAssistant:", None),
        ({"prompt": "Hi", "system": "Be kind."}, {}, "Be kind.\n\nHuman: Hi\n\nAssistant:", None),
        ({"instruction": "Add", "input": "1 2", "output": "3"}, {}, "\n\nHuman: Add\n\n1 2\n\nAssistant:", "3"),
        ({"chosen": "\n\nHuman: Hi\n\nAssistant: Yes", "rejected": "-"}, {}, "\n\nHuman: Hi\n\nAssistant:", "Yes"),
    ],
)
def test_the_rows_that_are_prompts(tmp_path, tiny, row, settings, prompt, answer):
    stage = make_stage(
        tmp_path, quick("grpo", tiny("gpt2"), both_sides(tmp_path, [row]), rewards="valid_json", **settings)
    )
    assert stage.tokenizer.decode(stage.train_examples[0].input_ids) == prompt
    assert stage.questions(stage.test_rows()[0])[0]["columns"].get("answer") == answer


def test_kto_reads_thumbs_and_evens_them_out(tmp_path, tiny):
    rows = [
        {"messages": [user(f"Question {number}"), assistant(reply)], "rating": rating}
        for number in range(6)
        for reply, rating in (("Gladly.", "👍"), ("No.", "👎"), ("Never.", "down"), ("Perhaps.", ""))
    ]
    stage = quick("kto", tiny("gpt2"), both_sides(tmp_path, rows), 6)
    planned = tuneline.plan({"stages": {"kto": stage}})["stages"]["kto"]
    assert (planned["settings"]["desirable_weight"], planned["settings"]["undesirable_weight"]) == (2, 1)
    assert planned["data"]["train"]["dropped"] == {"empty label": 6}
    metrics = tuneline.run({"stages": {"kto": stage}}, tmp_path / "run").metrics["kto"]
    assert (metrics["before"]["preference_accuracy"], metrics["after"]["preference_accuracy"]) == (0.5, 1)
    with pytest.raises(UserError, match="no column marks each reply as good or bad"):
        tuneline.plan({"stages": {"kto": stage | {"data": "sample:instructions"}}})


def test_a_reward_model_computes_its_prompt_once_and_loads_in_transformers(tmp_path, tiny):
    rows = [
        {"prompt": [user(f"Question {n}")], "chosen": "Yes.", "rejected": "No, not at all." if n else "No"}
        for n in range(4)
    ]
    stage = quick("reward", tiny("llama"), both_sides(tmp_path, rows), 6, lora={"r": 2})
    example = make_stage(tmp_path, stage).train_examples[0]
    assert example.num_tokens < 0.7 * sum(path.num_tokens for path in example.paths())
    run = tuneline.run({"stages": {"reward": stage}}, tmp_path / "run")
    metrics = run.metrics["reward"]
    assert metrics["after"]["accuracy"] == 1 and metrics["baseline"]["metrics"] == {"accuracy": 0.25}

    model = transformers.AutoModelForSequenceClassification.from_pretrained(run.model("reward"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.model("reward"))
    texts = [
        tokenizer.apply_chat_template([user("Question 0"), assistant(text)], return_tensors="pt")
        for text in ("Yes.", "No")
    ]
    chosen, rejected = (model(**inputs).logits.item() for inputs in texts)
    assert metrics["details"]["after"]["margins"][0] == pytest.approx(chosen - rejected, abs=1e-4)
    (answer,) = tuneline.predict(run.model("reward"), [("Question 0", "Yes.")], precision="fp32")
    assert answer["prediction"] == pytest.approx(chosen, abs=1e-4)
    with pytest.raises(UserError, match="merged already"):
        tuneline.plan({"stages": {"reward": stage, "merge": {"kind": "merge", "model": "stage:reward"}}})


def test_distills_loss_is_the_kl_from_the_teacher(tmp_path, tiny):
    """The teacher has spare outputs, as a family's larger models often have."""
    teacher = tiny("llama", initializer_range=0.3, vocab_size=704)
    rows = [{"prompt": row["instruction"], "completion": " " + row["output"]} for row in sample("instructions", 4)]
    stage = quick("distill", tiny("llama"), both_sides(tmp_path, rows), 5, teacher=teacher, train=SGD)
    run = tuneline.run({"stages": {"student": stage}}, tmp_path / "run")
    models = [transformers.AutoModelForCausalLM.from_pretrained(each) for each in (teacher, run.model("student"))]
    divergences = []
    for example in make_stage(tmp_path, stage).test_examples:
        ids, vocab = torch.tensor(example.input_ids)[None].long(), models[1].config.vocab_size
        p, q = (torch.distributions.Categorical(logits=model(ids).logits[0, :-1, :vocab]) for model in models)
        divergences += torch.distributions.kl_divergence(p, q)[example.weights[1:] != 0].tolist()
    metrics = run.metrics["student"]
    assert metrics["before"]["loss"] > metrics["after"]["loss"] == pytest.approx(np.mean(divergences), abs=1e-4)


def test_a_student_without_a_template_takes_its_teachers(tmp_path, tiny):
    data = {"source": "sample:instructions", "limit": 4, "eval_limit": 2}
    (tmp_path / "own.jinja").write_text(
        "{% for m in messages %}{{ m.role }} says {{ m.content }}</s>{% endfor %}assistant says".replace(
            "assistant says", "{% if add_generation_prompt %}assistant says{% endif %}"
        )
    )
    teacher = quick("sft", tiny("llama"), data, chat_template="own.jinja")
    recipe = write_recipe(
        tmp_path, teacher=teacher, student=quick("distill", tiny("mistral"), data, teacher="stage:teacher")
    )
    assert "user says" in tuneline.plan(recipe)["stages"]["student"]["example"][0]["text"]
    with pytest.raises(UserError, match="needs the student's vocabulary"):
        tuneline.plan(recipe, overrides=["student.chat_template=chatml"])


def test_a_models_lock_has_the_stages_that_gave_its_rewards_and_taught_it(tour):
    def stages_behind(name):
        return list(documents.read(tour.model(name) / "recipe.lock.yaml")["recipe"]["stages"])

    assert stages_behind("grpo") == ["tokenizer", "sft", "reward", "grpo"]
    assert stages_behind("distill") == ["tokenizer", "clm", "sft", "distill"]
    assert (
        tuneline.evaluate(tour.model("grpo"), "grpo", "sample:instructions").keys()
        == tour.metrics["grpo"]["after"].keys()
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"label_smoothing": 0.1}, "`label_smoothing` would be ignored: it is for robust"),
        ({"loss_type": "exo_pair"}, "needs a `label_smoothing`"),
        ({"loss_type": ["orpo", "sigmoid"]}, "cannot be added"),
        ({"loss_type": "simpo", "engine": "trl"}, "has neither"),
        ({"kind": "distill", "teacher": "t", "max_completion_length": 9}, "needs `on_policy: true`"),
        ({"kind": "kto", "train": {"neftune_noise_alpha": 5}}, "would be ignored"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        tuneline.plan({"stages": {"only": {"kind": "dpo", "model": "m", "data": "d"} | settings}})
