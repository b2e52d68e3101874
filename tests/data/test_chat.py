"""Conversations and pairs as tokens: what is trained on, what is shed and what is dropped."""

import random

import pytest
import transformers

from support import real_tokenizer_folder, tokenizer_for
from templates import replies_in
from tuneline.data.encoding.chat import ChatFormat
from tuneline.data.encoding.replies import encode_alternatives, encode_replies
from tuneline.data.formats.cells import Dropped
from tuneline.data.formats.columns import Converter
from tuneline.data.formats.rows import CONVERSATIONS, PREFERENCES

# Like Mistral-Instruct's: the system message joins the last turn, and only if that turn is the user's.
MOVING_SYSTEM = (
    "{{ bos_token }}{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST] "
    "{{ messages[0].content + ' ' if loop.last and messages[0].role == 'system' }}{{ m.content }}[/INST]"
    "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
OWN_END = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}<unk>\n{% endfor %}"
    "{{ '<s>assistant\n' if add_generation_prompt }}"
)


def talk(*contents, system=None):
    turns = [{"role": ("user", "assistant")[at % 2], "content": content} for at, content in enumerate(contents)]
    return [{"role": "system", "content": system}] * bool(system) + turns


def chat_for(family="gpt2", template=None):
    tokenizer = tokenizer_for(family)
    tokenizer.chat_template = template
    return ChatFormat(tokenizer)


def trained_on(chat, example):
    return chat.tokenizer.decode(example.target_ids)


def convert(kind, row):
    return Converter({"sft": CONVERSATIONS, "dpo": PREFERENCES}[kind], row, {}, {})(row)


def test_only_replies_are_trained_on_and_eos_is_among_them_though_it_is_also_padding():
    chat = chat_for()
    chat.tokenizer.pad_token = chat.tokenizer.eos_token
    ((example,),) = (
        row.examples for row in encode_replies([{"messages": talk("Hi", "Hello", "Bye", "Soon")}], chat, 99)
    )
    assert (
        chat.tokenizer.decode(example.input_ids)
        == "\n\nHuman: Hi\n\nAssistant: Hello</s>\n\nHuman: Bye\n\nAssistant: Soon</s>"
    )
    assert trained_on(chat, example) == " Hello</s> Soon</s>"


@pytest.mark.parametrize("template", [None, MOVING_SYSTEM])
@pytest.mark.parametrize(
    "row",
    [{"messages": talk("Hi", "Hello")}, {"text": "Hi"}, {"text": "<s>Hi</s>"}, {"prompt": "Hi", "completion": " you"}],
)
def test_bos_and_eos_come_once(template, row):
    ids = encode_replies([row], chat_for("llama", template), 99)[0].examples[0].input_ids.tolist()
    assert (ids[0], ids.count(1), ids[-1], ids.count(2)) == (1, 1, 2, 1)


def test_a_token_never_spans_prompt_and_completion():
    chat = chat_for()
    (example,) = encode_replies([{"prompt": "What is th", "completion": "e time"}], chat, 99)[0].examples
    assert example.prompt_ids.tolist() == chat.tokenizer("What is th").input_ids
    assert trained_on(chat, example) == "e time</s>"


def test_a_template_with_its_own_end_token_stops_there():
    chat = chat_for(template=OWN_END)
    (example,) = encode_replies([{"messages": talk("Hi", "Hello", "Bye", "Soon")}], chat, 99)[0].examples
    assert trained_on(chat, example) == "Hello<unk>Soon<unk>"
    assert chat.stop_ids() == [2, 3]


def assert_prompts_are_those_of_inference(chat, messages):
    examples = encode_replies([{"messages": messages}], chat, 10**6)[0].examples
    starts = [prompt for prompt, _ in replies_in(examples, chat.tokenizer)]
    replies = [at for at, turn in enumerate(messages) if turn["role"] == "assistant"]
    assert starts == [
        chat.tokenizer.apply_chat_template(messages[:at], add_generation_prompt=True)["input_ids"] for at in replies
    ]


@pytest.mark.parametrize("template", [None, MOVING_SYSTEM, OWN_END])
@pytest.mark.parametrize("seed", range(8))
def test_each_reply_follows_the_prompt_tokens_of_inference(template, seed):
    draw = random.Random(seed)
    contents = [
        "".join(draw.choices(["the ", "é", "\n", "a", ".", " ", "Không"], k=6)) + "x"
        for _ in range(2 * draw.randint(1, 3))
    ]
    assert_prompts_are_those_of_inference(chat_for("llama", template), talk(*contents, system="Be brief" * (seed % 2)))


