"""Which rows train and which test: splits, limits and the held-out cut, written once to the cache."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from pathlib import Path
from typing import IO, Any

import numpy as np

from tuneline import storage
from tuneline.data.formats.cells import Dropped, column_key
from tuneline.data.formats.labels import ordered_labels
from tuneline.data.formats.rows import Row, RowFormat, column_names, find_columns, prompt_of, recognise, roles
from tuneline.data.sources.refs import DataRefs, DatasetRef
from tuneline.data.sources.tables import Table, open_splits
from tuneline.errors import UserError, blame, unknown
from tuneline.recipe.sections import Data

SPLITS = ("train", "eval")
_HELD_OUT_SHARE, _HELD_OUT_MOST = 0.1, 1000


@dataclass(frozen=True)
class Rows:
    """A stage's rows in its kind's form. `facts` has each split's counts, the labels and the overlap."""

    folder: Path
    facts: dict[str, Any]

    def read(self, split: str) -> Iterator[Row]:
        with (self.folder / f"{split}.jsonl").open(encoding="utf-8") as file:
            yield from map(json.loads, file)


def load_rows(
    kind: str, formats: Sequence[RowFormat], sources: Sequence[DataRefs], seed: int, wanted: tuple[str, ...] = SPLITS
) -> Rows:
    """With only one split `wanted` nothing is held out: a tokenizer trains on every row, `evaluate` scores every row.

    `kind` names the `formats` in the cache.
    """

    def fill(folder: Path) -> None:
        class_names = []
        with (folder / "train.jsonl").open("w") as train, (folder / "eval.jsonl").open("w") as test:
            writers = {"train": _Writer(train), "eval": _Writer(test)}
            for source in sources:
                with source.unchanged():
                    class_names += _write_source(formats, source, seed, wanted, writers)
        facts: dict[str, Any] = {split: writer.facts() for split, writer in writers.items()}
        facts["eval"]["also_in_train"] = int(np.isin(writers["eval"].prompts, writers["train"].prompts).sum())
        facts["class_names"] = list(dict.fromkeys(class_names))
        facts["labels"] = ordered_labels([*facts["train"]["labels"], *facts["eval"]["labels"]], class_names)
        storage.write_json(folder / "facts.json", facts)

    key = [storage.code_digest(), kind, seed, wanted, [source.identity() for source in sources]]
    folder = storage.cached("rows", key, fill)
    return Rows(folder, storage.read_json(folder / "facts.json"))


def prompt_hash(row: Row) -> int:
    return int.from_bytes(blake2b(prompt_of(row).encode(), digest_size=8).digest(), signed=True)


def _labels(row: Row) -> list[str]:
    return [row["label"]] if "label" in row else row.get("tags", [])


@dataclass
class _Writer:
    file: IO[str]
    prompts: list[int] = field(default_factory=list)
    dropped: Counter[str] = field(default_factory=Counter)
    labels: Counter[str] = field(default_factory=Counter)
    spellings: dict[str, tuple[str, str]] = field(default_factory=dict)

    def add(self, where: str, row: Row | Dropped) -> None:
        if isinstance(row, Dropped):
            self.dropped[str(row)] += 1
            return
        for label in _labels(row):
            self.labels[label] += 1
            first, there = self.spellings.setdefault(label.casefold(), (label, where))
            if first != label:
                raise UserError(f"{where}: the label '{label}' differs only in case from '{first}' ({there})")
        self.prompts.append(prompt_hash(row))
        self.file.write(json.dumps(row) + "\n")

    def facts(self) -> dict[str, Any]:
        return {"rows": len(self.prompts) + self.dropped.total(), "dropped": self.dropped, "labels": self.labels}


@dataclass(frozen=True)
class _Pool:
    """Tables end to end, each with the converter for its own columns."""

    parts: list[tuple[Table, Callable[[Row], Row]]]

    @classmethod
    def of(cls, tables: list[Table], formats: Sequence[RowFormat], source: DataRefs, strict: bool) -> "_Pool":
        parts = []
        for table in tables:
            with blame(table.name):
                for column in source.data.columns.values() if strict and table.size else ():
                    if not any(column_key(column) in other.first for other in tables):
                        raise UserError(f"there is no column '{column}'; found: {', '.join(table.first)}")
                if table.size:
                    parts.append((table, recognise(formats, table.first, table.class_names, source.columns)))
        return cls(parts)

    def shuffled(self, seed: int) -> np.ndarray:
        return np.random.default_rng(seed).permutation(sum(table.size for table, _ in self.parts))

    def read(self, indices: np.ndarray) -> Iterator[tuple[str, Row | Dropped]]:
        """The rows at `indices`, in the order they have in the source."""
        start = 0
        for table, convert in self.parts:
            for where, cells in table.read(np.isin(np.arange(start, start + table.size), indices)):
                try:
                    yield where, convert(cells)
                except Dropped as reason:
                    yield where, reason
                except UserError as error:
                    raise UserError(f"{where}: {error}") from None
            start += table.size


