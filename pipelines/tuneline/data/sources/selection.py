"""Which rows are for training, validation and the test: splits, limits and the held-out cuts."""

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
_VALIDATION_SHARE, _VALIDATION_LEAST, _VALIDATION_MOST = 0.05, 20, 2000
_FEWEST_TO_CUT = 200  # rows; from fewer, no validation rows are cut unasked


def text_hash(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest(), signed=True)


def prompt_hash(row: Row, turns: int | None = 1) -> int:
    return text_hash(prompt_of(row, turns))


def labels_of(row: Row) -> list[str]:
    return [row["label"]] if "label" in row else row.get("tags") or row.get("labels", [])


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

    def has_usable_rows(self) -> bool:
        return not all(isinstance(row, Dropped) for _, row in self.read(np.arange(self.size)))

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


Opened = list[tuple[DatasetRef, Splits]]


def choose(formats: Sequence[RowFormat], source: DataRefs, seed: int, wanted: tuple[str, ...]) -> dict[str, Sample]:
    """Which rows of one `data` entry go to each split."""
    data, names, chosen, train = source.data, column_names(formats, source.columns), {}, None

    def open_all(refs: list[DatasetRef], only_scored: bool) -> Opened:
        return [(ref, open_splits(replace(ref, only_scored=only_scored), data, names, seed)) for ref in refs]

    opened = open_all(source.sources, "train" not in wanted)
    if "train" in wanted:
        train = _Pool.of([_Split(*each, data.split) for each in opened], formats, source, True, None)
        chosen["train"] = Sample(train, train.shuffled(seed))
    if "eval" in wanted:
        whole = source.test_source is not None or train is None
        tested = open_all([source.test_source], True) if source.test_source else opened
        pools = [pool for each in tested if (pool := _test_pool(*each, formats, source, whole, train))]
        if pools or train is None:
            chosen["eval"] = _sample(pools, seed, data.eval_limit)
        else:
            count = max(1, min(data.eval_limit or _HELD_OUT_MOST, round(train.size * HELD_OUT_SHARE)))
            order, held_out = _cut(train, chosen["train"].indices[: data.limit and 2 * (data.limit + count)], count)
            chosen = {"train": Sample(train, order), "eval": Sample(train, held_out[: data.eval_limit])}
    if "validation" in wanted and data.validation_limit != 0:
        offered = open_all([source.validation_source], True) if source.validation_source else opened
        if pools := _validation_pools(offered, formats, source, chosen):
            chosen["validation"] = _sample(pools, seed, data.validation_limit or _VALIDATION_MOST)
        else:
            chosen |= _cut_validation(chosen["train"], data)
    if train:
        chosen["train"] = Sample(train, chosen["train"].indices[: data.limit])
    return chosen


def _sample(pools: list[_Pool], seed: int, limit: int | None) -> Sample:
    pool = _Pool([part for pool in pools for part in pool.parts], [name for pool in pools for name in pool.splits])
    return Sample(pool, pool.shuffled(seed)[:limit])


def _validation_pools(
    opened: Opened, formats: Sequence[RowFormat], source: DataRefs, chosen: dict[str, Sample]
) -> list[_Pool]:
    """Those that the recipe names, else the sources' own validation splits that have answers and no other use."""
    data, pools = source.data, []
    is_named = bool(source.validation_source or data.validation_split)
    taken = {name: split for split in ("eval", "train") for name in chosen[split].pool.splits}
    for ref, splits in opened:
        usual = [name for name in (data.split.replace("train", "validation"), "validation") if name in splits]
        free = [name for name in usual if (ref.digest, name) not in taken]
        names = [data.validation_split] if data.validation_split else free[:1] or list(splits)[:is_named]
        for name in names:
            if use := taken.get((ref.digest, name)):
                role = "trained on" if use == "train" else "the test rows, on which nothing is chosen"
                raise UserError(f"the validation rows that are named in {ref.source} are also {role}")
            try:
                pool = _Pool.of(
                    [_Split(ref, splits, name)], formats, source, not source.validation_source, chosen["train"].pool
                )
            except NoFormat:
                if is_named:
                    raise
                continue
            pools += [pool] if is_named or pool.has_usable_rows() else []
    return pools


def _cut_validation(train: Sample, data: Data) -> dict[str, Sample]:
    """From the far end of the shuffled order, so that rows which `limit` leaves over are taken first."""
    rows = min(len(train.indices), data.limit or len(train.indices))
    if data.validation_limit:
        count = min(data.validation_limit, max(len(train.indices) - rows, len(train.indices) // 2))
    else:
        count = min(max(round(rows * _VALIDATION_SHARE), _VALIDATION_LEAST), _HELD_OUT_MOST) * (rows >= _FEWEST_TO_CUT)
    if not count:
        return {}
    order, held_out = _cut(train.pool, train.indices[: rows + 2 * count][::-1], count)
    return {
        "train": Sample(train.pool, order[::-1]),
        "validation": Sample(train.pool, held_out[: data.validation_limit]),
    }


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
        if must_do or pool.has_usable_rows():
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


def _cut(pool: _Pool, order: np.ndarray, wanted: int, turns: int | None = 1) -> tuple[np.ndarray, np.ndarray]:
    """Hold out the first prompts of a shuffled order, each with all its rows. No label leaves train altogether."""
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
    if turns and not held:  # as when all conversations open alike
        return _cut(pool, order, wanted, turns=None)
    held_out = np.isin(prompts, held) & usable
    return order[~held_out], order[held_out]
