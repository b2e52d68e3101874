"""An example is a tree of tokens. A node continues its parent, and the engine computes each node once.

SFT is a single node. A preference pair is a prompt with two children, and a group of samples a prompt with many:

                ┌ " Paris."     completion 0
    "Capital?" ─┼ " Lyon."      completion 1
                └ " No idea."   completion 2

A completion is a path from a root to a leaf. A token that several paths share belongs to the first of them, so it
counts once in the loss.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

NO_PARENT = -1
# The extras that the model reads. All others are for the objective.
LABELS = "labels"  # what to predict for each token in the loss, where that is not the token itself
TOKEN_TYPES = "token_type_ids"  # one for each token, or none
SOURCE_IDS = "source_ids"  # an encoder-decoder's input; the tree is then its output
SCORES = "scores"  # for a text, a number for each of the head's outputs: its value, or 1 for each label that it has
_ONE_ROOT = np.array([NO_PARENT], np.int32)


class Node(NamedTuple):
    input_ids: Sequence[int] | np.ndarray
    weights: float | Sequence[float] | np.ndarray = 0.0  # in the loss: one for all its tokens, or one for each
    parent: int = NO_PARENT  # a place in the list of nodes


class Branch(NamedTuple):
    """A completion, as positions in its example: the `shared` ones of earlier completions, then `start` to `end`."""

    shared: np.ndarray
    start: int
    end: int


@dataclass(frozen=True, slots=True)
class Example:
    """The nodes lie end to end, depth first: each comes straight after its parent or after a sibling's last leaf."""

    input_ids: np.ndarray  # [L]
    weights: np.ndarray  # [L]; 0 where a token is only context
    node_lengths: np.ndarray
    parents: np.ndarray
    extras: Mapping[str, np.ndarray]

    @classmethod
    def path(cls, input_ids: Any, weights: Any, **extras: Any) -> Example:
        """A plain sequence: the tree of one node."""
        ids = np.asarray(input_ids, np.int32)
        return cls(
            ids, np.full(len(ids), weights, np.float32), np.array([len(ids)], np.int32), _ONE_ROOT, _arrays(extras)
        )

    @classmethod
    def tree(cls, nodes: Sequence[Node], **extras: Any) -> Example:
        ancestors = [NO_PARENT]
        for number, node in enumerate(nodes):
            if node.parent not in ancestors or not len(node.input_ids):
                raise ValueError(f"node {number} is empty, or the nodes are not in depth-first order")
            ancestors = [*ancestors[: ancestors.index(node.parent) + 1], number]
        return cls(
            np.concatenate([node.input_ids for node in nodes]).astype(np.int32),
            np.concatenate([np.full(len(node.input_ids), node.weights, np.float32) for node in nodes]),
            np.array([len(node.input_ids) for node in nodes], np.int32),
            np.array([node.parent for node in nodes], np.int32),
            _arrays(extras),
        )

    @classmethod
    def group(cls, prompt_ids: Any, completions: Sequence[Any], **extras: Any) -> Example:
        """A prompt, and alternatives that each continue it and are wholly in the loss."""
        return cls.tree([Node(prompt_ids), *(Node(ids, 1, parent=0) for ids in completions)], **extras)

    def with_extras(self, **extras: Any) -> Example:
        return replace(self, extras={**self.extras, **_arrays(extras)})

    @property
    def num_tokens(self) -> int:
        """How many it puts through the model."""
        return len(self.input_ids) + len(self.extras.get(SOURCE_IDS, ()))

    @property
    def target_ids(self) -> np.ndarray:
        """What the model is asked for, for each token in the loss. Every engine reports in this order."""
        return self.extras[LABELS] if LABELS in self.extras else self.input_ids[self.weights != 0]

    @property
    def prompt_ids(self) -> np.ndarray:
        """The tokens before the first one in the loss; all of them, if it has none."""
        return self.input_ids[: np.argmax(np.append(self.weights != 0, True))]

    def branches(self) -> list[Branch]:
        """One for each completion. A node that directly follows its parent extends the parent's branch."""
        branches: list[Branch] = []
        branch_of: list[int] = []  # each node's
        node_ends = self.node_lengths.cumsum().tolist()
        for node, parent in enumerate(self.parents.tolist()):
            start, end = node_ends[node - 1] if node else 0, node_ends[node]
            if parent == NO_PARENT:
                branches.append(Branch(np.arange(0), start, end))
            elif parent == node - 1:
                branches[-1] = Branch(branches[-1].shared, branches[-1].start, end)
            else:
                trunk = branches[branch_of[parent]]
                branches.append(Branch(np.append(trunk.shared, np.arange(trunk.start, node_ends[parent])), start, end))
            branch_of.append(len(branches) - 1)
        return branches

    def completion_lengths(self) -> np.ndarray:
        """How many tokens each completion has in the loss."""
        return np.array([np.count_nonzero(self.weights[start:end]) for _, start, end in self.branches()])

    def paths(self) -> list[Example]:
        """Each completion as a plain sequence, for models that cannot share tokens. Their loss is the tree's."""
        if len(self.parents) == 1:
            return [self]
        return [
            Example.path(
                np.append(self.input_ids[shared], self.input_ids[start:end]),
                np.append(np.zeros(len(shared)), self.weights[start:end]),
            )
            for shared, start, end in self.branches()
        ]


def _arrays(extras: Mapping[str, Any]) -> dict[str, np.ndarray]:
    arrays = {name: np.atleast_1d(values) for name, values in extras.items()}
    return {
        name: values.astype(np.float32 if values.dtype.kind == "f" else np.int32, copy=False)
        for name, values in arrays.items()
    }