def _write_source(
    formats: Sequence[RowFormat], source: DataRefs, seed: int, wanted: tuple[str, ...], writers: dict[str, _Writer]
) -> list[str]:
    """Write one `data` entry's rows, and return the label names that its tables declare."""
    data = source.data
    names = column_names(roles(formats), source.columns)
    opened = [(ref, open_splits(ref, names, seed)) for ref in source.sources]
    test_sources = (
        [(source.test_source, open_splits(source.test_source, names, seed))] if source.test_source else opened
    )
    whole = source.test_source is not None or "train" not in wanted
    test_splits = [_test_split(splits, data, whole) for _, splits in test_sources] if "eval" in wanted else []
    chosen: dict[str, tuple[_Pool, np.ndarray]] = {}

    if any(test_splits):
        tables = [
            t for (ref, splits), s in zip(test_sources, test_splits, strict=True) if s for t in _open(ref, splits, s)
        ]
        pool = _Pool.of(tables, formats, source, strict=source.test_source is None)
        chosen["eval"] = pool, pool.shuffled(seed)[: data.eval_limit]
    if "train" in wanted:
        tables = [table for ref, splits in opened for table in _open(ref, splits, data.split)]
        pool = _Pool.of(tables, formats, source, strict=True)
        order = pool.shuffled(seed)
        if "eval" in wanted and not any(test_splits):
            order, held_out = _cut(pool, order, data)
            chosen["eval"] = pool, held_out
        chosen["train"] = pool, order[: data.limit]

    for split, (pool, indices) in chosen.items():
        for where, row in pool.read(indices):
            writers[split].add(where, row)
    found = [(table, find_columns(roles(formats), table.first, source.columns)) for table in tables]
    return [
        name
        for table, columns in found
        for name in table.class_names.get(columns.get("label") or columns.get("tags", ""), [])
    ]


def _open(ref: DatasetRef, splits: Any, split: str) -> list[Table]:
    if split not in splits:
        raise UserError(f"{ref.source}: {unknown('split', split, splits)}")
    return splits[split]()


def _test_split(splits: Any, data: Data, whole: bool) -> str | None:
    """`whole` says that the source is there to be scored, so that its only split will do."""
    if data.eval_split == data.split and not whole:
        raise UserError(f"`eval_split` is the training split '{data.split}': the scores would be of rows trained on")
    others = [split for split in ("test", "validation") if split in splits and (whole or split != data.split)]
    return data.eval_split or next(iter(others or (splits if whole else ())), None)


def _cut(pool: _Pool, order: np.ndarray, data: Data) -> tuple[np.ndarray, np.ndarray]:
    """Hold out the first prompts of a shuffled order, each with all its rows. No label leaves train altogether."""
    wanted = max(1, min(data.eval_limit or _HELD_OUT_MOST, round(len(order) * _HELD_OUT_SHARE)))
    order = order[: None if data.limit is None else 2 * (data.limit + wanted)]
    position = np.argsort(order)  # in `order`, of each row as it is read
    prompts, usable = np.zeros(len(order), np.int64), np.zeros(len(order), bool)
    last_with: dict[str, int] = {}
    for at, (_, row) in zip(position, pool.read(order), strict=True):
        if not isinstance(row, Dropped):
            prompts[at], usable[at] = prompt_hash(row), True
            last_with |= {label: max(at, last_with.get(label, 0)) for label in _labels(row)}
    if not usable.any():
        return order, order[:0]
    stays = {int(prompts[at]) for at in [*last_with.values(), np.flatnonzero(usable)[-1]]}
    sizes = Counter(prompts[usable].tolist())  # in the shuffled order
    held, total = [], 0
    for prompt, size in sizes.items():
        if total < wanted and prompt not in stays and size <= len(order) // 2:
            held.append(prompt)
            total += size
    held_out = np.isin(prompts, held) & usable
    return order[~held_out], order[held_out][: data.eval_limit]
