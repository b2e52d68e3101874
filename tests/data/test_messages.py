"""Every column and field of chat data is honoured, or drops its row, or is named as unused."""

import json

import datasets
import pytest

from support import write_rows
from templates import WEATHER, assistant, call, user
from tuneline import UserError
from tuneline.data.formats.rows import CONVERSATIONS, LABELLED_TEXTS, PREFERENCES, TRANSLATIONS
from tuneline.data.sources.refs import DataRefs
from tuneline.data.sources.splits import load_rows
from tuneline.recipe.sections import Data

ASKED, SAID = user("Rain?"), assistant("Yes.")


def load(tmp_path, rows, formats=CONVERSATIONS, **data):
    source = write_rows(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else str(rows)
    loaded = load_rows(str(id(formats)), formats, [DataRefs.of(Data(source=source, **data))], 0, ("train",))
    return list(loaded.read("train")), loaded.facts["train"]


def sharegpt(*turns):
    return [{"from": speaker, "value": value} for speaker, value in turns]


AS_TEXT = {"name": "get_weather", "arguments": '{"city": "Oslo"}'}
TOOL_ROWS = {
    "openai": {
        "messages": [
            ASKED,
            assistant(None, tool_calls=[{"type": "function", "function": AS_TEXT}]),
            {"role": "tool", "content": '{"mm": 3}'},
            SAID,
        ],
        "tools": [WEATHER],
    },
    "openai's older": {
        "messages": [
            user([{"type": "text", "text": "Ra"}, {"type": "text", "text": "in?"}]),
            {"role": "assistant", "function_call": AS_TEXT},
            {"role": "function", "name": "get_weather", "content": '{"mm": 3}'},
            SAID,
        ],
        "functions": [WEATHER["function"]],
    },
    "llama-factory": {
        "conversations": sharegpt(
            ("human", "Rain?"),
            ("function_call", json.dumps(call("Oslo")["function"])),
            ("observation", '{"mm": 3}'),
            ("gpt", "Yes."),
        ),
        "tools": json.dumps([WEATHER["function"]]),
    },
}
RESULT = {"role": "tool", "name": "get_weather", "content": '{"mm": 3}'}
WITH_TOOLS = {"messages": [ASKED, assistant("", tool_calls=[call("Oslo")]), RESULT, SAID], "tools": [WEATHER]}


@pytest.mark.parametrize("form", TOOL_ROWS)
def test_every_form_of_tool_data_gives_the_same_row(tmp_path, form):
    rows, facts = load(tmp_path, [TOOL_ROWS[form]])
    assert (rows, facts["unused"]) == ([WITH_TOOLS], [])


def test_parquet_adds_no_keys_to_arguments_or_schemas(tmp_path):
    other = {"name": "clock", "parameters": {"type": "object", "properties": {"zone": {"type": "string"}}}}
    timed = assistant("", tool_calls=[{"type": "function", "function": {"name": "clock", "arguments": {"zone": "Z"}}}])
    rows = [WITH_TOOLS, {"messages": [ASKED, timed], "tools": [{"type": "function", "function": other}]}]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "rows.parquet")
    assert load(tmp_path, tmp_path / "rows.parquet")[0] == rows


THINKING = assistant("Yes.", reasoning_content="Clouds.")


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": [ASKED, assistant("Yes.", thinking="Clouds.")]}, [ASKED, THINKING]),
        (
            {
                "messages": [
                    ASKED,
                    assistant([{"type": "thinking", "thinking": "Clouds."}, {"type": "text", "text": "Yes."}]),
                ]
            },
            [ASKED, THINKING],
        ),
        ({"prompt": "Rain?", "reasoning": "Clouds.", "response": "Yes."}, [ASKED, THINKING]),
        ({"instruction": "", "input": "Rain?", "output": "Yes."}, [ASKED, SAID]),
        (
            {"instruction": "Rain?", "output": "Yes.", "history": [["Hi", "Ho"]], "system": "Be"},
            [{"role": "system", "content": "Be"}, user("Hi"), assistant("Ho"), ASKED, SAID],
        ),
        ({"messages": [ASKED, SAID | {"weight": 0}, ASKED, SAID]}, [ASKED, SAID | {"weight": 0}, ASKED, SAID]),
        ({"messages": [ASKED, SAID | {"train": False}, ASKED, SAID]}, [ASKED, SAID | {"weight": 0}, ASKED, SAID]),
        ({"messages": [ASKED | {"weight": 0}, SAID | {"weight": 0.5}]}, [ASKED, SAID | {"weight": 0.5}]),
        ({"messages": [ASKED, assistant("No.")], "chosen": SAID}, [ASKED, SAID]),
        ({"messages": [ASKED, assistant(None, refusal="Yes.")]}, [ASKED, SAID]),
    ],
)
def test_what_changes_a_rows_meaning_is_honoured(tmp_path, row, expected):
    rows, facts = load(tmp_path, [row])
    assert (rows, facts["unused"]) == ([{"messages": expected}], [])


