"""A chain keeps one format, and a stage's template, date, tools and weights reach its model and its lock."""

import json
from datetime import date

import pytest
import torch
import transformers
import yaml

import tuneline
from plain import check_each_training
from support import SGD, at_step, both_sides, fit, make_stage, quick, saved_weights, write_recipe
from templates import FOLDER, WEATHER, assistant, call, tokenizer_with, user
from tuneline import UserError

CHAT = [{"messages": [user("Rain?"), assistant("Yes.")]}]
STRINGS = [{"prompt": "Rain?", "completion": " Yes."}]
PAIRS = [{"prompt": "Rain?", "chosen": " Yes.", "rejected": " No."}]


def templated(tiny, tmp_path, template):
    folder = tmp_path / template
    config = {"vocab_size": 740, "max_position_embeddings": 1024}
    transformers.AutoModelForCausalLM.from_pretrained(tiny("llama", **config)).save_pretrained(folder)
    tokenizer_with(template).save_pretrained(folder)
    return str(folder)


def shown(plan, stage):
    return "".join(piece["text"] for piece in plan["stages"][stage]["example"]).partition("\nrather than:")[0]


def plan_of(tmp_path, **stages):
    return tuneline.plan(write_recipe(tmp_path, **stages), tmp_path / "run")


@pytest.mark.parametrize(
    ("first", "settings", "expected"),
    [
        (CHAT, {}, "<s>\n\nHuman: Rain?\n\nAssistant: Yes.</s>"),
        (STRINGS, {}, "<s>Rain? Yes.</s>"),
        (CHAT, {"chat_template": "none"}, "<s>Rain? Yes.</s>"),
    ],
)
@pytest.mark.slow
def test_dpo_has_the_format_that_sft_trained(tmp_path, tiny, first, settings, expected):
    sft = quick("sft", tiny("llama"), both_sides(tmp_path / "a", first), 1)
    dpo = quick("dpo", "stage:sft", both_sides(tmp_path / "b", PAIRS), 1, **settings)
    assert shown(plan_of(tmp_path, sft=sft, dpo=dpo), "dpo") == expected
    run = tuneline.run(write_recipe(tmp_path, sft=sft, dpo=dpo), tmp_path / "run")
    assert shown(plan_of(tmp_path, sft=sft, dpo=dpo), "dpo") == expected
    for name, stage in (("sft", sft), ("dpo", dpo)):
        assert (
            tuneline.evaluate(run.model(name), name, stage["data"]["source"], include_trained=True)
            == run.metrics[name]["after"]
        )


ASKED = (
    "<s><|start_header_id|>user<|end_header_id|>\n\nRain?<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n"
)


@pytest.mark.parametrize(
    "row",
    [
        *STRINGS,
        {"prompt": "<s>Rain?", "completion": "Yes.</s>"},
        {"prompt": ASKED, "completion": "Yes."},
        {"prompt": ASKED.removeprefix("<s>"), "completion": "Yes.<|eot_id|>\n"},
        {"text": ASKED + "Yes.<|eot_id|>"},
    ],
)
def test_a_string_gets_the_template_and_its_end_token_once(tmp_path, tiny, row):
    stage = quick("sft", templated(tiny, tmp_path, "llama3"), both_sides(tmp_path, [row]))
    assert shown(plan_of(tmp_path, sft=stage), "sft") == ASKED + "Yes.<|eot_id|>"


def test_a_system_column_beside_strings_is_in_the_prompt(tmp_path, tiny):
    rows = [{"system": "Be brief.", "question": "Rain?", "chosen": "Yes.", "rejected": "No."}]
    stage = quick("dpo", tiny("gpt2"), both_sides(tmp_path, rows) | {"columns": {"prompt": "question"}})
    assert shown(plan_of(tmp_path, dpo=stage), "dpo") == "Be brief.\n\nHuman: Rain?\n\nAssistant: Yes.</s>"
    run = tuneline.run(write_recipe(tmp_path, dpo=stage), tmp_path / "run")
    assert (
        tuneline.evaluate(run.model("dpo"), "dpo", stage["data"]["source"], include_trained=True)
        == run.metrics["dpo"]["after"]
    )


def test_a_template_from_a_file_or_another_model_counts_by_its_contents(tmp_path, tiny):
    (tmp_path / "mine.jinja").write_text((FOLDER / "llama3.jinja").read_text(), encoding="utf-8-sig", newline="\r\n")
    for template in (templated(tiny, tmp_path, "llama3"), "mine.jinja"):
        stage = quick(
            "sft", tiny("llama", max_position_embeddings=256), both_sides(tmp_path, CHAT), chat_template=template
        )
        assert shown(plan_of(tmp_path, sft=stage), "sft") == ASKED + "Yes.<|eot_id|>"
    run = tuneline.run(write_recipe(tmp_path, sft=stage), tmp_path / "run")
    assert transformers.GenerationConfig.from_pretrained(run.model("sft")).eos_token_id[-1] >= 700
    (tmp_path / "mine.jinja").write_text((FOLDER / "phi3.jinja").read_text())
    assert plan_of(tmp_path, sft=stage)["stages"]["sft"]["reason"] == "the contents of chat_template changed"
    with pytest.raises(UserError, match=r"chat template, .* not that of the lock"):
        tuneline.reproduce(run.folder, tmp_path / "again")


