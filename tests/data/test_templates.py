"""With every released template, a reply is trained on as the model would write it, after its prompt at inference."""

import json
import random
import re

import pytest

from templates import ORIGINALS, SPECIAL, WEATHER, assistant, call, replies_in, tokenizer_with, user
from tuneline import UserError
from tuneline.data.encoding import exchanges
from tuneline.data.encoding.builtin_templates import CHATML, HUMAN_ASSISTANT
from tuneline.data.encoding.chat import ChatFormat
from tuneline.data.encoding.replies import encode_alternatives, encode_replies
from tuneline.data.formats.cells import Dropped

RESULT = {"role": "tool", "name": "get_weather", "content": "Drizzle"}
ROWS = {
    "plain": [user("Hello"), assistant("Greetings"), user("Why"), assistant("Because")],
    "reasoning": [
        user("Hello"),
        assistant("Greetings", reasoning_content="Pondering"),
        user("Why"),
        assistant("<think>\nMusing\n</think>\n\nBecause"),
    ],
    "tools": [user("Hello"), assistant("", tool_calls=[call("Oslo")]), RESULT, assistant("Wet")],
}
SAID = {
    "plain": [["Greetings"], ["Because"]],
    "reasoning": [["Pondering", "Greetings"], ["Musing", "Because"]],
    "tools": [["get_weather", "city", "Oslo"], ["Wet"]],
}
CHANNELS = {"thought", "analysis", "final", "assistant", "to", "user", "self", "model"}  # a model writes their names


def encode(template, messages, max_length=10**5, **columns):
    tokenizer = tokenizer_with(template)
    chat = ChatFormat(tokenizer)
    return chat, encode_replies([{"messages": messages} | columns], chat, max_length)[0]


def stock_shows_a_call(tokenizer):
    """With its schema and its result, in any of the forms that templates take."""
    as_text = call("Oslo") | {"function": {"name": "get_weather", "arguments": '{"city": "Oslo"}'}}
    for form in (call("Oslo"), as_text):
        turns = [user("Hello"), assistant("", tool_calls=[form | {"id": "a" * 9}]), RESULT | {"tool_call_id": "a" * 9}]
        try:
            text = tokenizer.apply_chat_template([*turns, assistant("Wet")], tools=[WEATHER], tokenize=False)
        except Exception:
            continue
        if all(word in text for word in ("Oslo", "Drizzle", "window")):
            return True
    return False


