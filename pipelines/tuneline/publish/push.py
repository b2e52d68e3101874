"""Publishing a model to the Hub: in one commit, private by default, and such that a stranger can load it."""

import json
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable
from fnmatch import fnmatch
from pathlib import Path

import httpx2
from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi, errors, get_token
from huggingface_hub.utils import validate_repo_id
lazy from transformers.dynamic_module_utils import get_relative_import_files

from tuneline import storage
from tuneline.console import say
from tuneline.errors import UserError, blame
from tuneline.models.locate import LOCK, METADATA, PROCESSOR_FILES, ModelRef, pin_model
from tuneline.publish import LOCAL_MODEL
from tuneline.recipe import documents
lazy from tuneline.devices.device import DTYPES
lazy from tuneline.models.merge import save_merged
lazy from tuneline.publish.card import write_card

_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
    *("vocab.json", "vocab.txt", "merges.txt", "bpe.codes", "source.spm", "target.spm"),
    *("tokenizer.model", "spiece.model", "spm.model", "sentencepiece.bpe.model", "additional_chat_templates/*.jinja"),
)
_ALLOWED = (
    *("config.json", "generation_config.json", "adapter_config.json", "README.md", METADATA, LOCK),
    *("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json", "adapter_model.safetensors"),
    *_TOKENIZER_FILES,
    *PROCESSOR_FILES,
)
_SHADOWING = (*_ALLOWED, "pytorch_model*.bin*", "adapter_model.bin", "chat_template.json", "modules.json")
_PAUSES = (1, 4)  # seconds before each further try


def push(stage_dir: str | Path, repo_id: str, public: bool = False, trust_remote_code: bool = False) -> str:
    """Publish a finished stage's model, card and lock, and return the repository's address."""
    model = pin_model(str(Path(stage_dir).expanduser().resolve()), None, trust_remote_code)
    assert model.folder
    if not (model.folder / LOCK).exists() or model.folder.suffix == ".partial":
        raise UserError(f"{stage_dir} is not the folder of a finished stage")
    with blame("REPO_ID", errors.HFValidationError):
        validate_repo_id(repo_id)
    if "/" not in repo_id:
        raise UserError(f"give the repository with its owner, as NAMESPACE/{repo_id}")
    if not get_token():
        raise UserError("there is no Hub token: run `hf auth login`, or set HF_TOKEN")

    api = HfApi()
    _retrying(lambda: _existing_files(api, repo_id, public))  # a refusal should come before any merging
    with tempfile.TemporaryDirectory(dir=storage.cache_folder()) as scratch:
        files = _contents(_loadable_anywhere(model, Path(scratch)), repo_id)
        _retrying(lambda: _commit(api, repo_id, files, public))
    return f"{api.endpoint}/{repo_id}"


def _loadable_anywhere(model: ModelRef, scratch: Path) -> Path:
    """The model's folder; or for an adapter whose base is only on this machine, a folder with the two merged."""
    assert model.folder
    base = model.base()
    if base is None or base.folder is None:
        return model.folder
    say("merging the adapter, since its base model is only on this machine")
    # Rounding a quantized base's sum to half precision can undo part of the training.
    save_merged(model, scratch / "model", DTYPES["fp32"] if model.metadata.get("quantization") else None)
    shutil.copyfile(model.folder / LOCK, scratch / "model" / LOCK)
    write_card(scratch / "model", documents.read(model.folder / LOCK))
    return scratch / "model"


def _contents(folder: Path, repo_id: str) -> dict[str, Path | bytes]:
    model = ModelRef(str(folder))
    paths = [path for pattern in _ALLOWED for path in folder.glob(pattern)] + _own_code(model, folder)
    files: dict[str, Path | bytes] = {path.relative_to(folder).as_posix(): path for path in paths}
    metadata = model.metadata
    if Path((metadata.get("start") or {}).get("name", "")).is_absolute():
        metadata["start"] = None
    files[METADATA] = json.dumps(metadata, indent=1).encode()
    if "README.md" in files:
        card = (folder / "README.md").read_bytes()
        files["README.md"] = card.replace(LOCAL_MODEL.encode(), f'MODEL = "{repo_id}"'.encode())
    return files


def _own_code(model: ModelRef, folder: Path) -> list[Path]:
    """The modules that the configuration names and those that they import, but no other script that lies there."""
    maps = [(model.read(name) or {}).get("auto_map", {}) for name in ("config.json", "tokenizer_config.json")]
    named = json.dumps(maps)
    roots = [path for path in folder.glob("*.py") if f'"{path.stem}.' in named]
    if not roots:
        return []
    return [*roots, *(Path(file) for root in roots for file in get_relative_import_files(root))]


def _existing_files(api: HfApi, repo_id: str, public: bool) -> list[str] | None:
    """None if there is no such repository. Creating one that exists would leave its visibility as it is."""
    try:
        info = api.model_info(repo_id)
    except errors.RepositoryNotFoundError as error:
        if error.response.status_code == 401:
            raise
        return None
    if not info.private and not public:
        raise UserError(f"{repo_id} is public. Pass --public to publish there, or choose another name.")
    if info.private and public:
        raise UserError(
            f"{repo_id} is private, and making it public would show its history too. Do that in its settings."
        )
    return api.list_repo_files(repo_id)


def _commit(api: HfApi, repo_id: str, files: dict[str, Path | bytes], public: bool) -> None:
    if _existing_files(api, repo_id, public) is None:
        api.create_repo(repo_id, private=not public, exist_ok=True)
    others = set(_existing_files(api, repo_id, public) or ()) - files.keys()
    operations: list[CommitOperation] = [CommitOperationAdd(name, file) for name, file in files.items()]
    operations += [CommitOperationDelete(name) for name in sorted(others) if _matches(name, _SHADOWING)]
    api.create_commit(repo_id, operations, commit_message="Publish a model trained with tuneline")


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def _status_of(error: Exception) -> int | None:
    if isinstance(error, errors.HfHubHTTPError):
        return error.response.status_code
    told = re.search(r"HTTP status \w+ error \((\d{3})", str(error))  # Xet raises a ConnectionError for any answer
    return int(told[1]) if told else None


def _retrying(request: Callable[[], object]) -> None:
    """A commit is all or nothing, and sending it twice changes nothing, so trying again is safe."""
    for pause in (*_PAUSES, None):
        try:
            request()
            return
        except errors.OfflineModeIsEnabled:
            raise UserError("HF_HUB_OFFLINE is set, so nothing can be published") from None
        except (httpx2.HTTPError, ConnectionError, RuntimeError) as error:
            cause = error.__cause__ if isinstance(error, RuntimeError) else error  # how a failed upload is reported
            if not isinstance(cause, httpx2.HTTPError | ConnectionError):
                raise
            status = _status_of(cause)
            if status in (401, 403):
                raise UserError(
                    f"the Hub refused the token (HTTP {status}); it must be valid and allowed to write there"
                ) from None
            problem = "the connection to the Hub failed" if status is None else f"the Hub answered HTTP {status}"
            if status == 429:
                problem += " (too many requests)"
            if pause is None or (status is not None and status < 500 and status != 429):
                reason = getattr(cause, "server_message", None)
                raise UserError(
                    f"{problem}{f': {reason}' if reason else ''}. No part of a model is left there; push again later."
                ) from None
            say(f"{problem}; trying again")
            time.sleep(pause)
