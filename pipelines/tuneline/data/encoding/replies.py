"""Conversations and prompts with replies as examples that fit: the oldest turns go first, then the end of the reply."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tuneline.data.encoding.chat import ChatFormat, Exchange, Prompt, from_question, question_starts
from tuneline.data.encoding.exchanges import as_trees, exchange_texts, replies_in
from tuneline.data.encoding.store import Encoded
from tuneline.data.encoding.template import Options
from tuneline.data.encoding.text import tokenize
from tuneline.data.example import Example
from tuneline.data.formats.cells import Dropped
from tuneline.data.formats.messages import Message, texts_of, turn
from tuneline.data.formats.rows import Row
from tuneline.errors import UserError

# What becomes of a prompt that is a plain string: a user's turn, that only beside a system message, or nothing.
Strings = Literal["turns", "with system", "unchanged"]
_NO_ROOM = "prompt leaves no room for a reply within max_length"
_LARGEST_TREE = 4  # times max_length, since a micro-batch must hold all of it


@dataclass(frozen=True)
class _Draft:
    """A row on its way to fitting. With no `replies`, those in the prompt's own messages are trained on."""

    prompt: Prompt
    replies: Sequence[str | Message]
    options: Options
    weight: float
    is_written_out: bool = False  # a plain prompt that has the template's marks

    @property
    def messages(self) -> list[Message]:
        return [] if isinstance(self.prompt, str) else self.prompt

    def from_question(self, number: int) -> list[Message]:
        return from_question(self.messages, question_starts(self.messages), number)

    def texts(self, chat: ChatFormat, shed: int) -> list[tuple[str, str]]:
        """Each prompt and reply, without that many of the oldest questions."""
        if isinstance(self.prompt, str):
            completions = (chat.completion(self.prompt, str(reply), self.is_written_out) for reply in self.replies)
            return [(chat.prompt(self.prompt), completion) for completion in completions]
        kept = self.from_question(shed)
        if not self.replies:
            return exchange_texts(chat, kept, self.options)
        prompt = chat.prompt(kept, self.options)
        return [(prompt, chat.reply(kept, _as_reply(reply), self.options, prompt)) for reply in self.replies]


def encode_replies(
    rows: list[Row], chat: ChatFormat, max_length: int, strings: Strings = "with system"
) -> list[Encoded | Dropped]:
    """Each row as a path or, where the template writes a reply differently once it is history, as a tree."""
    return _encode([_draft(row, ["completion", "text"], chat, strings, True) for row in rows], chat, max_length)


def encode_alternatives(
    rows: list[Row], columns: Sequence[str], chat: ChatFormat, max_length: int, strings: Strings = "with system"
) -> list[Encoded | Dropped]:
    """Each row's `prompt`, with a child for the reply in each of `columns`."""
    return _encode([_draft(row, columns, chat, strings, False) for row in rows], chat, max_length)


def encode_prompts(rows: list[Row], chat: ChatFormat, max_length: int, strings: Strings) -> list[Encoded | Dropped]:
    """Each row's `prompt` alone, as it stands before a reply."""
    encoded = encode_alternatives([row | {"reply": "."} for row in rows], ["reply"], chat, max_length, strings)
    return [
        each if isinstance(each, Dropped) else Encoded([Example.path(each.examples[0].prompt_ids, 0)], each.lost_tokens)
        for each in encoded
    ]


def _as_reply(reply: str | Message) -> Message:
    return turn("assistant", reply) if isinstance(reply, str) else reply


def _draft(row: Row, columns: Sequence[str], chat: ChatFormat, strings: Strings, merge: bool) -> _Draft | Dropped:
    """With `merge`, a reply joins the prompt's messages."""
    prompt, replies = row.get("messages") or row.get("prompt", ""), [row[name] for name in columns if name in row]
    options = row.get("chat_template_kwargs", {}) | ({"tools": row["tools"]} if "tools" in row else {})
    try:
        if isinstance(prompt, str):
            system = row.get("system", "")
            is_turn = strings == "turns" or (strings == "with system" and "system" in row)
            if not (prompt and is_turn) or chat.has_marks(prompt):
                whole = f"{system}\n\n{prompt}" if system.strip() and system.strip() not in prompt else prompt
                return _Draft(whole, replies, {}, row.get("weight", 1), bool(prompt and is_turn))
            prompt = [turn("system", system)] * bool(system.strip()) + [turn("user", prompt)]
            replies = [re.sub(r"\A (?! )", "", reply) for reply in replies]  # the space that joined it to its prompt
        turns = [each | {"content": chat.without_ends(each["content"])} for each in [*prompt, *map(_as_reply, replies)]]
        chat.require_expressible(turns, options, drop=strings == "unchanged")
        length = len(turns) if merge else len(prompt)
        return _Draft(turns[:length], turns[length:], chat.options_for(turns, options), row.get("weight", 1))
    except Dropped as reason:
        return reason
    except UserError as error:
        advice = "Choose another with `chat_template`, such as `chatml`; with `none`, such rows are dropped."
        raise UserError(f"{error}, which the data has. {advice}" if "cannot write" in str(error) else error) from None


