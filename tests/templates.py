"""The released chat templates that TRL ships, each on a tiny tokenizer that has its special tokens."""

import re
from importlib.util import find_spec
from pathlib import Path

from support import tokenizer_for

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
ORIGINALS = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
SPECIAL = re.compile(
    r"<\|[^<>\s]+?>|<[^<>\s|]+\|>|<｜[^<>]+?｜>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</?(?:think|assistant)>"
)
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Looks out of a window",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "Its name"}},
            "required": ["city"],
        },
    },
}


def tokenizer_with(template):
    tokenizer = tokenizer_for("llama")
    tokenizer.chat_template = (FOLDER / f"{template}.jinja").read_text(encoding="utf-8")
    tokenizer.add_tokens(sorted(set(SPECIAL.findall(tokenizer.chat_template))), special_tokens=True)
    return tokenizer


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content} | fields


def call(city):
    return {"type": "function", "function": {"name": "get_weather", "arguments": {"city": city}}}


def replies_in(examples, tokenizer):
    """Each run of tokens in the loss as text, with the ids that come before it on its path."""
    found = []
    for path in (path for example in examples for path in example.paths()):
        on = [False, *(path.weights != 0), False]
        edges = [at for at in range(len(on) - 1) if on[at] != on[at + 1]]
        for start, end in zip(edges[::2], edges[1::2], strict=True):
            found.append((path.input_ids[:start].tolist(), tokenizer.decode(path.input_ids[start:end])))
    return found
