"""What each form of reward gives, and what happens when one goes wrong."""

import asyncio
import json
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from sklearn.metrics import roc_auc_score
from trl.rewards import think_format_reward

import tuneline
from support import both_sides, make_stage, quick, saved_weights, write_recipe, write_rows
from templates import ORIGINALS, WEATHER, assistant, call, tokenizer_with, user
from tuneline import UserError
from tuneline.data.encoding.chat import ChatFormat
from tuneline.data.encoding.replies import encode_replies
from tuneline.engine.generation.sampling import Completion
from tuneline.evaluation.ranking import ranking_accuracy
from tuneline.objectives.grpo import advantages
from tuneline.objectives.rewards import REWARDS, tool_call
from tuneline.recipe.rewards import BUILT_IN
from tuneline.stages.user_functions import Sample

PARIS = {"name": "get_weather", "arguments": {"city": "Paris", "days": 2}}
ROWS = [{"prompt": f"What is {n} and {n}?", "answer": str(2 * n), "Level": n} for n in range(8)]


@pytest.mark.parametrize(
    ("name", "completion", "answer", "expected"),
    [
        ("exact_match", " Rome\n", "Rome", 1),
        ("exact_match", "rome", "Rome", 0),
        ("exact_match", "<think>Paris?</think> 12", [12, "twelve"], 1),
        ("exact_match", "Rome", None, None),
        ("final_number", "3 boxes of 400 make $1,200.00.", "3 * 400 = 1200\n#### 1200", 1),
        ("final_number", "18, I mean 19", 18, 0),
        ("final_number", "So \\boxed{-7}, in 2 steps", "-7", 1),
        ("final_number", "#### Step 2: conclude\nThe answer is 42.", 42, 1),
        ("final_number", "\\boxed{70{,}000}", 70000, 1),
        ("final_number", "10-7", 7, 1),
        ("final_number", "It is .5", 0.5, 1),
        ("final_number", "<think>perhaps 5", 5, 0),
        ("final_number", "5", "five", None),
        ("valid_json", '```json\n{"a": [1]}\n```', None, 1),
        ("valid_json", '{"a": NaN}', None, 0),
        ("valid_json", "4", None, 0),
        ("tool_call", f"<tool_call>{json.dumps(PARIS)}</tool_call>", [{"type": "function", "function": PARIS}], 1),
        ("tool_call", json.dumps(PARIS) * 2, PARIS, 0),
        ("tool_call", json.dumps(PARIS).replace("2", "3"), json.dumps(PARIS), 0),
        ("tool_call", "It is sunny.", PARIS, 0),
        ("tool_call", json.dumps(PARIS), "It is sunny.", None),
    ],
)
def test_the_built_in_rewards(name, completion, answer, expected):
    assert REWARDS[name](completion, answer) == expected and tuple(REWARDS) == BUILT_IN


@pytest.mark.slow
def test_tool_call_reads_what_every_released_template_writes():
    tried = 0
    for template in ORIGINALS:
        chat, options = ChatFormat(tokenizer_with(template)), {"tools": [WEATHER]}
        reply = assistant("", tool_calls=[call("Oslo")])
        if not chat.template.lacks([user("Hi"), reply], options):
            (encoded,) = encode_replies([{"messages": [user("Hi"), reply]} | options], chat, 4096)
            text = chat.tokenizer.decode(encoded.examples[0].target_ids[:-1], skip_special_tokens=True)
            written = partial(chat.written_calls, tools=[WEATHER])
            assert [tool_call(text, [call(city)], written) for city in ("Oslo", "Rome")] == [1, 0], template
            tried += 1
    assert tried > 50


def test_advantages_by_hand():
    rewards = np.array([[1, 3, np.nan], [0.1, 0.1, 0.1], [np.nan] * 3, [5, np.nan, np.nan]])
    step = 1 / (2**0.5 + 1e-4)
    assert advantages(rewards) == pytest.approx(np.array([[-step, step, 0], *[[0] * 3] * 3]), abs=0)
    assert not advantages(rewards)[1:].any()


