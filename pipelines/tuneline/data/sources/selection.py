"""Which rows train and which test: splits, limits and the held-out cut."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from hashlib import blake2b
from typing import NamedTuple

import numpy as np

from tuneline.data.formats.cells import Dropped
from tuneline.data.formats.columns import Converter, NoFormat, column_names, has_column
from tuneline.data.formats.rows import Row, RowFormat, prompt_of
from tuneline.data.sources.refs import DataRefs, DatasetRef
from tuneline.data.sources.tables import Splits, Table, open_splits
from tuneline.errors import UserError, unknown
from tuneline.recipe.sections import Data, as_list

HELD_OUT_SHARE, _HELD_OUT_MOST = 0.1, 1000


def prompt_hash(row: Row, turns: int | None = 1) -> int:
    return int.from_bytes(blake2b(prompt_of(row, turns).encode(), digest_size=8).digest(), signed=True)


def labels_of(row: Row) -> list[str]:
    return [row["label"]] if "label" in row else row.get("tags", [])


@dataclass(frozen=True)
class _Split:
    ref: DatasetRef
    splits: Splits
    name: str

    def open(self) -> list[Table]:
        if self.name not in self.splits:
            raise UserError(f"{self.ref.source}: {unknown('split', self.name, self.splits)}")
        return self.splits[self.name]()


def _rows(tables: list[Table]) -> Iterator[Row]:
    return (row for table in tables for row in table.rows())


@dataclass(frozen=True)
class _Pool:
    """Tables end to end, each with the converter for its own columns."""

    parts: list[tuple[Table, Converter]]
    splits: list[tuple[str, str]]  # each source's digest, and the split's name

    @classmethod
    def of(
        cls, splits: list[_Split], formats: Sequence[RowFormat], source: DataRefs, strict: bool, train: _Pool | None
    ) -> _Pool:
        """What a label of -1 or 0 means is read from `train`, if there is that."""
        tables, parts = [table for split in splits for table in split.open()], []
        deciding = [table for table, _ in train.parts] if train else tables
        named = [column for columns in source.data.columns.values() for column in as_list(columns or [])]
        for table in (table for table in tables if table.size):
            for column in named if strict else ():
                if not any(has_column(other.first, column) for other in tables):
                    raise NoFormat(f"{table.name}: there is no column '{column}'; found: {', '.join(table.first)}")
            try:
                convert = Converter(formats, table.first, table.class_names, source.columns, partial(_rows, deciding))
            except UserError as error:
                raise type(error)(f"{table.name}: {error}") from None
            parts.append((table, convert))
        return cls(parts, [(split.ref.digest, split.name) for split in splits])

    @property
    def size(self) -> int:
        return sum(table.size for table, _ in self.parts)

    @property
    def unused(self) -> list[str]:
        return [name for table, convert in self.parts for name in (*convert.unused, *table.passed_over)]

    def shuffled(self, seed: int) -> np.ndarray:
        return np.random.default_rng(seed).permutation(self.size)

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


class Sample(NamedTuple):
    pool: _Pool
    indices: np.ndarray


def choose(formats: Sequence[RowFormat], source: DataRefs, seed: int, wanted: tuple[str, ...]) -> dict[str, Sample]:
    """Which rows of one `data` entry go to each split."""
    data, names, chosen, train = source.data, column_names(formats, source.columns), {}, None
    whole = source.test_source is not None or "train" not in wanted
    opened = [
        (ref, open_splits(replace(ref, only_scored="train" not in wanted), data, names, seed)) for ref in source.sources
    ]
    if "train" in wanted:
        train = _Pool.of([_Split(*each, data.split) for each in opened], formats, source, True, None)
        chosen["train"] = Sample(train, train.shuffled(seed)[: data.limit])
    if "eval" not in wanted:
        return chosen
    if ref := source.test_source:
        opened = [(ref, open_splits(replace(ref, only_scored=True), data, names, seed))]
    pools = [pool for each in opened if (pool := _test_pool(*each, formats, source, whole, train))]
    if pools or train is None:
        pool = _Pool([part for pool in pools for part in pool.parts], [name for pool in pools for name in pool.splits])
        return chosen | {"eval": Sample(pool, pool.shuffled(seed)[: data.eval_limit])}
    order, held_out = _cut(train, train.shuffled(seed), data, turns=1)
    if not len(held_out):  # as when all conversations open alike
        order, held_out = _cut(train, train.shuffled(seed), data, turns=None)
    return {"train": Sample(train, order[: data.limit]), "eval": Sample(train, held_out)}


def _test_pool(
    ref: DatasetRef, splits: Splits, formats: Sequence[RowFormat], source: DataRefs, whole: bool, train: _Pool | None
) -> _Pool | None:
    """The first of a source's splits for scoring that has its answers. GLUE's and Kaggle's test splits have none."""
    names = _test_splits(splits, source.data, whole)
    known = {column for table, _ in train.parts for column in table.first} if train else None
    for name in names:
        split, must_do = _Split(ref, splits, name), name == names[-1] and (whole or source.data.eval_split)
        try:
            pool = _Pool.of([split], formats, source, source.test_source is None, train)
        except NoFormat:
            if must_do or (known and any(table.first.keys() - known for table in split.open())):
                raise
            continue
        if must_do or not all(isinstance(row, Dropped) for _, row in pool.read(np.arange(pool.size))):
            return pool
    return None


def _test_splits(splits: Splits, data: Data, whole: bool) -> list[str]:
    """`whole` says that the source is there to be scored, so that its only split will do."""
    if data.eval_split == data.split and not whole:
        raise UserError(f"`eval_split` is the training split '{data.split}': the scores would be of rows trained on")
    usual = [data.split.replace("train", word) for word in ("test", "validation") if "train" in data.split]
    usual = [name for name in dict.fromkeys([*usual, "test", "validation"]) if whole or name != data.split]
    found = [name for name in usual if name in splits]
    return [data.eval_split] if data.eval_split else found or list(splits)[:whole]


def _cut(pool: _Pool, order: np.ndarray, data: Data, turns: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Hold out the first prompts of a shuffled order, each with all its rows. No label leaves train altogether."""
    wanted = max(1, min(data.eval_limit or _HELD_OUT_MOST, round(len(order) * HELD_OUT_SHARE)))
    order = order[: None if data.limit is None else 2 * (data.limit + wanted)]
    position = np.argsort(order)  # in `order`, of each row as it is read
    prompts, usable = np.zeros(len(order), np.int64), np.zeros(len(order), bool)
    last_with: dict[str, int] = {}
    for at, (_, row) in zip(position, pool.read(order), strict=True):
        if not isinstance(row, Dropped):
            prompts[at], usable[at] = prompt_hash(row, turns), True
            last_with |= {label: max(at, last_with.get(label, 0)) for label in labels_of(row)}
    if not usable.any():
        return order, order[:0]
    stays = {int(prompts[at]) for at in [*last_with.values(), int(np.flatnonzero(usable)[-1])]}
    sizes = Counter(prompts[usable].tolist())  # in the shuffled order
    held, total = [], 0
    for prompt, size in sizes.items():
        if total < wanted and prompt not in stays and size <= len(order) // 2:
            held.append(prompt)
            total += size
    held_out = np.isin(prompts, held) & usable
    return order[~held_out], order[held_out][: data.eval_limit]
