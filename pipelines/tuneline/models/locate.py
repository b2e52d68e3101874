"""Where a model is and what it is, without loading it. Imports no torch."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from uuid import uuid4

from tuneline import hub, integrity, storage
from tuneline.data.sources.refs import listing, require
from tuneline.errors import UserError
from tuneline.recipe.load import anchor

METADATA = "tuneline.json"  # what a model folder must remember and no stock file holds
LOCK = "recipe.lock.yaml"
ADAPTER_CONFIG = "adapter_config.json"
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_CONTENTS = {".safetensors", ".bin", ".json", ".txt", ".model", ".codes", ".jinja", ".py", ".spm"}


@dataclass(frozen=True)
class ModelRef:
    """An absolute folder, or a Hub id with its commit."""

    name: str
    revision: str | None = None
    trust_remote_code: bool = False

    @property
    def folder(self) -> Path | None:
        return Path(self.name) if Path(self.name).is_absolute() else None

    @property
    def options(self) -> dict[str, Any]:
        """For any `from_pretrained`."""
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}

    def read(self, filename: str) -> Any:
        """One of the model's JSON files, or None."""
        return storage.read_json(path) if (path := self.file(filename)) else None

    def file(self, filename: str) -> Path | None:
        path = self.folder / filename if self.folder else hub.fetch(self.name, filename, self.revision)
        return path if path and path.is_file() else None

    def local_file(self, filename: str) -> Path | None:
        """One that is never published."""
        return self.file(filename) if self.folder else None

    @property
    def metadata(self) -> dict[str, Any]:
        return self.read(METADATA) or {}

    def digest(self) -> str:
        if self.folder is None:
            return f"hub:{self.name}@{self.revision}"
        files = [path for path in self.folder.iterdir() if path.suffix in _CONTENTS and path.name != ADAPTER_CONFIG]
        own = storage.digest_files(files, self.folder)
        if base := self.base():  # an adapter is its base too, wherever that lies
            settings = self.read(ADAPTER_CONFIG) | {"base_model_name_or_path": base.digest()}
            return f"sha256:{storage.digest([own, settings])}"
        return own

    def base(self) -> ModelRef | None:
        """The model under this adapter; None if this is a full model."""
        if (adapter := self.read(ADAPTER_CONFIG)) is None:
            return None
        if not adapter.get("base_model_name_or_path"):
            raise UserError(f"the adapter {self.name} does not name its base model")
        return self.find(adapter["base_model_name_or_path"], adapter.get("revision"), self.metadata.get("base_id"))

    def find(self, name: str, revision: str | None, model_id: str | None) -> ModelRef:
        """A model that this one refers to. A stage's result is known by its id, wherever its run folder has gone."""
        if model_id is None or not Path(name).is_absolute():
            return locate_model(name, revision, self.trust_remote_code)
        siblings = sorted(self.folder.parent.parent.glob("*/model")) if self.folder else []
        for folder in [*siblings, Path(name)]:
            if (found := replace(self, name=str(folder), revision=None)).metadata.get("id") == model_id:
                return found
        raise UserError(f"{self.name} was trained on the model at {name}, which is gone or has been replaced")

    def relink(self) -> None:
        """Write the base's present path into a moved adapter, so that stock loaders find it too."""
        if self.folder and "base_id" in self.metadata and (base := self.base()):
            adapter = self.read(ADAPTER_CONFIG)
            if adapter["base_model_name_or_path"] != base.name:
                storage.write_text(
                    self.folder / ADAPTER_CONFIG, json.dumps(adapter | {"base_model_name_or_path": base.name}, indent=2)
                )


def find_damage(folder: Path, has_weights: bool = True) -> str | None:
    """What is missing or cut short in a folder that a stage has saved, in words."""
    required = [METADATA, "tokenizer_config.json"]
    if not any(folder.glob("*vocab*")) and not any(folder.glob("*.model")):
        required.append("tokenizer.json")
    if (index := folder / "model.safetensors.index.json").exists() and not integrity.file_damage(index):
        required += ["config.json", *storage.read_json(index)["weight_map"].values()]
    elif any(folder.glob("adapter_*")):
        required += [ADAPTER_CONFIG, "adapter_model.safetensors"]
    elif has_weights:
        required += ["config.json", "model.safetensors"]
    return integrity.find_damage(folder, required)


def write_metadata(folder: Path, start: ModelRef | None, /, **metadata: Any) -> None:
    """Give a new model its id, and record where it came from."""
    origin = start and {"name": start.name, "revision": start.revision, "model_id": start.metadata.get("id")}
    storage.write_json(folder / METADATA, {"format": storage.FORMAT, "id": uuid4().hex, "start": origin, **metadata})


def add_metadata(folder: Path, **metadata: Any) -> None:
    storage.write_json(folder / METADATA, storage.read_json(folder / METADATA) | metadata)


def locate_model(name: str | Path, revision: str | None = None, trust_remote_code: bool = False) -> ModelRef:
    """A Hub id, a model folder, or a stage's folder."""
    place = anchor(name, Path.cwd())
    return pin_model(place, revision, trust_remote_code)


def pin_model(place: str, revision: str | None, trust_remote_code: bool) -> ModelRef:
    """The same for a name from a recipe, whose paths are already absolute."""
    path = Path(place)
    if not path.is_absolute():
        return ModelRef(place, hub.pin_revision(place, revision, "model"), trust_remote_code)
    require(path)
    if not path.is_dir():
        raise UserError(f"{path} is a file; name the model's folder")
    for folder in (path, path / "model"):
        if any((folder / name).is_file() for name in ("config.json", ADAPTER_CONFIG, "tokenizer_config.json")):
            return ModelRef(str(folder), None, trust_remote_code)
    raise UserError(f"{path} holds no model; it has: {listing(path.iterdir())}")
