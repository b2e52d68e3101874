"""Which files of a folder are data, and to which split each belongs."""

import os
import re
from pathlib import Path

from tuneline.data.sources.files import is_data_file, is_text

_SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_PAPERS = re.compile(r"(readme|licen[cs]e|dataset_infos)\b", re.IGNORECASE)
# Often notes, or the sheet that a CSV file was saved from, so they count only in a folder with no other data.
_LAST_RESORT = (r"\.(xlsx|conllu?|iob|bio)(\.gz)?$", r"\.(md|markdown)(\.gz)?$")


def visible_files(folder: Path) -> list[Path]:
    """Apart from hidden ones, Office's lock files, and those of any run folder kept inside it."""
    found = []
    for parent, folders, names in os.walk(folder):
        here = Path(parent)
        folders[:] = [
            name for name in folders if not name.startswith(".") and not (here / name / "stage.json").exists()
        ]
        found += [here / name for name in names if not name.startswith((".", "~$"))]
    return sorted(found)


def data_files(folder: Path, documents: bool = False) -> list[Path]:
    """With `documents`, every text file is one, apart from the folder's own README and licence."""
    readable = [path for path in visible_files(folder) if path.suffix == ".arrow" or is_data_file(path)]
    if documents:
        return [path for path in readable if not (_PAPERS.match(path.name) and path.parent == folder)]
    ranks = {path: _rank(path) for path in readable if not _PAPERS.match(path.name)}
    best = min(ranks.values(), default=0)
    return [path for path, rank in ranks.items() if rank == best]


def _rank(path: Path) -> int:
    return next((rank for rank, ending in enumerate(_LAST_RESORT, 1) if re.search(ending, path.name.lower())), 0)


def split_named(word: str) -> str | None:
    return next((split for split, spellings in _SPLIT_WORDS.items() if word.strip().lower() in spellings), None)


def files_by_split(folder: Path, documents: bool = False) -> dict[str, list[Path]]:
    """Sort a folder's files by the split named in their paths. If none names one, all are `train`.

    A document may be about tests, so for one only the whole of its name, or of its top folder's, counts.
    """
    files = data_files(folder, documents)
    splits: dict[str, list[Path]] = {}
    for file in files:
        parts = file.relative_to(folder).parts
        if documents and is_text(file):
            split = split_named(parts[0].partition(".")[0]) or "train"
        else:
            named = list(filter(None, map(split_named, re.split(r"[^a-z]+", "/".join(parts).lower()))))
            split = named[-1] if named else re.split(r"[-.]", parts[0])[0]
        splits.setdefault(split, []).append(file)
    return splits if splits.keys() & _SPLIT_WORDS.keys() else {"train": files}
