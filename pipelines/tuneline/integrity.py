"""Noticing that stored files have been cut short, changed or lost. Each check gives the damage in words, or None."""

import hashlib
import json
import zipfile
from collections.abc import Iterable
from pathlib import Path

from safetensors import SafetensorError, safe_open

SEAL = ".sha256.json"


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def seal(folder: Path) -> None:
    """Record the hash of every file in a folder that is never to change."""
    hashes = {path.relative_to(folder).as_posix(): sha256(path) for path in folder.rglob("*") if path.is_file()}
    (folder / SEAL).write_text(json.dumps(hashes), encoding="utf-8")


def find_damage(folder: Path, required: Iterable[str]) -> str | None:
    """A sealed folder must match its hashes. Any other must have the `required` files, and its files must open."""
    sealed = (folder / SEAL).exists()
    if sealed and file_damage(folder / SEAL):
        return f"{SEAL} is damaged"
    hashes = json.loads((folder / SEAL).read_bytes()) if sealed else {}
    for name in [*required, *hashes]:
        if not (folder / name).is_file():
            return f"{name} is missing"
    if sealed:
        return next((f"{name} is damaged" for name in hashes if sha256(folder / name) != hashes[name]), None)
    return next(filter(None, map(file_damage, sorted(folder.iterdir()))), None)


def file_damage(path: Path) -> str | None:
    """As far as the file's own format shows it."""
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            safe_open(path, "numpy")
        elif path.suffix == ".pt":
            zipfile.ZipFile(path).close()
    except ValueError, SafetensorError, zipfile.BadZipFile:
        return f"{path.name} is damaged"
    return None
