"""The splits of a data set on the Hub. With a `limit`, a large one is sampled and never downloaded whole."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

import numpy as np
lazy import datasets
lazy from fsspec import url_to_fs

from tuneline import storage
from tuneline.data.sources.refs import DatasetRef
from tuneline.recipe.sections import Data

LARGE = 512 * 2**20  # bytes
_BATCH_ROWS = 20_000  # that are held as Python objects
_FILES, _PARTS = 16, 4  # of a split, and of each of those files
_LEAST_ROWS, _SPARE = 2000, 2  # so that rows can be held out, and the sample is not just the first of each part


def hub_splits(ref: DatasetRef, data: Data, seed: int) -> dict[str, Callable[[], Any]]:
    """Each gives its rows as a `Dataset`."""
    builder = datasets.load_dataset_builder(ref.source, ref.name, revision=ref.revision)
    as_written = {"na_filter": False} if builder.name == "csv" else {}  # or the text "NA" would be a missing value
    load = partial(datasets.load_dataset, ref.source, ref.name, revision=ref.revision, **as_written)
    limit = data.limit or (data.eval_limit if ref.only_scored else None)
    files = builder.config.data_files or {}  # none offline, where only the cache is known

    def is_streamed(urls: Iterable[str]) -> bool:
        return _is_large(urls) if data.streaming == "auto" else data.streaming

    if not limit or not is_streamed(url for urls in files.values() for url in urls):
        return {str(split): partial(_itself, rows) for split, rows in load().items()}

    def sample(split: str, stream: Any) -> Any:
        most = limit if split == data.split else max(data.eval_limit or limit, data.validation_limit or 0)
        count = max(_SPARE * most, _LEAST_ROWS) if is_streamed(files.get(split, ())) else None

        def fill(folder: Path) -> None:
            rows = iter(stream) if count is None else _spread(stream, count, np.random.default_rng(seed))
            batches = iter(lambda: list(islice(rows, _BATCH_ROWS)), [])
            tables = [datasets.Dataset.from_list(batch, stream.features) for batch in batches]
            datasets.concatenate_datasets(tables).save_to_disk(folder / "rows")

        stream = stream.decode(False) if stream.features else stream  # pictures stay bytes
        return datasets.load_from_disk(storage.cached("hub", [ref.digest, ref.name, split, count, seed], fill) / "rows")

    return {str(split): partial(sample, str(split), stream) for split, stream in load(streaming=True).items()}


def _itself(rows: Any) -> Any:
    return rows


def _is_large(urls: Iterable[str]) -> bool:
    sizes = (system.size(path) for system, path in map(url_to_fs, urls))
    return any(total > LARGE for total in accumulate(sizes))


def _spread(stream: Any, count: int, rng: np.random.Generator) -> Iterator[dict[str, Any]]:
    """Equally many rows from the start of some random files; in Parquet, of some random row groups of those."""

    def in_random_order(whole: Any) -> list[Any]:
        return [partial(whole.shard, whole.num_shards, at) for at in rng.permutation(whole.num_shards).tolist()]

    files, wanted = in_random_order(stream), count
    for number, file in enumerate(files):
        from_file = -(-wanted // max(1, min(len(files), _FILES) - number))
        parts = in_random_order(file().reshard())
        for at, part in enumerate(parts):
            least_parts = max(_PARTS, _FILES * _PARTS // len(files))
            rows = list(islice(part(), -(-from_file // max(1, min(len(parts), least_parts) - at))))
            yield from rows
            from_file, wanted = from_file - len(rows), wanted - len(rows)
            if from_file <= 0:
                break
        if wanted <= 0:
            return