@pytest.mark.parametrize("template", ORIGINALS)
def test_the_loss_has_the_replies_and_their_end_tokens_and_nothing_else(template):
    tokenizer = tokenizer_with(template)
    chat = ChatFormat(tokenizer)
    for kind, messages in ROWS.items():
        row = {"messages": messages} | ({"tools": [WEATHER]} if kind == "tools" else {})
        if kind == "tools" and not stock_shows_a_call(tokenizer):
            with pytest.raises(UserError, match=r"cannot write tool (calls|schemas)"):
                encode_replies([row], chat, 10**5)
            continue
        replies = replies_in(encode_replies([row], chat, 10**5)[0].examples, tokenizer)
        for (prompt, reply), said in zip(replies, SAID[kind], strict=True):
            words = re.findall(r"\w+", SPECIAL.sub(" ", reply.removesuffix("</s>")))
            is_call = "Oslo" in said
            assert [word for word in dict.fromkeys(words) if word in said or not (is_call or word in CHANNELS)] == said
            assert not re.search("Hello|Why|Drizzle|window", reply)
            ids = tokenizer(reply, add_special_tokens=False).input_ids
            assert [token in chat.stop_ids() for token in ids].index(True) == len(ids) - 1
            opened = tokenizer.decode(prompt).rstrip().endswith("<think>")
            assert opened + reply.count("<think>") == reply.count("</think>") <= 1
        if kind == "plain" and not chat.template.has_date:
            for (prompt, _), at in zip(replies, (1, 3), strict=True):
                parts = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
                turns = parts if re.match("idefics|smolvlm|llava", template) else messages
                assert prompt == tokenizer.apply_chat_template(turns[:at], add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize(
    ("template", "reply", "expected"),
    [
        (
            "deepseek_r1_distill",
            assistant("<think>\nHm.\n</think>\n\nFour."),
            "Hm.\n</think>\n\nFour.<｜end▁of▁sentence｜>",
        ),
        ("deepseek_r1_distill", assistant("Hm.\n</think>\n\nFour."), "Hm.\n</think>\n\nFour.<｜end▁of▁sentence｜>"),
        ("deepseek_r1_distill", assistant("Four."), "\n</think>\n\nFour.<｜end▁of▁sentence｜>"),
        ("qwen3", assistant("Four.", reasoning_content="Hm."), "<think>\nHm.\n</think>\n\nFour.<|im_end|>"),
        ("gemma4", assistant("<think>Hm.</think>Four."), "<|channel>thought\nHm.\n<channel|>Four.<turn|>"),
        ("llama3", assistant("<think>Hm.</think> Four."), "<think>Hm.</think> Four.<|eot_id|>"),
        ("llama3", assistant("Four.<|eot_id|>"), "Four.<|eot_id|>"),
        ("phi3", assistant("Four."), "Four.<|end|>"),
    ],
)
def test_a_reply_as_its_model_writes_it(template, reply, expected):
    chat, row = encode(template, [user("Twice two?"), reply])
    assert [text for _, text in replies_in(row.examples, chat.tokenizer)] == [expected]


def test_what_a_template_would_lose_drops_the_row():
    two_calls = [user("Hello"), assistant("", tool_calls=[call("Oslo"), call("Rome")])]
    assert str(encode("gptoss", two_calls, tools=[WEATHER])[1]) == "the chat template leaves out a part of a reply"
    thinking = [user("Hello"), assistant("Hi", reasoning_content="Hm.")]
    assert "turn thinking off" in str(encode("qwen3", thinking, chat_template_kwargs={"enable_thinking": False})[1])


def conversation(seed, length):
    draw, turns = random.Random(seed), [{"role": "system", "content": "Be brief."}]
    for number in range(length):
        turns.append(user(f"Question {number}" + " and so on" * draw.randrange(4)))
        if draw.random() < 0.3:
            turns += [assistant("", tool_calls=[call(f"Town {number}")]), RESULT]
        thought = {"reasoning_content": f"Thought {number}"} if draw.random() < 0.7 else {}
        turns.append(assistant(f"Answer {number}", **thought, **({"weight": 0} if draw.random() < 0.1 else {})))
    return turns


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("length", [4, 30])
def test_a_conversation_is_one_tree_whose_history_is_there_once(seed, length):
    turns = conversation(seed, length)
    chat, row = encode("qwen3", turns, tools=[WEATHER])
    (tree,), render = row.examples, chat.tokenizer.apply_chat_template
    places = [at for at, turn in enumerate(turns) if turn["role"] == "assistant" and turn.get("weight", 1)]
    prompts = [render(turns[:at], [WEATHER], add_generation_prompt=True)["input_ids"] for at in places]
    wholes = [render(turns[: at + 1], [WEATHER])["input_ids"][:-1] for at in places]
    expected = [
        (prompt, chat.tokenizer.decode(whole[len(prompt) :])) for prompt, whole in zip(prompts, wholes, strict=True)
    ]
    assert replies_in([tree], chat.tokenizer) == expected
    assert chat.tokenizer.decode(tree.input_ids).count("Question 1 ") <= 1 < len(tree.parents)


@pytest.mark.parametrize("template", ["gemma4_v10", "gptoss", "llama3_1", "mistral_7b_v0_3", "glm5"])
def test_a_long_conversation_gives_what_rendering_each_whole_prompt_gives(monkeypatch, template):
    chat, quick = encode(template, conversation(1, 16), tools=[WEATHER])
    monkeypatch.setattr(exchanges, "_FEW_REPLIES", 10**6)
    monkeypatch.setattr(ChatFormat, "_pieces", lambda self, text, count: [text])
    _, slow = encode(template, conversation(1, 16), tools=[WEATHER])
    assert replies_in(quick.examples, chat.tokenizer) == replies_in(slow.examples, chat.tokenizer)


@pytest.mark.parametrize("max_length", [700, 10**6])
def test_the_work_of_fitting_grows_no_faster_than_the_conversation(monkeypatch, max_length):
    chat, sizes = ChatFormat(tokenizer_with("qwen3")), []
    render = chat.tokenizer.apply_chat_template
    monkeypatch.setattr(chat.tokenizer, "apply_chat_template", lambda m, **k: sizes.append(len(m)) or render(m, **k))
    work = []
    for length in (50, 200):
        sizes.clear()
        encode_replies([{"messages": conversation(0, length)}], chat, max_length)
        work.append(sum(sizes))
    assert work[1] < 5 * work[0]


@pytest.mark.parametrize("max_length", range(60, 400, 37))
def test_no_more_is_shed_than_must_be(max_length):
    turns = [
        turn for number in range(12) for turn in (user(f"Question {number}"), assistant("So " * (number % 4) + "!"))
    ]
    chat, row = encode("llama3", turns, max_length)
    wholes = (chat.tokenizer.apply_chat_template(turns[at:])["input_ids"] for at in range(0, len(turns), 2))
    assert row.examples[0].input_ids.tolist() == next(ids for ids in wholes if len(ids) <= max_length)


def test_a_tree_that_would_be_too_large_for_a_micro_batch_is_split():
    turns = [turn for _ in range(8) for turn in (user("Why"), assistant("So", reasoning_content="x" * 300))]
    chat, row = encode("qwen3", turns, 520)
    assert len(row.examples) == 2 and not row.truncated and len(replies_in(row.examples, chat.tokenizer)) == 8


def test_a_pair_of_calls_shares_its_prompt():
    chat = ChatFormat(tokenizer_with("qwen2_5"))
    row = {"prompt": [user("Rain?")], "a": assistant("", tool_calls=[call("Oslo")]), "b": "No.", "tools": [WEATHER]}
    (result,) = encode_alternatives([row], ["a", "b"], chat, 10**4)
    assert not isinstance(result, Dropped)
    (prompt, chosen), (other, rejected) = replies_in(result.examples, chat.tokenizer)
    assert prompt == other and "window" in chat.tokenizer.decode(prompt) and rejected == "No.<|im_end|>"
    assert chosen == '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call><|im_end|>'


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (
            CHATML,
            "<|im_start|>system\nBe\n\n{0}<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n{1}<|im_end|>\n",
        ),
        (HUMAN_ASSISTANT, "{0}\n\nBe\n\nHuman: Hi\n\nAssistant: {1}</s>"),
    ],
    ids=["chatml", "hh-rlhf"],
)
def test_our_own_templates_write_tools_and_calls(source, expected):
    turns = [{"role": "system", "content": "Be"}, user("Hi"), assistant("So", tool_calls=[call("Oslo")] * 2)]
    text = tokenizer_with("llama3").apply_chat_template(turns, [WEATHER], chat_template=source, tokenize=False)
    listed = 'You may call these tools, each as <tool_call>{"name": ..., "arguments": ...}</tool_call>:\n<tools>\n'
    calls = f"\n<tool_call>{json.dumps(call('Oslo')['function'])}</tool_call>" * 2
    assert text == expected.format(f"{listed}{json.dumps(WEATHER)}\n</tools>", "So" + calls)
