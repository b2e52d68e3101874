"""Which rows train and which are scored: splits, limits and the held-out cut, written once to the cache."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from pathlib import Path
from typing import IO, Any

import numpy as np

from tuneline import storage
from tuneline.data import shapes
from tuneline.data.cells import Dropped
from tuneline.data.files import column_key
from tuneline.data.labels import ordered_labels
from tuneline.data.places import Place, SourcePlaces
from tuneline.data.shapes import Row
from tuneline.data.tables import Table, open_splits
from tuneline.errors import UserError, blame, unknown
from tuneline.recipe.sections import Data

SIDES = ("train", "eval")
_HELD_OUT_SHARE, _HELD_OUT_MOST = 0.1, 1000


@dataclass(frozen=True)
class Rows:
    """A stage's rows in its kind's form. `facts` has each side's counts, the labels and the overlap."""

    folder: Path
    facts: dict[str, Any]

    def read(self, side: str) -> Iterator[Row]:
        with (self.folder / f"{side}.jsonl").open(encoding="utf-8") as file:
            yield from map(json.loads, file)


def load_rows(kind: str, sources: Sequence[SourcePlaces], seed: int, sides: tuple[str, ...] = SIDES) -> Rows:
    """With only one of `sides` nothing is held out: a tokenizer trains on every row, `evaluate` scores every row."""

    def fill(folder: Path) -> None:
        with (folder / "train.jsonl").open("w") as train, (folder / "eval.jsonl").open("w") as scored:
            writers = {"train": _Writer(train), "eval": _Writer(scored)}
            class_names = [name for source in sources for name in _write_source(kind, source, seed, sides, writers)]
        facts: dict[str, Any] = {side: writer.facts() for side, writer in writers.items()}
        facts["eval"]["also_in_train"] = int(np.isin(writers["eval"].prompts, writers["train"].prompts).sum())
        facts["class_names"] = list(dict.fromkeys(class_names))
        facts["labels"] = ordered_labels([*facts["train"]["labels"], *facts["eval"]["labels"]], class_names)
        storage.write_json(folder / "facts.json", facts)

    key = [storage.code_digest(), kind, seed, sides, [source.identity() for source in sources]]
    folder = storage.cached("rows", key, fill)
    return Rows(folder, storage.read_json(folder / "facts.json"))


def prompt_hash(row: Row) -> int:
    return int.from_bytes(blake2b(shapes.prompt_of(row).encode(), digest_size=8).digest(), signed=True)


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
    def of(cls, tables: list[Table], kind: str, source: SourcePlaces, strict: bool) -> "_Pool":
        parts = []
        for table in tables:
            with blame(table.name):
                for column in source.data.columns.values() if strict and table.size else ():
                    if not any(column_key(column) in other.first for other in tables):
                        raise UserError(f"there is no column '{column}'; found: {', '.join(table.first)}")
                if table.size:
                    parts.append((table, shapes.recognise(kind, table.first, table.class_names, source.columns)))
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
    kind: str, source: SourcePlaces, seed: int, sides: tuple[str, ...], writers: dict[str, _Writer]
) -> list[str]:
    """Write one `data` entry's rows, and return the label names that its tables declare."""
    data = source.data
    names = shapes.column_names(shapes.roles(kind), source.columns)
    opened = [(place, open_splits(place, names, seed)) for place in source.sources]
    scored_from = [(source.scored, open_splits(source.scored, names, seed))] if source.scored else opened
    whole = source.scored is not None or "train" not in sides
    scored = [_scored_split(splits, data, whole) for _, splits in scored_from] if "eval" in sides else []
    chosen: dict[str, tuple[_Pool, np.ndarray]] = {}

    if any(scored):
        tables = [
            t for (place, splits), s in zip(scored_from, scored, strict=True) if s for t in _open(place, splits, s)
        ]
        pool = _Pool.of(tables, kind, source, strict=source.scored is None)
        chosen["eval"] = pool, pool.shuffled(seed)[: data.eval_limit]
    if "train" in sides:
        tables = [table for place, splits in opened for table in _open(place, splits, data.split)]
        pool = _Pool.of(tables, kind, source, strict=True)
        order = pool.shuffled(seed)
        if "eval" in sides and not any(scored):
            order, held_out = _cut(pool, order, data)
            chosen["eval"] = pool, held_out
        chosen["train"] = pool, order[: data.limit]

    for side, (pool, indices) in chosen.items():
        for where, row in pool.read(indices):
            writers[side].add(where, row)
    found = [(table, shapes.find_columns(shapes.roles(kind), table.first, source.columns)) for table in tables]
    return [
        name
        for table, roles in found
        for name in table.class_names.get(roles.get("label") or roles.get("tags", ""), [])
    ]


def _open(place: Place, splits: Any, split: str) -> list[Table]:
    if split not in splits:
        raise UserError(f"{place.source}: {unknown('split', split, splits)}")
    return splits[split]()


def _scored_split(splits: Any, data: Data, whole: bool) -> str | None:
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
