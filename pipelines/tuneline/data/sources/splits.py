"""A stage's rows in each split, written once to the cache with an account of every row, column and file."""

import json
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np

from tuneline import storage
from tuneline.data.formats.cells import Dropped, spelling
from tuneline.data.formats.labels import ordered_labels
from tuneline.data.formats.rows import Row, RowFormat, texts_in
from tuneline.data.sources.folders import files_by_split, visible_files
from tuneline.data.sources.refs import DataRefs
from tuneline.data.sources.selection import HELD_OUT_SHARE, Sample, choose, labels_of, prompt_hash, text_hash
from tuneline.errors import UserError

SPLITS = ("train", "validation", "eval")
TRAINED_ROWS = "trained_rows.npy"  # a hash of each row, which a model's folder keeps too
TRAINED_ON = "trained on"
_HELD_OUT_CHARACTERS = 500_000
_ENCODER = json.JSONEncoder(default=str)  # a date among a call's arguments, from Parquet
_MOST_NAMED = 100  # of the things that were not used


@dataclass(frozen=True)
class Rows:
    """A stage's rows in its kind's form. `facts` has each split's counts, the labels and the overlap."""

    folder: Path
    facts: dict[str, Any]

    def read(self, split: str) -> Iterator[Row]:
        with (self.folder / f"{split}.jsonl").open(encoding="utf-8") as file:
            yield from map(json.loads, file)


def load_rows(
    kind: str,
    formats: Sequence[RowFormat],
    sources: Sequence[DataRefs],
    seed: int,
    wanted: tuple[str, ...] = SPLITS,
    trained: Path | None = None,
) -> Rows:
    """With only one split `wanted` nothing is held out: a tokenizer trains on every row, `evaluate` scores every row.

    `kind` names the `formats` in the cache. Test rows whose hashes are in the file `trained` are dropped.
    """

    def fill(folder: Path) -> None:
        class_names, opened, validations = [], [], []
        with ExitStack() as files:
            writers = {split: _Writer(files.enter_context((folder / f"{split}.jsonl").open("w"))) for split in SPLITS}
            writers["eval"].trained = set(np.load(trained).tolist()) if trained else set()
            for source in sources:
                with source.unchanged():
                    chosen = choose(formats, source, seed, wanted)
                    opened.append([split for part in chosen.values() for split in part.pool.splits])
                    validations.append({"validation": chosen.pop("validation")} if "validation" in chosen else {})
                    _write(chosen, source, writers)
                class_names += [name for _, convert in chosen[wanted[0]].pool.parts for name in convert.class_names]
            writers["validation"].learnable = writers["train"].labels.keys()
            for source, chosen in zip(sources, validations, strict=True):
                if chosen:
                    with source.unchanged():
                        _write(chosen, source, writers)
        facts: dict[str, Any] = {split: writer.facts() for split, writer in writers.items()}
        for split in ("eval", "validation"):
            facts[split]["also_in_train"] = int(np.isin(writers[split].prompts, writers["train"].prompts).sum())
        class_names = list(dict.fromkeys(map(spelling, class_names)))
        facts |= {"class_names": class_names, "opened": opened}
        facts["labels"] = ordered_labels([*facts["train"]["labels"], *facts["eval"]["labels"]], class_names)
        np.save(folder / TRAINED_ROWS, np.array(writers["train"].hashes, np.int64))
        storage.write_json(folder / "facts.json", facts)

    forms = [kind, *((form.needs, form.keeps, form.variant) for form in formats)]
    key = [storage.code_digest(), forms, seed, wanted, [source.identity() for source in sources]]
    folder = storage.cached("rows", [*key, trained and storage.digest_file(trained)], fill)
    facts = storage.read_json(folder / "facts.json")
    for source, opened in zip(sources, facts["opened"], strict=True):  # a file that is no data is not in the key
        facts[wanted[0]]["unused"] += _unused_files(source, opened)
    for split in SPLITS:
        if (more := len(unused := facts[split]["unused"]) - _MOST_NAMED) > 0:
            unused[_MOST_NAMED:] = [f"and {more:,} more"]
    return Rows(folder, facts)