def _encode(drafts: list[_Draft | Dropped], chat: ChatFormat, max_length: int) -> list[Encoded | Dropped]:
    """All rows are tokenized at once. For those that are too long, bisection finds the fewest questions to shed."""
    results: list[Encoded | Dropped] = [draft if isinstance(draft, Dropped) else Encoded([]) for draft in drafts]
    rows = {number: draft for number, draft in enumerate(drafts) if isinstance(draft, _Draft)}
    bounds = {number: _bounds(draft.messages, max_length) for number, draft in rows.items()}
    trying = {number: low for number, (low, _) in bounds.items()}
    best: dict[int, tuple[int, list[Exchange]]] = {}
    while trying:
        texts = {}
        for number, shed in trying.items():
            try:
                texts[number] = rows[number].texts(chat, shed)
            except Dropped as reason:
                results[number] = reason
                best.pop(number, None)
        tried, trying = trying, {}
        for number, exchanges in zip(texts, chat.encode(list(texts.values())), strict=True):
            (low, high), shed = bounds[number], tried[number]
            if shed == high or all(len(prompt) + len(reply) <= max_length for prompt, reply in exchanges):
                best[number], high = (shed, exchanges), shed
            else:
                low = shed + 1
            bounds[number] = low, high
            if low < high or number not in best:
                trying[number] = (low + high) // 2
    lost = _shed_tokens({number: (rows[number], shed) for number, (shed, _) in best.items() if shed}, chat)
    for number, (shed, exchanges) in best.items():
        cut = sum(max(0, len(prompt) + len(reply) - max_length) for prompt, reply in exchanges)
        try:
            results[number] = Encoded(_examples(rows[number], shed, exchanges, max_length), cut + lost.get(number, 0))
        except Dropped as reason:
            results[number] = reason
    return results


def _bounds(messages: list[Message], max_length: int) -> tuple[int, int]:
    """The fewest and the most questions to shed. The oldest cannot fit even if each word were a single token."""
    starts = question_starts(messages)
    last, least = max(0, len(starts) - 1), 0
    for number in reversed(range(len(starts) if last else 0)):
        turns = messages[starts[number] : starts[number + 1] if number < last else None]
        least += sum(1 + len(each["content"].rpartition("</think>")[2].split()) for each in turns)
        if least > max_length:
            return min(number + 1, last), last
    return 0, last


def _shed_tokens(rows: dict[int, tuple[_Draft, int]], chat: ChatFormat) -> dict[int, int]:
    """In the texts of the turns that were shed."""

    def shed_text(draft: _Draft, shed: int) -> str:
        starts = question_starts(draft.messages)
        return "\n".join(text for each in draft.messages[starts[0] : starts[shed]] for text in texts_of(each))

    counts = map(len, tokenize(chat.tokenizer, [shed_text(*row) for row in rows.values()]))
    return {number: max(1, count) for number, count in zip(rows, counts, strict=True)}


def _examples(draft: _Draft, shed: int, exchanges: list[Exchange], max_length: int) -> list[Example]:
    """A reply that is cut loses its end token, as it has not ended."""
    if any(len(prompt) >= max_length for prompt, _ in exchanges):
        raise Dropped(_NO_ROOM)
    cut = [(prompt, reply[: max_length - len(prompt)]) for prompt, reply in exchanges]
    if len(draft.replies) > 1:
        return [_alternatives(cut[0][0], [reply for _, reply in cut], [reply for _, reply in exchanges])]
    if not cut or sum(map(len, cut[-1])) < 2:
        raise Dropped("no reply" if cut or not any("weight" in each for each in draft.messages) else "weight of 0")
    kept = [] if draft.replies else draft.from_question(shed)
    weights = [draft.weight * kept[at].get("weight", 1) for at in replies_in(kept)] if kept else [draft.weight]
    return as_trees(cut, weights, _LARGEST_TREE * max_length)


def _alternatives(prompt: list[int], replies: list[list[int]], uncut: list[list[int]]) -> Example:
    if not prompt:
        raise Dropped("empty prompt")
    if _all_equal(replies):
        raise Dropped("identical replies" if _all_equal(uncut) else "identical replies after cutting to max_length")
    return Example.group(prompt, replies)


def _all_equal(replies: list[list[int]]) -> bool:
    return replies.count(replies[0]) == len(replies)
