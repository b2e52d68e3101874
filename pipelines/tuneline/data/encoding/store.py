"""A split's examples, in a memory-mapped Arrow file in the cache."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from tuneline import storage
from tuneline.console import progress
from tuneline.data.example import SOURCE_IDS, Example
from tuneline.data.formats.cells import Dropped
from tuneline.data.formats.rows import Row, texts_in
from tuneline.data.sources.splits import TRAINED_ON, Rows
from tuneline.errors import UserError

_FILE = "examples.arrow"
_TREE_COLUMNS = ("input_ids", "weights", "node_lengths", "parents")
_EXTRA = "extras."
_CHUNK_ROWS, _CHUNK_CHARACTERS = 1000, 2**21


@dataclass(frozen=True)
class Encoded:
    """What one row gives the model. A long row can give several examples."""

    examples: list[Example]
    lost_tokens: int = 0  # to cutting

    @property
    def truncated(self) -> bool:
        return self.lost_tokens > 0


Encoder = Callable[[list[Row]], Sequence[Encoded | Dropped]]


class _Chunk:
    """A record batch, read through numpy views of the file."""

    def __init__(self, batch: pa.RecordBatch) -> None:
        self.columns = {
            name: (column.offsets.to_numpy(), column.values.to_numpy())
            for name, column in zip(batch.schema.names, batch.columns, strict=True)
            if pa.types.is_list(column.type)
        }

    def __getitem__(self, index: int) -> Example:
        cells = {name: values[offsets[index] : offsets[index + 1]] for name, (offsets, values) in self.columns.items()}
        tree = {name: cells.pop(name) for name in _TREE_COLUMNS}
        return Example(**tree, extras={name.removeprefix(_EXTRA): values for name, values in cells.items()})


@dataclass(frozen=True)
class Examples:
    """One split of a stage's data. `counts` says what became of every row."""

    folder: Path
    counts: dict[str, Any]
    most: int | None = None  # only the first so many, for a smoke run
    stride: float = 1  # only the rows that lie so far apart, for a sample

    @cached_property
    def _table(self) -> pa.Table:
        return pa.ipc.open_file(pa.memory_map(str(self.folder / _FILE))).read_all()

    @cached_property
    def _chunks(self) -> tuple[list[_Chunk], np.ndarray]:
        """The record batches, and the number of each one's first example."""
        batches = self._table.to_batches()
        return list(map(_Chunk, batches)), np.cumsum([0, *map(len, batches)])

    @cached_property
    def _chosen(self) -> np.ndarray:
        return (
            np.flatnonzero(self._table["row"].to_numpy() % self.stride < 1)[: self.most]
            if self.counts["kept"]
            else np.arange(0)
        )

    @property
    def rows(self) -> np.ndarray:
        """Each example's place among the rows that `Rows.read` gives."""
        return self._table["row"].to_numpy()[self._chosen]

    @property
    def num_tokens(self) -> np.ndarray:
        return self._table["num_tokens"].to_numpy()[self._chosen]

    def sample(self, rows: int) -> Examples:
        """About so many rows, evenly spread."""
        sampled = replace(self, stride=max(1, self.counts["kept"] / max(1, rows)))
        return sampled if len(sampled) else self

    def digest(self) -> str:
        """Of all that the model is given and asked for."""
        return storage.digest([storage.digest_file(self.folder / _FILE), self.most, self.stride])

    def highest_id(self) -> int:
        return max(int(ids.max(initial=0)) for ids in self._values("input_ids", _EXTRA + SOURCE_IDS))

    def weighs_tokens(self) -> bool:
        """Whether any token counts other than once or not at all."""
        return any(((weights != 0) & (weights != 1)).any() for weights in self._values("weights"))

    def _values(self, *names: str) -> Iterator[np.ndarray]:
        return (values for chunk in self._chunks[0] for name, (_, values) in chunk.columns.items() if name in names)

    def __len__(self) -> int:
        return len(self._chosen)

    def __getitem__(self, index: int) -> Example:
        (chunks, firsts), stored = self._chunks, self._chosen[index]
        number = firsts.searchsorted(stored, "right") - 1
        return chunks[number][stored - firsts[number]]

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, range(len(self)))


def _record_batch(examples: Sequence[Example], rows: Sequence[int]) -> pa.RecordBatch:
    def lists(arrays: list[np.ndarray]) -> pa.ListArray:
        return pa.ListArray.from_arrays(np.cumsum([0, *map(len, arrays)], dtype=np.int32), np.concatenate(arrays))

    columns = {"row": pa.array(rows), "num_tokens": pa.array([example.num_tokens for example in examples])}
    columns |= {name: lists([getattr(example, name) for example in examples]) for name in _TREE_COLUMNS}
    for name in sorted({name for example in examples for name in example.extras}):
        columns[_EXTRA + name] = lists([example.extras[name] for example in examples])
    return pa.record_batch(columns)


def _write(batches: Iterator[pa.RecordBatch], path: Path) -> None:
    """The first batch fixes the columns, so all of a split's examples must have the same extras."""
    if (first := next(batches, None)) is not None:
        with pa.ipc.new_file(str(path), first.schema) as file:
            file.write_batch(first)
            for batch in batches:
                file.write_batch(batch)


def chunks[T](items: Iterable[T], size: Callable[[T], int]) -> Iterator[list[T]]:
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


def encode_rows(rows: Rows, split: str, encode: Encoder, key: Any) -> Examples:
    """Encode one split, or find it in the cache. `key` covers all that `encode` depends on."""
    facts = rows.facts[split]
    dropped, cuts = Counter(facts["dropped"]), {"truncated": 0, "truncated_tokens": 0}

    def batches(advance: Callable[[int], None]) -> Iterator[pa.RecordBatch]:
        done = 0
        for chunk in chunks(rows.read(split), lambda row: sum(map(len, texts_in(row)))):
            examples, origins = [], []
            for number, result in enumerate(encode(chunk), done):
                if isinstance(result, Dropped):
                    dropped[str(result)] += 1
                else:
                    cuts["truncated"] += result.truncated
                    cuts["truncated_tokens"] += result.lost_tokens
                    examples += result.examples
                    origins += [number] * len(result.examples)
            done += len(chunk)
            advance(len(chunk))
            if examples:
                yield _record_batch(examples, origins)

    def fill(folder: Path) -> None:
        with progress("tokenizing", facts["rows"] - dropped.total()) as advance:
            _write(batches(advance), folder / _FILE)
        counts = {"rows": facts["rows"], "kept": facts["rows"] - dropped.total(), "dropped": dropped}
        storage.write_json(folder / "counts.json", counts | cuts)

    folder = storage.cached("examples", [rows.folder.name, split, key], fill)
    counts = storage.read_json(folder / "counts.json")
    if not counts["kept"] and split != "validation":
        reasons = ", ".join(f"{count} {reason}" for reason, count in counts["dropped"].items())
        if split == "train":
            raise UserError(f"no rows are left to train on: {reasons or 'there are none'}")
        hint = "too few different rows to hold any out; add rows or `eval_source`"
        way_out = "; `--include-trained` scores those too" * (TRAINED_ON in counts["dropped"])
        raise UserError(f"no rows are left to score: {reasons or hint}{way_out}")
    known = {name: facts[name] for name in ("labels", "also_in_train") if facts.get(name)}
    return Examples(folder, counts | known | {"unused": facts["unused"]})
