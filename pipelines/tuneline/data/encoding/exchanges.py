"""Each reply of a conversation with its prompt, as text, and those as one tree of tokens."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from tuneline.data.encoding.chat import ChatFormat, Exchange, from_question, question_starts
from tuneline.data.encoding.template import Options
from tuneline.data.encoding.turns import common_start
from tuneline.data.example import NO_PARENT, Example, Node
from tuneline.data.formats.messages import Message

_FEW_REPLIES = 12


def replies_in(messages: list[Message]) -> list[int]:
    """The places of those that are trained on."""
    first = question_starts(messages)[0]
    return [
        at for at, each in enumerate(messages) if each["role"] == "assistant" and at > first and each.get("weight", 1)
    ]


def exchange_texts(chat: ChatFormat, messages: list[Message], options: Options) -> list[tuple[str, str]]:
    places = replies_in(messages)
    if len(places) > _FEW_REPLIES and (texts := _from_recent_turns(chat, messages, options, places)):
        return texts
    return [_in_context(chat, messages[: at + 1], options) for at in places]


def _in_context(chat: ChatFormat, messages: list[Message], options: Options) -> tuple[str, str]:
    *context, reply = messages
    return (prompt := chat.prompt(context, options)), chat.reply(context, reply, options, prompt)


def _from_recent_turns(
    chat: ChatFormat, messages: list[Message], options: Options, places: list[int]
) -> list[tuple[str, str]] | None:
    """Without rendering all the history for each reply: a prompt changes as it does after only the last few turns.

    That is checked at doubling distances and at the end. None if it fails, as it would if a template counted its turns.
    """
    starts, texts = question_starts(messages), [_in_context(chat, messages[: places[0] + 1], options)]
    for number, (earlier, at) in enumerate(pairwise(places), 1):
        recent = from_question(messages[: at + 1], starts, max(0, bisect_right(starts, earlier) - 2))
        before, (after, reply) = chat.prompt(recent[: earlier - at - 1], options), _in_context(chat, recent, options)
        same, last = len(common_start(before, after)), texts[-1][0]
        if not last.endswith(before[same:]):
            return None
        texts.append((last.removesuffix(before[same:]) + after[same:], reply))
        is_checked = number.bit_count() == 1 or at == places[-1]
        if is_checked and texts[-1] != _in_context(chat, messages[: at + 1], options):
            return None
    return texts


class _Tree:
    """Grows a path at a time. Each new one shares what it can with the one before, so the nodes stay depth first."""

    def __init__(self) -> None:
        self.branches: list[tuple[int, list[int], list[float]]] = []  # how deep each starts, its ids and their weights
        self.last, self.size = np.zeros(0, int), 0

    def shared(self, prompt: np.ndarray) -> int:
        length = min(len(prompt), len(self.last))
        return int(np.append(prompt[:length] != self.last[:length], True).argmax())

    def add(self, ids: np.ndarray, shared: int, weights: list[float]) -> None:
        """`weights` are those of the ids after the shared ones."""
        if shared < len(self.last) or not self.branches:
            self.branches.append((shared, [], []))
        self.branches[-1][1].extend(ids[shared:].tolist())
        self.branches[-1][2].extend(weights)
        self.last, self.size = ids, self.size + len(weights)

    def example(self) -> Example:
        cuts: list[set[int]] = [{depth + len(ids)} for depth, ids, _ in self.branches]
        owners: list[int] = []  # the branch that each one leaves
        path: list[int] = []
        for number, (depth, _, _) in enumerate(self.branches):
            while path and self.branches[path[-1]][0] >= depth:
                path.pop()
            owners.append(path[-1] if path else NO_PARENT)
            if path:
                cuts[path[-1]].add(depth)
            path.append(number)
        nodes: list[Node] = []
        ending_at: dict[tuple[int, int], int] = {}  # (branch, depth): node
        for number, (depth, ids, weights) in enumerate(self.branches):
            parent, start = ending_at.get((owners[number], depth), NO_PARENT), 0
            for end in sorted(cuts[number]):
                nodes.append(Node(ids[start : end - depth], weights[start : end - depth], parent))
                parent = ending_at[number, end] = len(nodes) - 1
                start = end - depth
        return Example.tree(nodes)


def as_trees(exchanges: Sequence[Exchange], weights: Sequence[float], most_tokens: int) -> list[Example]:
    """A single path as long as each prompt continues the last reply. A tree that would pass `most_tokens` is split."""
    if len(exchanges) == 1:
        ((prompt, reply),), (weight,) = exchanges, weights
        return [Example.path(prompt + reply, weight * (np.arange(len(prompt) + len(reply)) >= max(len(prompt), 1)))]
    trees = [_Tree()]
    for (prompt, reply), weight in zip(exchanges, weights, strict=True):
        ids = np.array(prompt + reply)
        shared = trees[-1].shared(ids[: len(prompt)])
        if trees[-1].size and trees[-1].size + len(ids) - shared > most_tokens:
            trees, shared = [*trees, _Tree()], 0
        first = max(len(prompt), 1)  # nothing predicts the very first token
        trees[-1].add(ids, shared, [0.0] * (first - shared) + [weight] * (len(ids) - first))
    return [tree.example() for tree in trees]
