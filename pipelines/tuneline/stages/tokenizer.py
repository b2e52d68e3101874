"""A new tokenizer, learned from the stage's training rows."""

import shutil
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from tuneline import integrity, storage
from tuneline.data.encoding.vocabulary import learn_tokenizer
from tuneline.data.formats.rows import ANY_TEXT
from tuneline.data.sources.splits import Rows, load_rows
from tuneline.devices import processes
from tuneline.errors import UserError
from tuneline.models.describe import load_tokenizer
from tuneline.models.locate import ModelRef, write_metadata
from tuneline.stages.base import Paths, Stage


class Tokenizer(Stage):
    @cached_property
    def rows(self) -> Rows:
        return processes.once(lambda: load_rows("tokenizer", ANY_TEXT, self.job.sources, self.job.seed, ("train",)))

    @cached_property
    def learned(self) -> Path:
        """In the cache, so that `plan` can count the later stages' tokens and `run` need not learn it again."""
        rows = self.rows

        def texts() -> Iterator[str]:
            return (row["text"] for row in rows.read("train"))

        def fill(folder: Path) -> None:
            if next(texts(), None) is None:
                raise UserError("no rows are left to train on: all are empty")
            learn_tokenizer(texts, self.spec).save_pretrained(folder)

        return processes.once(
            lambda: storage.cached("tokenizers", [rows.folder.name, self.spec.model_dump(exclude={"data"})], fill)
        )

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(ModelRef(str(self.learned)))

    def plan(self) -> dict[str, Any]:
        counts = {}
        for split in ("train", "eval"):
            facts = {name: self.rows.facts[split][name] for name in ("rows", "dropped", "unused")}
            kept = facts["rows"] - sum(facts["dropped"].values())
            counts[split] = facts | {"kept": kept, "truncated": 0, "truncated_tokens": 0}
        return {"data": counts, "vocab_size": len(self.tokenizer)}

    def run(self, paths: Paths) -> dict[str, Any]:
        learned = self.learned

        def save() -> None:
            unsealed = shutil.ignore_patterns(integrity.SEAL)
            shutil.copytree(learned, paths.model, ignore=unsealed, dirs_exist_ok=True, copy_function=shutil.copyfile)
            write_metadata(paths.model, None)

        processes.once(save)
        return self.plan()