def test_calls_that_the_template_cannot_write_are_refused_or_with_none_dropped(tmp_path, tiny):
    rows = [*CHAT, {"messages": [user("Rain?"), assistant("", tool_calls=[call("Oslo")])], "tools": [WEATHER]}]
    (tmp_path / "chatml").mkdir()  # which the keyword does not mean
    stage = quick("sft", templated(tiny, tmp_path, "smollm3"), both_sides(tmp_path, rows))
    with pytest.raises(UserError, match="cannot write tool calls, which the data has"):
        plan_of(tmp_path, sft=stage)
    for template, kept in (("none", 1), ("chatml", 2)):
        assert (
            plan_of(tmp_path, sft=stage | {"chat_template": template})["stages"]["sft"]["data"]["train"]["kept"] == kept
        )


def test_the_date_stays_that_of_the_first_day(tmp_path, tiny, monkeypatch):
    def today(day):
        monkeypatch.setattr(
            "tuneline.stages.templated.date", type("Date", (date,), {"today": lambda: date(2027, 1, day)})
        )

    stage = quick("sft", templated(tiny, tmp_path, "llama3_2"), both_sides(tmp_path, CHAT), 3, train={"save_steps": 1})
    recipe = write_recipe(tmp_path, sft=stage)
    monkeypatch.setattr("tuneline.stages.chatting._REPLY_TOKENS", 2)
    today(4)
    assert "04 Jan 2027" in shown(plan_of(tmp_path, sft=stage), "sft")
    whole = tuneline.run(recipe, tmp_path / "whole")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        at_step(patch, 1, lambda loop: 1 / 0)
        tuneline.run(recipe, tmp_path / "stopped")
    today(25)
    resumed, again = tuneline.run(recipe, tmp_path / "stopped"), tuneline.reproduce(whole.folder, tmp_path / "again")
    for run in (resumed, again.run):
        torch.testing.assert_close(saved_weights(run.model("sft")), saved_weights(whole.model("sft")), atol=0, rtol=0)
    assert str(yaml.safe_load((whole.folder / "recipe.lock.yaml").read_text())["recipe"]).count("2027") == 1


def test_a_tree_of_thoughts_has_the_gradients_of_its_turns_as_rows(tmp_path, tiny, monkeypatch):
    turns = [
        turn for n in range(4) for turn in (user(f"Why {n}?"), assistant(f"So {n}.", reasoning_content=f"Hm {n}."))
    ]
    stage = quick("sft", templated(tiny, tmp_path, "qwen3"), both_sides(tmp_path, [{"messages": turns}]), train=SGD)
    assert len(make_stage(tmp_path, stage).train_examples[0].paths()) == 4
    check_each_training(monkeypatch)
    assert fit(tmp_path, stage)[2] == pytest.approx(fit(tmp_path, stage | {"engine": "trl"})[2], abs=1e-5)


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_a_weight_of_two_counts_as_two_rows(tmp_path, tiny, family):
    other = {"messages": [user("Sun?"), assistant("Not today.")]}
    weighed = [{"messages": [user("Rain?"), assistant("Yes.", weight=2)]}, other]
    stages = (
        quick("sft", tiny(family), both_sides(tmp_path / n, rows), train=SGD)
        for n, rows in (("a", weighed), ("b", [*CHAT, *CHAT, other]))
    )
    first, second = (fit(tmp_path, stage)[2] for stage in stages)
    assert first == pytest.approx(second, abs=1e-5)


def test_a_model_learns_to_call_a_tool_and_chat_gives_it_the_result(tmp_path, tiny):
    turns = [
        user("Rain?"),
        assistant("", tool_calls=[call("Oslo")]),
        {"role": "tool", "content": "3"},
        assistant("Yes."),
    ]
    data = both_sides(tmp_path, [{"messages": turns, "tools": [WEATHER]}])
    options = {"chat_template_kwargs": {"enable_thinking": False}}
    stage = quick("sft", templated(tiny, tmp_path, "qwen3"), data, 120, **options)
    model = tuneline.run(write_recipe(tmp_path, sft=stage), tmp_path / "run").model("sft")
    (tmp_path / "tools.json").write_text(json.dumps([WEATHER["function"]]))
    written = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    assert tuneline.generate(model, "Rain?", tools=tmp_path / "tools.json", max_new_tokens=99) == written
    conversation = tuneline.chat(model, tools=[WEATHER])
    assert [conversation.say("Rain?"), conversation.give_result("3")] == [written, "Yes."]
    assert conversation.generator.prompt_for([user("Rain?")]).endswith("</think>\n\n")
    thinking = tuneline.chat(model, chat_template_kwargs={"enable_thinking": True})
    assert thinking.generator.prompt_for([user("Rain?")]).endswith("assistant\n")
    with pytest.raises(UserError, match="`chat_template` is not a variable"):
        tuneline.generate(model, "Rain?", chat_template_kwargs={"chat_template": "x"})
