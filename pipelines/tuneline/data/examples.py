"""Examples: token ids and which of them are scored, in a memory-mapped file in the cache."""

from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tuneline import storage
from tuneline.console import progress
from tuneline.data.cells import Dropped
from tuneline.data.rows import Rows
from tuneline.data.shapes import Row, texts_in
from tuneline.errors import UserError

T = TypeVar("T")
IGNORE = -100
_FIELDS = ("input_ids", "labels", "token_type_ids", "rejected_ids")
_CHUNK_ROWS, _CHUNK_CHARACTERS = 1000, 2**21


@dataclass(frozen=True, slots=True)
class Example:
    """What one row, or one piece of a long row, gives the model. The ids are lists or arrays.

    `labels` are as in transformers: one for each input token with IGNORE where nothing is scored, or a text's one
    class, or a translation's target. A preference pair is prompt and chosen reply, plus `rejected_ids`.
    """

    input_ids: Any
    labels: Any = ()
    token_type_ids: Any = ()
    rejected_ids: Any = ()
    reference: tuple[float, float] = (0.0, 0.0)  # the starting model's log-probabilities of the two replies

    def size(self, head: str) -> int:
        """The tokens that it puts through the model."""
        return len(self.input_ids) + len(self.labels if head == "seq2seq" else self.rejected_ids)

    @property
    def prompt_length(self) -> int:
        return int(np.argmax(np.asarray(self.labels) != IGNORE))


@dataclass(frozen=True)
class Encoded:
    examples: list[Example]
    truncated: bool = False


Encoder = Callable[[list[Row]], Sequence[Encoded | Dropped]]


@dataclass(frozen=True)
class Examples:
    """One side of a stage's data. `counts` says what became of every row."""

    folder: Path
    counts: dict[str, Any]
    most: int | None = None  # only the first so many, for a trial run
    stride: int = 1  # only the rows that lie so far apart, for a sample

    @cached_property
    def _stored(self) -> np.ndarray:
        """For each example: its row, then the length of each of its fields."""
        return np.fromfile(self.folder / "index", np.int32).reshape(-1, 1 + len(_FIELDS))

    @cached_property
    def _chosen(self) -> np.ndarray:
        return np.flatnonzero(self._stored[:, 0] % self.stride == 0)[: self.most]

    @cached_property
    def _bounds(self) -> np.ndarray:
        return np.concatenate([[0], self._stored[:, 1:].cumsum(dtype=np.int64)])

    @cached_property
    def _ids(self) -> np.ndarray:
        return np.asarray(np.memmap(self.folder / "ids", np.int32, mode="r"))

    @property
    def rows(self) -> np.ndarray:
        """Each example's place among the rows that `Rows.read` gives."""
        return self._stored[self._chosen, 0]

    def sizes(self, head: str) -> np.ndarray:
        """`Example.size` for all of them."""
        return self._stored[self._chosen, 1] + self._stored[self._chosen, 2 if head == "seq2seq" else 4]

    def __len__(self) -> int:
        return len(self._chosen)

    def __getitem__(self, index: int) -> Example:
        first = len(_FIELDS) * self._chosen[index]
        a, b, c, d, e = self._bounds[first : first + 5].tolist()
        return Example(self._ids[a:b], self._ids[b:c], self._ids[c:d], self._ids[d:e])

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, range(len(self)))


def chunks(items: Iterable[T], size: Callable[[T], int]) -> Iterator[list[T]]:
    """Runs of items that are large enough for a tokenizer's threads and small enough for memory."""
    remaining = iter(items)
    while True:
        chunk, total = [], 0
        for item in islice(remaining, _CHUNK_ROWS):
            chunk.append(item)
            if (total := total + size(item)) > _CHUNK_CHARACTERS:
                break
        if not chunk:
            return
        yield chunk


def encode_rows(rows: Rows, side: str, encode: Encoder, key: Any) -> Examples:
    """Encode one side, or find it in the cache. `key` covers all that `encode` depends on."""
    facts = rows.facts[side]

    def fill(folder: Path) -> None:
        dropped, truncated, number = Counter(facts["dropped"]), 0, 0
        total = facts["rows"] - dropped.total()
        with (
            (folder / "ids").open("wb") as ids,
            (folder / "index").open("wb") as index,
            progress("tokenizing", total) as advance,
        ):
            for chunk in chunks(rows.read(side), lambda row: sum(map(len, texts_in(row)))):
                for result in encode(chunk):
                    if isinstance(result, Dropped):
                        dropped[str(result)] += 1
                    else:
                        truncated += result.truncated
                        for example in result.examples:
                            parts = [array("i", getattr(example, name)) for name in _FIELDS]
                            ids.writelines(parts)
                            index.write(array("i", [number, *map(len, parts)]))
                    number += 1
                advance(len(chunk))
        counts = {"rows": facts["rows"], "kept": facts["rows"] - dropped.total(), "dropped": dropped}
        storage.write_json(folder / "counts.json", counts | {"truncated": truncated})

    folder = storage.cached("examples", [rows.folder.name, side, key], fill)
    counts = storage.read_json(folder / "counts.json")
    if not counts["kept"]:
        reasons = ", ".join(f"{count} {reason}" for reason, count in counts["dropped"].items())
        hint = (
            "there are none" if side == "train" else "too few different rows to hold any out; add rows or `eval_source`"
        )
        raise UserError(f"no rows are left to {'train on' if side == 'train' else 'score'}: {reasons or hint}")
    return Examples(folder, counts | {name: facts[name] for name in ("labels", "also_in_train") if facts.get(name)})
