"""Reading from the Hub: pinned revisions, and refusals in words that say what to do."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

lazy from huggingface_hub import _CACHED_NO_EXIST, HfApi, errors, hf_hub_download, try_to_load_from_cache

from tuneline.errors import UserError

_ABSENT: set[tuple[str, str, str | None]] = set()  # the client's own record of these misses a mirror's answers


@contextmanager
def explained(repo_id: str, repo_type: str = "model") -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        page = f"https://huggingface.co/{'datasets/' if repo_type == 'dataset' else ''}{repo_id}"
        raise UserError(f"{repo_id} is gated. Accept its terms at {page}, then run `hf auth login`.") from error
    except errors.RevisionNotFoundError as error:
        raise UserError(f"the {repo_type} {repo_id} has no such revision") from error
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        if isinstance(error, errors.HfHubHTTPError) and _is_passing(error):
            raise UserError(
                f"the Hub answered HTTP {error.response.status_code} for {repo_id}; try again later"
            ) from error
        status = f" (HTTP {error.response.status_code})" if isinstance(error, errors.HfHubHTTPError) else ""
        raise UserError(
            f"'{repo_id}' is no local file or folder, and the Hub does not serve a {repo_type} of that name{status}. "
            "Check the path or the id, with its namespace; for a private one, run `hf auth login`."
        ) from error
    except (errors.RevisionResolutionError, errors.LocalEntryNotFoundError) as error:
        raise UserError(
            f"'{repo_id}' is no local file or folder, it is not in the cache, and the Hub cannot be reached"
        ) from error


def _is_passing(error: errors.HfHubHTTPError) -> bool:
    return error.response.status_code == 429 or error.response.status_code >= 500


def pin_revision(repo_id: str, revision: str | None, repo_type: str) -> str:
    """The commit that `revision` stands for now; without a network, the one it stood for last time."""
    if Path(repo_id).exists():  # the libraries would load this in place of the Hub's
        raise UserError(
            f"'{repo_id}' is in the working directory, but a recipe's relative paths start at the recipe file. "
            "Give the path from there, or move it away if the Hub id is meant."
        )
    resolve = partial(HfApi().resolve_revision, repo_id, repo_type=repo_type, revision=revision)
    with explained(repo_id, repo_type):
        try:
            return resolve().resolved
        except errors.HfHubHTTPError as error:
            if _is_passing(error):  # the client turns to its cache when the Hub is down, but not when it is busy
                with suppress(errors.RevisionResolutionError):
                    return resolve(local_files_only=True).resolved
            raise


def fetch(repo_id: str, filename: str, revision: str | None) -> Path | None:
    """One of a model's files in the local cache, or None if it has no such file."""
    file = (repo_id, filename, revision)
    if file in _ABSENT or try_to_load_from_cache(repo_id, filename, revision=revision) is _CACHED_NO_EXIST:
        return None
    with explained(repo_id):
        try:
            return Path(hf_hub_download(repo_id, filename, revision=revision))
        except errors.EntryNotFoundError as error:
            answer = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
            if answer is None and filename == "config.json":
                raise
            if answer is None:
                return None  # offline, where the cache is all that is known of the model
            if answer.status_code != 404:  # taken for a missing file, it would change the pooling or the head
                raise UserError(
                    f"the Hub answered HTTP {answer.status_code} for {filename} of {repo_id}; try again later"
                ) from error
    _ABSENT.add(file)
    return None