@pytest.mark.parametrize(
    ("name", "prompt"),
    [
        ("mistral-7b-instruct-v0.3", "<s> [INST] ▁Be ▁brief <0x0A> <0x0A> Hi [/INST]"),
        ("mistral-7b-v0.3", "<s> Be ▁brief <0x0A> <0x0A> H uman : ▁Hi <0x0A> <0x0A> Ass istant :"),
    ],
)
def test_the_real_mistral_tokenizers_token_by_token(name, prompt):
    prompt, reply = prompt.split(), ["▁Hello", "</s>"]
    chat = ChatFormat(transformers.AutoTokenizer.from_pretrained(real_tokenizer_folder(name)))
    (example,) = encode_replies([{"messages": talk("Hi", "Hello", system="Be brief")}], chat, 99)[0].examples
    assert chat.tokenizer.convert_ids_to_tokens(example.input_ids) == prompt + reply
    assert example.weights.tolist() == [0] * len(prompt) + [1] * len(reply)
    for system in (None, "Be brief"):
        assert_prompts_are_those_of_inference(chat, talk("Hi", "Hello", "Và bạn?", "Khỏe.", system=system))
    for text in ("Hello world", " Hello world", "[INST] Hello world"):
        for row in ({"text": text}, {"prompt": text.removesuffix(" world"), "completion": " world"}):
            (plain,) = encode_replies([row], chat, 99)[0].examples
            assert plain.input_ids.tolist() == [*chat.tokenizer(text).input_ids, 2]


def test_the_oldest_turns_are_shed_first_and_the_system_message_stays():
    chat = chat_for()
    (row,) = encode_replies(
        [{"messages": talk("old " * 30, "older " * 30, "Hi", "Hello", system="Be brief")}], chat, 40
    )
    assert row.truncated
    assert chat.tokenizer.decode(row.examples[0].input_ids) == "Be brief\n\nHuman: Hi\n\nAssistant: Hello</s>"


def test_a_cut_reply_gets_no_eos_and_a_prompt_without_room_is_dropped():
    cut, dropped = encode_replies(
        [{"messages": talk("Hi", "word " * 50)}, {"messages": talk("word " * 50, "Hi")}], chat_for(), 30
    )
    assert cut.truncated and len(cut.examples[0].input_ids) == 30 and 2 not in cut.examples[0].input_ids
    assert isinstance(dropped, Dropped) and "no room" in str(dropped)


@pytest.mark.parametrize(("chosen", "rejected"), [("I think so.", "I think not."), ("Không được", "Khi nào")])
def test_transcripts_split_at_the_last_assistant_turn(chosen, rejected):
    opening = "\n\nHuman: One\n\nAssistant: Two\n\nHuman: Three\n\nAssistant: "
    pair = convert("dpo", {"chosen": opening + chosen, "rejected": opening + rejected})
    assert pair == {"prompt": talk("One", "Two", "Three"), "chosen": chosen, "rejected": rejected}


def test_identical_pairs_are_dropped_also_when_cutting_makes_them_so():
    with pytest.raises(Dropped, match="identical"):
        convert("dpo", {"prompt": "Q", "chosen": "same", "rejected": "same"})
    (result,) = encode_alternatives(
        [{"prompt": "Q", "a": " a" * 40 + " yes", "b": " a" * 40 + " no"}], ["a", "b"], chat_for(), 20
    )
    assert str(result) == "identical replies after cutting to max_length"


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Hi", "input": "", "output": "Hello", "text": "not this"},
        {"messages": talk("Hi", "Hello", "never answered")},
        {"messages": '[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]'},
        {"dialogue": talk("Hi", "Hello")},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
        {"prompt": talk("Hi"), "completion": talk("", "Hello")[1:]},
        {"prompt": talk("Hi"), "completion": "Hello"},
        {"chosen": "\n\nHuman: Hi\n\nAssistant: Hello", "rejected": "\n\nHuman: Hi\n\nAssistant: No"},
    ],
)
def test_every_format_of_conversation_gives_the_same_row(row):
    assert convert("sft", row) == {"messages": talk("Hi", "Hello")}


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": talk("Hi"), "chosen": "Yes", "rejected": "No"},
        {"prompt": "Hi", "chosen": talk("Hi", "Yes"), "rejected": talk("Hi", "No")},
        {"prompt": "Hi", "chosen": talk("", "Yes")[1:], "rejected": talk("", "No")[1:]},
        {"chosen": talk("Hi", "Yes"), "rejected": talk("Hi", "No")},
    ],
)
def test_every_format_of_pair_gives_the_same_row(row):
    assert convert("dpo", row) == {"prompt": talk("Hi"), "chosen": "Yes", "rejected": "No"}