@pytest.mark.parametrize(
    ("columns", "reason"),
    [
        *(({"label": bad}, "marked as bad") for bad in (False, "FALSE", 0, "0.0")),
        ({"kto_tag": False}, "marked as bad"),
        ({"rating": "bad"}, "marked as bad"),
        ({"weight": 0}, "weight of 0"),
        ({"images": ["cat.png"]}, "has content other than text"),
        ({"loss_mask": [0, 1]}, "has a mask of its own"),
        ({"messages": [user([{"type": "image"}]), SAID]}, "has content other than text"),
        ({"messages": [ASKED, SAID | {"train_detail": [{"train": False}]}]}, "has a mask within a message"),
        ({"messages": [ASKED, assistant("", function_call={"name": "f", "arguments": "{"})]}, "not valid JSON"),
    ],
)
def test_or_drops_the_row_for_a_counted_reason(tmp_path, columns, reason):
    rows, facts = load(tmp_path, [{"messages": [ASKED, SAID]}, {"messages": [ASKED, SAID]} | columns])
    ((found, count),) = facts["dropped"].items()
    assert (len(rows), count) == (1, 1) and reason in found


def test_a_label_that_is_no_verdict_or_is_turned_off_is_unused(tmp_path):
    classes = [{"prompt": "Topic?", "response": " Sport", "label": number} for number in (0, 1, 2)]
    for rows, data in ((classes, {}), (classes[:2], {"columns": {"label": None}})):
        kept, facts = load(tmp_path, rows, **data)
        assert (len(kept), facts["unused"]) == (len(rows), ["label"])


def test_unused_columns_fields_and_files_are_named(tmp_path):
    row = {"id": 1, "messages": [ASKED | {"name": "Ann", "seen": None}, SAID | {"mood": "dry"}]}
    for name in ("train", "validation"):
        write_rows(tmp_path / "set" / f"{name}.jsonl", [row])
    assert load(tmp_path, tmp_path / "set")[1]["unused"] == ["id", "messages.name", "messages.mood", "validation.jsonl"]
    for name in ("notes.md", "scan.pdf"):
        (tmp_path / "set" / name).write_text("...")
    assert load(tmp_path, tmp_path / "set")[1]["unused"][3:] == ["notes.md", "scan.pdf", "validation.jsonl"]


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": sharegpt(("human", "Rain?")), "chosen": {"from": "gpt", "value": "Yes."}, "rejected": "No."},
        {"instruction": "Rain?", "input": "", "chosen": "Yes.", "rejected": "No."},
        {"input": {"messages": [ASKED]}, "preferred_output": [SAID], "non_preferred_output": [assistant("No.")]},
    ],
)
def test_other_tools_pairs_are_read_with_no_columns(tmp_path, row):
    assert load(tmp_path, [row], PREFERENCES)[0] == [{"prompt": [ASKED], "chosen": "Yes.", "rejected": "No."}]


def test_nested_and_joined_columns(tmp_path):
    columns = {"source_text": "Translation.EN", "target_text": ["title", "translation.de.0"]}
    row = {"translation": {"en": "house", "de": ["Haus"], "fr": "maison"}, "title": "Das"}
    rows, facts = load(tmp_path, [row], TRANSLATIONS, columns=columns)
    assert (rows, facts["unused"]) == ([{"source_text": "house", "target_text": "Das\n\nHaus"}], ["translation.fr"])
    with pytest.raises(UserError, match=r"no column 'translation\.es'"):
        load(tmp_path, [row], TRANSLATIONS, columns=columns | {"source_text": "translation.es"})


@pytest.mark.parametrize(
    ("written", "labels", "dropped"),
    [
        (
            [1, "1", 1.0, "1.0", "+1", "1,0", "1e0", "01", "2.50", "2,5", 2.5, "１", 10, "1.0E1"],
            ["1", "01", "2.5", "10"],
            0,
        ),
        ([True, "TRUE", "False"], ["true", "false"], 0),
        ([0, 1, 2, -1, "-1.0"], ["0", "1", "2"], 2),
        (["cat", "dog", -1], ["cat", "dog"], 1),
        ([-1, 0, 1], ["-1", "0", "1"], 0),
        ([-1, 1], ["-1", "1"], 0),
        ([-2, -1, 0, 1, 2], ["-2", "-1", "0", "1", "2"], 0),
    ],
)
def test_a_labels_spellings_and_minus_one(tmp_path, written, labels, dropped):
    _, facts = load(tmp_path, [{"text": "x", "label": label} for label in written], LABELLED_TEXTS)
    assert (list(facts["labels"]), facts["dropped"].get("empty label", 0)) == (labels, dropped)
