"""Reading from the Hub: pinned revisions, and refusals in words that say what to do."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tuneline.errors import UserError

_ABSENT: set[tuple[str, str, str | None]] = set()  # a commit never gains a file, yet the client would ask again


@contextmanager
def explained(repo_id: str, repo_type: str = "model") -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        page = f"https://huggingface.co/{'datasets/' if repo_type == 'dataset' else ''}{repo_id}"
        raise UserError(f"{repo_id} is gated. Accept its terms at {page}, then run `hf auth login`.") from error
    except errors.RevisionNotFoundError as error:
        raise UserError(f"the {repo_type} {repo_id} has no such revision") from error
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        status = f" (HTTP {error.response.status_code})" if isinstance(error, errors.HfHubHTTPError) else ""
        raise UserError(
            f"'{repo_id}' is no local file or folder, and the Hub does not serve a {repo_type} of that name{status}. "
            "Check the path or the id, with its namespace; for a private one, run `hf auth login`."
        ) from error
    except (errors.RevisionResolutionError, errors.LocalEntryNotFoundError) as error:
        raise UserError(
            f"'{repo_id}' is no local file or folder, it is not in the cache, and the Hub cannot be reached"
        ) from error


def pin_revision(repo_id: str, revision: str | None, repo_type: str) -> str:
    """The commit that `revision` stands for now; without a network, the one it stood for last time."""
    from huggingface_hub import HfApi

    if Path(repo_id).exists():  # the libraries would load this in place of the Hub's
        raise UserError(
            f"'{repo_id}' is in the working directory, but a recipe's relative paths start at the recipe file. "
            "Give the path from there, or move it away if the Hub id is meant."
        )
    with explained(repo_id, repo_type):
        return HfApi().resolve_revision(repo_id, repo_type=repo_type, revision=revision).resolved


def fetch(repo_id: str, filename: str, revision: str | None) -> Path | None:
    """One of a model's files in the local cache, or None if it has no such file."""
    from huggingface_hub import errors, hf_hub_download

    if (repo_id, filename, revision) in _ABSENT:
        return None
    with explained(repo_id):
        try:
            return Path(hf_hub_download(repo_id, filename, revision=revision))
        except errors.RemoteEntryNotFoundError:
            _ABSENT.add((repo_id, filename, revision))
            return None
        except errors.LocalEntryNotFoundError:
            if filename == "config.json":
                raise
            return None  # offline, where the cache is all that is known of the model