@pytest.mark.parametrize("seed", range(3))
def test_ranking_accuracy_is_the_area_under_the_roc_curve(seed):
    draw = np.random.default_rng(seed)
    scores, good = draw.integers(5, size=30), draw.random(30) < 0.4
    found = ranking_accuracy("area", scores, good, np.arange(30) // 2)
    assert found.values["area"] == pytest.approx(roc_auc_score(good, scores)) and found.rows["area"] == 15


def grpo(tmp_path, tiny, rewards, rows=ROWS, **settings):
    settings = {"num_generations": 2, "max_completion_length": 4} | settings
    return quick("grpo", tiny("gpt2"), both_sides(tmp_path, rows), 4, rewards=rewards, **settings)


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize(
    ("written", "reward"), [("Perhaps 42", 0), ("Perhaps 42</think>It is 41", 0), ("41?</think>42", 1)]
)
def test_a_thought_that_the_prompt_opened_is_no_answer(tmp_path, tiny, special, written, reward):
    stage = make_stage(tmp_path, grpo(tmp_path, tiny, ["final_number"]))
    stage.tokenizer.add_tokens(["<think>", "</think>"] * special, special_tokens=True)
    prompt, ids = stage.tokenizer.encode("Well? <think>\n"), stage.tokenizer.encode(written)
    sample = stage.as_sample({"prompt": "Well?", "columns": {"answer": 42}}, prompt, Completion(ids))
    assert stage.rewarder([sample]).item() == reward


def test_a_metric_that_fails_after_training_costs_only_itself(tmp_path, tiny, capsys):
    results = iter([[0.5] * 8])
    stage = quick("sft", tiny("gpt2"), both_sides(tmp_path, [row | {"completion": " Yes."} for row in ROWS]))
    run = tuneline.run({"stages": {"sft": stage | {"metrics": [lambda **_: next(results)]}}}, tmp_path / "run")
    assert run.metrics["sft"]["after"].keys() == {"loss", "perplexity", "stop_rate"}
    assert "`metrics` are left out" in capsys.readouterr().err
    assert "tool_call" not in tuneline.evaluate(
        run.model("sft"), "sft", "sample:instructions", ["data.eval_limit=2"], metrics=["tool_call"]
    )


def test_a_models_reward_is_what_stock_transformers_gives(tmp_path, tiny):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>\n{% endfor %}"
    judge = tiny("bert", "sequence", id2label={0: "NEGATIVE", 1: "POSITIVE"})
    ranker = tiny("llama", "sequence", num_labels=1, pad_token_id=0, rms_norm_eps=2e-6)
    tokenizer = transformers.AutoTokenizer.from_pretrained(ranker, chat_template=template)
    tokenizer.save_pretrained(ranker)
    stage = make_stage(tmp_path, grpo(tmp_path, tiny, [{"model": judge, "label": "pos"}, {"model": ranker}]))
    replies = ["Four.", "Four, I think.", "", "long " * 200 + "and good"]
    found = stage.rewarder([Sample({"prompt": [user("Two and two?")]}, reply, []) for reply in replies])

    def stock(folder, ids):
        model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
        return model(torch.tensor([ids[:1] + ids[1:][-95:]])).logits[0]

    for (probability, reward), reply in zip(found, replies, strict=True):
        ids = transformers.AutoTokenizer.from_pretrained(judge).encode(f"Two and two?\n\n{reply}")
        assert probability == pytest.approx(stock(judge, ids).softmax(0)[1].item(), abs=1e-5)
        ids = tokenizer.apply_chat_template([user("Two and two?"), assistant(reply)])["input_ids"]
        assert reward == pytest.approx(stock(ranker, ids).item(), abs=1e-4)


def test_functions_get_what_trl_gives_them(tmp_path, tiny):
    calls, loops = [], set()

    async def spy(prompts, completions, completion_ids, answer, Level, trainer_state, log_metric, log_extra):
        calls.append((prompts, completions, completion_ids, answer, Level, trainer_state.global_step))
        loops.add(asyncio.get_running_loop())
        log_metric("level", Level[0])
        prompts[0][0]["content"] = "changed"
        return torch.tensor(list(map(len, completion_ids)))

    rows = [row | {"prompt": [user(row["prompt"])]} for row in ROWS]
    stage = grpo(tmp_path, tiny, [spy, think_format_reward], rows)
    run = tuneline.run({"stages": {"rl": stage}}, tmp_path / "run")
    prompts, completions, ids, answers, levels, step = calls[3]
    assert step == 2 and prompts[1] != prompts[2] == prompts[3] == [user(f"What is {levels[3]} and {levels[3]}?")]
    assert (
        answers == [str(2 * level) for level in levels] and completions[0][0]["role"] == "assistant" and len(ids) == 4
    )
    assert calls[-1][0][1] == rows[1]["prompt"] and len(loops) == 1
    assert run.metrics["rl"]["history"][2]["rewards/level"] == levels[0]
    assert run.metrics["rl"]["after"].keys() == {"reward", "rewards/spy", "rewards/think_format_reward", "stop_rate"}


def test_a_function_from_python_is_known_by_what_it_holds(tmp_path, tiny):
    def counting(letter):
        return lambda completions, **_: [text.count(letter) for text in completions]

    def action(letter):
        return tuneline.plan({"stages": {"rl": grpo(tmp_path, tiny, [counting(letter)])}}, tmp_path / "run")["stages"][
            "rl"
        ]["action"]

    tuneline.run({"stages": {"rl": grpo(tmp_path, tiny, [counting("e")])}}, tmp_path / "run")
    assert (action("e"), action("a")) == ("reuse", "run")


FILE = """
import pathlib
pathlib.Path(__file__).with_name("ran").touch()

def score(completions, answer, trainer_state, **_):
    rewards = [len(text) for text in completions]
    if pathlib.Path(__file__).with_name("broken").exists() and trainer_state.global_step == 2:
        {fault}
    return rewards
"""


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (
            "1 / ('10' not in answer)",
            r"raised ZeroDivisionError.*rewards.py, line 8, for .*line 6 \('What is 5 and 5\?'\)",
        ),
        ("rewards.pop()", r"returned 3 values for the 4 samples from .*line 5"),
        ("rewards[2] = float('nan')", r"returned nan for .*line 6"),
        ("rewards[0] = 'good'", r"returned 'good' for .*line 5"),
    ],
)
def test_a_reward_that_fails_is_named_with_its_row_and_loses_no_step(tmp_path, tiny, fault, message):
    (tmp_path / "rewards.py").write_text(FILE.format(fault=fault))
    stage = grpo(tmp_path, tiny, ["rewards.py:score"], beta=0.1, train={"train_sampling_strategy": "sequential"})
    recipe = write_recipe(tmp_path, rl=stage)
    (tmp_path / "broken").touch()
    with pytest.raises(UserError, match=rf"(?s)rl: at step 3: the reward score: it {message}.*goes on from step 2"):
        tuneline.run(recipe, tmp_path / "run", trust_remote_code=True)
    if "nan" in fault:
        (tmp_path / "broken").unlink()
        resumed, whole = (tuneline.run(recipe, tmp_path / out, trust_remote_code=True) for out in ("run", "whole"))
        torch.testing.assert_close(saved_weights(resumed.model("rl")), saved_weights(whole.model("rl")), atol=0, rtol=0)
        assert all(resumed.metrics["rl"][key] == whole.metrics["rl"][key] for key in ("history", "samples", "after"))


