"""Conversations and prompts with replies as examples that fit: the oldest turns go first, then the end of the reply."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice

from tuneline.data.encoding.chat import ChatFormat, Prompt, without_oldest_turn
from tuneline.data.encoding.store import Encoded
from tuneline.data.example import Example, Node
from tuneline.data.formats.cells import Dropped
from tuneline.data.formats.rows import Row

Exchange = tuple[list[int], list[int]]  # a prompt's ids and its reply's
_NO_ROOM = "prompt leaves no room for a reply within max_length"


@dataclass(frozen=True)
class _Draft:
    """A row on its way to fitting: its conversation, and how to list the (prompt, reply) texts to train on."""

    prompt: Prompt
    exchanges: Callable[[Prompt], list[tuple[Prompt, str]]]


def encode_replies(rows: list[Row], chat: ChatFormat, max_length: int) -> list[Encoded | Dropped]:
    def draft(row: Row) -> _Draft:
        if "messages" in row:
            return _Draft(row["messages"], _each_reply)
        return _Draft(row.get("prompt", ""), lambda prompt: [(prompt, row.get("completion") or row["text"])])

    return _fit(list(map(draft, rows)), chat, max_length, _conversation)


def encode_alternatives(
    rows: list[Row], columns: Sequence[str], chat: ChatFormat, max_length: int
) -> list[Encoded | Dropped]:
    """Each row's `prompt`, with a child for the reply in each of `columns`."""

    def draft(row: Row) -> _Draft:
        return _Draft(row["prompt"], lambda prompt: [(prompt, row[column]) for column in columns])

    return _fit(list(map(draft, rows)), chat, max_length, _alternatives)


def _each_reply(messages: Prompt) -> list[tuple[Prompt, str]]:
    assert not isinstance(messages, str)
    first = next(at for at, turn in enumerate(messages) if turn["role"] == "user")
    turns = enumerate(messages)
    return [(messages[:at], turn["content"]) for at, turn in turns if turn["role"] == "assistant" and at > first]


def _fit(
    drafts: list[_Draft], chat: ChatFormat, max_length: int, build: Callable[[list[Exchange], int], list[Example]]
) -> list[Encoded | Dropped]:
    """Tokenize all rows at once, then again those that had to shed a turn, until none is left."""
    results: dict[int, Encoded | Dropped] = {}
    pending = {number: _within_reach(draft.prompt, max_length) for number, draft in enumerate(drafts)}
    while pending:
        texts = {}
        for number, prompt in pending.items():
            try:
                texts[number] = [
                    (text := chat.prompt(asked), chat.reply(asked, text, reply))
                    for asked, reply in drafts[number].exchanges(prompt)
                ]
            except Dropped as reason:
                results[number] = reason
        encoded = iter(chat.encode([exchange for row in texts.values() for exchange in row]))
        tried, pending = pending, {}
        for number, row in texts.items():
            exchanges = list(islice(encoded, len(row)))
            too_long = any(len(prompt) + len(reply) > max_length for prompt, reply in exchanges)
            if too_long and (shorter := without_oldest_turn(tried[number])):
                pending[number] = shorter
                continue
            try:
                results[number] = Encoded(
                    build(exchanges, max_length), too_long or tried[number] != drafts[number].prompt
                )
            except Dropped as reason:
                results[number] = reason
    return [results[number] for number in range(len(drafts))]


def _within_reach(prompt: Prompt, max_length: int) -> Prompt:
    """Shed, without tokenizing, the turns that cannot fit even if each word were a single token."""
    if isinstance(prompt, str) or len(prompt) < 4:
        return prompt
    least = next_question = 0
    for at in reversed(range(len(prompt))):
        least += 1 + len(prompt[at]["content"].split())
        if least > max_length and next_question and prompt[at]["role"] != "system":
            return [turn for turn in prompt[:1] if turn["role"] == "system"] + prompt[next_question:]
        if prompt[at]["role"] == "user":
            next_question = at
    return prompt


def _conversation(exchanges: list[Exchange], max_length: int) -> list[Example]:
    """One example as long as each prompt continues the last reply; a template that rewrites history gets several."""
    paths: list[tuple[list[int], list[int]]] = []  # ids and weights
    for prompt, reply in exchanges:
        if len(prompt) >= max_length:
            raise Dropped(_NO_ROOM)
        continues = paths and prompt[: len(paths[-1][0])] == paths[-1][0]
        weights = paths.pop()[1] if continues else []
        weights = weights + [0] * (len(prompt) - len(weights)) + [1] * len(reply)
        # Nothing predicts the first token. A reply that is cut loses its end token, as it has not ended.
        paths.append(((prompt + reply)[:max_length], [0, *weights[1:max_length]]))
    if not paths or len(paths[-1][0]) < 2:
        raise Dropped("no reply")
    return [Example.path(ids, weights) for ids, weights in paths]


def _alternatives(exchanges: list[Exchange], max_length: int) -> list[Example]:
    prompt, replies = exchanges[0][0], [reply for _, reply in exchanges]
    room = max_length - len(prompt)
    if room <= 0 or not prompt:
        raise Dropped(_NO_ROOM if prompt else "empty prompt")
    if _all_equal([reply[:room] for reply in replies]):
        raise Dropped("identical replies" if _all_equal(replies) else "identical replies after cutting to max_length")
    return [Example.tree([Node(prompt), *(Node(reply[:room], 1, parent=0) for reply in replies)])]


def _all_equal(replies: list[list[int]]) -> bool:
    return len(replies) > 1 and replies.count(replies[0]) == len(replies)
