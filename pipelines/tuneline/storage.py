"""Files that are either whole or absent, content digests, and the cache."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

lazy from huggingface_hub.constants import HF_HOME

from tuneline import integrity
from tuneline.errors import UserError, blame

FORMAT = 1  # of everything that tuneline stores: run folders, lock files and a model folder's metadata
_REHASH_BELOW = 2**23


def write_text(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    partial.write_text(text, encoding="utf-8", newline="\n")  # on Windows too, so that its bytes can be compared
    commit(partial, path)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, ensure_ascii=False) + "\n")


def read_json(path: Path) -> Any:
    with blame(str(path), json.JSONDecodeError, UnicodeDecodeError):
        return readable(json.loads(path.read_text(encoding="utf-8")))


def readable(document: Any) -> Any:
    """Refuse a document from a later release, which this one could misread."""
    if isinstance(document, dict) and isinstance(document.get("format"), int) and document["format"] > FORMAT:
        raise UserError(f"it has format {document['format']} and this tuneline reads up to {FORMAT}; upgrade tuneline")
    return document


def commit(partial: Path, final: Path) -> None:
    """Rename a finished file or folder into place, once its bytes are on the disk."""
    for path in [partial, *partial.rglob("*")]:
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
    partial.replace(final)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def digest_files(paths: Iterable[Path], root: Path) -> str:
    return "sha256:" + digest({path.relative_to(root).as_posix(): digest_file(path) for path in paths})


def digest_file(path: Path) -> str:
    """The SHA-256 of a file. That of a large one is remembered until the file is written to."""
    if path.stat().st_size < _REHASH_BELOW:
        return integrity.sha256(path)
    folder = cached("digests", file_state(path), lambda folder: write_json(folder / "sha256", integrity.sha256(path)))
    return read_json(folder / "sha256")


def file_state(path: Path) -> list[int]:
    """Changes whenever the file is written to or replaced."""
    stat = path.stat()
    return [stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


@cache
def code_digest() -> str:
    """Part of the key of prepared data, so that no release reads what other code prepared."""
    package = Path(__file__).parent
    files = [path for part in ("data", "evaluation", "stages") for path in (package / part).rglob("*.py")]
    return digest([digest_files(files, package), version("transformers"), version("tokenizers")])


def cache_folder() -> Path:
    folder = Path(os.environ.get("TUNELINE_CACHE") or Path(HF_HOME) / "tuneline")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def cached(shelf: str, key: Any, fill: Callable[[Path], None]) -> Path:
    """The cache's folder for `key`, which `fill` writes the first time, and again if it has been damaged."""
    folder = cache_folder() / shelf / digest(key)[:32]
    if folder.exists() and integrity.find_damage(folder, [integrity.SEAL]):
        shutil.rmtree(folder, ignore_errors=True)
    if not folder.exists():
        folder.parent.mkdir(exist_ok=True)
        partial = Path(tempfile.mkdtemp(suffix=".partial", dir=folder.parent))
        try:
            fill(partial)
            integrity.seal(partial)
            commit(partial, folder)
        except OSError:
            if not folder.exists():  # otherwise another run has just filled it
                raise
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return folder