def test_a_file_runs_only_with_the_flag_and_counts_by_its_contents(tmp_path, tiny):
    (file := tmp_path / "rewards.py").write_text(FILE.format(fault="pass"))
    recipe = write_recipe(tmp_path, rl=grpo(tmp_path, tiny, "rewards.py:score"))
    with pytest.raises(UserError, match=r"rewards.py is code.*--trust-remote-code"):
        tuneline.run(recipe, tmp_path / "run")
    assert not (tmp_path / "ran").exists()
    run = tuneline.run(recipe, tmp_path / "run", trust_remote_code=True)
    for published in ("tuneline.json", "recipe.lock.yaml", "README.md"):
        assert str(file) not in (run.model("rl") / published).read_text()
    assert tuneline.reproduce(run.folder, tmp_path / "again", trust_remote_code=True).agrees

    file.write_text(file.read_text().replace("len(text)", "-len(text)"))
    planned = tuneline.plan(recipe, run.folder, trust_remote_code=True)["stages"]["rl"]
    assert (planned["action"], planned["reason"]) == ("run", "the contents of rewards changed")
    with pytest.raises(UserError, match="not that of the lock"):
        tuneline.reproduce(run.folder, tmp_path / "third", trust_remote_code=True)


@pytest.mark.parametrize(
    ("rewards", "settings", "message"),
    [
        (["exact_macth"], {}, "did you mean 'exact_match'"),
        ([{"regex": "("}], {}, "not a regular expression"),
        (["tool_call"], {}, r"no row has an answer.*columns"),
        ([{"model": "stage:later"}], {}, "unknown stage 'later'"),
        (["missing.py:score"], {}, "missing.py"),
        (["python:gone@12ab"], {}, "given from Python"),
        (["valid_json"], {"reward_weights": [1, 2]}, "a weight for each"),
        (["valid_json"], {"num_generations": 3}, r"`num_generations` \(3\) must divide it \(4\)"),
        (["valid_json"], {"epsilon": 0.2}, "none is clipped"),
    ],
)
def test_mistakes_are_found_by_plan(tmp_path, tiny, rewards, settings, message):
    with pytest.raises(UserError, match=message):
        tuneline.plan(write_recipe(tmp_path, rl=grpo(tmp_path, tiny, rewards, **settings)))