def _unused_files(source: DataRefs, opened: list[list[str]]) -> list[str]:
    """`opened` has the digest and the name of each split that was read."""
    names = []
    for ref in dict.fromkeys(source.refs):
        if ref.path and ref.path.is_dir() and not ref.is_saved_dataset:
            splits = files_by_split(ref.path, ref.documents)
            used = {path for split, paths in splits.items() if [ref.digest, split] in opened for path in paths}
            used |= {other.path for other in source.refs if other.path}
            names += [path.relative_to(ref.path).as_posix() for path in visible_files(ref.path) if path not in used]
    return names


def _line(row: Row) -> str:
    """A row is the same row with or without the cells that are kept for rewards."""
    return _ENCODER.encode({role: row[role] for role in row if role != "columns"} if "columns" in row else row)


def _exchange_hashes(row: Row) -> list[int]:
    """One for each reply of a chat row with all before it. They are the same whichever kind of stage has read it."""
    replies = [role for role in ("completion", "chosen", "rejected") if role in row]
    parts = [{"prompt": row["prompt"], "reply": row[role]} for role in replies] or [row] * ("messages" in row)
    return [text_hash("\0".join(texts_in(part))) for part in parts]


@dataclass
class _Writer:
    file: IO[str]
    prompts: list[int] = field(default_factory=list)
    dropped: Counter[str] = field(default_factory=Counter)
    labels: Counter[str] = field(default_factory=Counter)
    spellings: dict[str, tuple[str, str]] = field(default_factory=dict)
    unused: dict[str, None] = field(default_factory=dict)
    conversations: bool = False
    plain_prompts: bool = False
    label_lists: bool = False
    hashes: list[int] = field(default_factory=list)
    trained: Collection[int] = ()  # hashes of rows to drop
    learnable: Collection[str] | None = None  # the labels that a row may have

    def add(self, where: str, row: Row | Dropped) -> None:
        if isinstance(row, Dropped):
            self.dropped[str(row)] += 1
        elif self.learnable is not None and not all(label in self.learnable for label in labels_of(row)):
            self.dropped["no training row has its label"] += 1
        elif self._was_trained_on(digest := text_hash(line := _line(row)), exchanges := _exchange_hashes(row)):
            self.dropped[TRAINED_ON] += 1
        else:
            self.file.write((_ENCODER.encode(row | {"origin": where}) if "columns" in row else line) + "\n")
            self.hashes += [digest, *exchanges]
            self._count(where, row)

    def _was_trained_on(self, digest: int, exchanges: list[int]) -> bool:
        return digest in self.trained or (bool(exchanges) and all(each in self.trained for each in exchanges))

    def _count(self, where: str, row: Row) -> None:
        for label in labels_of(row):
            self.labels[label] += 1
            first, there = self.spellings.setdefault(label.casefold(), (label, where))
            if first != label:
                raise UserError(f"{where}: the label '{label}' differs only in case from '{first}' ({there})")
        self.prompts.append(prompt_hash(row))
        is_plain = isinstance(row.get("prompt"), str) and "system" not in row
        self.label_lists |= "labels" in row
        self.plain_prompts |= is_plain
        self.conversations |= "messages" in row or ("prompt" in row and not is_plain)

    def facts(self) -> dict[str, Any]:
        counts = {"rows": len(self.prompts) + self.dropped.total(), "dropped": self.dropped, "labels": self.labels}
        forms = {"conversations": self.conversations, "plain_prompts": self.plain_prompts}
        forms["label_lists"] = self.label_lists
        return counts | forms | {"unused": list(self.unused)}


def _write(chosen: dict[str, Sample], source: DataRefs, writers: dict[str, _Writer]) -> None:
    """A lone document has no other to hold out, so its own end is."""
    is_lone = source.sources[0].documents and [len(each.indices) for each in chosen.values()] == [1, 0]
    for split, (pool, indices) in chosen.items():
        for where, row in pool.read(indices):
            if is_lone and not isinstance(row, Dropped):
                text = row["text"]
                start = len(text) - min(int(len(text) * HELD_OUT_SHARE), _HELD_OUT_CHARACTERS)
                at = max(text.rfind(" ", 0, start), text.rfind("\n", 0, start), start - 100)
                row = {"text": text[:at]}
                writers["eval"].add(where, {"text": text[at:]})
            writers[split].add(where, row)
        writers[split].unused |= dict.fromkeys(pool.unused)