def test_a_label_is_checked_before_its_classifier_is_trained(tmp_path, tiny):
    judge = quick("classification", tiny("bert"), "sample:reviews")
    recipe = write_recipe(tmp_path, judge=judge, rl=grpo(tmp_path, tiny, [{"model": "stage:judge"}]))
    with pytest.raises(UserError, match="say which `label` is rewarded: negative, positive"):
        tuneline.plan(recipe)
    with pytest.raises(UserError, match="neither a classifier nor a reward model"):
        tuneline.plan(recipe, overrides=[f"rl.rewards.0.model={tiny('gpt2')}"])


def test_sft_and_evaluate_report_rewards_as_metrics(tmp_path, tiny):
    """Only the first reply of each conversation is a call, and the second is there for `exact_match`."""
    turns = [
        user("Weather?"),
        assistant("", tool_calls=[call("Oslo")]),
        {"role": "tool", "content": "9"},
        assistant("Cold."),
    ]
    rows = [{"messages": turns, "id": number} for number in range(4)]
    model, metrics = tiny("gpt2", n_positions=256), ["tool_call", "exact_match", {"regex": "Oslo"}]
    stage = quick("sft", model, both_sides(tmp_path, rows), 70, metrics=metrics)
    run = tuneline.run({"stages": {"sft": stage}}, tmp_path / "run")
    before, after = (run.metrics["sft"][moment] for moment in ("before", "after"))
    assert (before["tool_call"], after["tool_call"], after["exact_match"], after["regex"]) == (0, 1, 1, 0.5)

    def ids(id, **_):
        return id

    scores = tuneline.evaluate(run.model("sft"), "sft", tmp_path / "rows.jsonl", include_trained=True, metrics=[ids])
    assert scores["ids"] == 1.5 and scores.rows["ids"] == 4
    with pytest.raises(UserError, match="4 trained on"):
        tuneline.evaluate(run.model("sft"), "sft", write_rows(tmp_path / "again.jsonl", rows), metrics=[ids])
    with pytest.raises(UserError, match="4 trained on"):
        tuneline.evaluate(run.model("sft"), "grpo", rows, ["rewards=exact_match"])
