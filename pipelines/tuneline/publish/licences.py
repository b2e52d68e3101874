"""The licences and languages of what a model was made from."""

from collections.abc import Iterable
from contextlib import suppress

import httpx2
from huggingface_hub import HfApi

# The bundled recipes' data, whose terms should reach the card even when the Hub cannot be asked.
_KNOWN = {
    "tatsu-lab/alpaca": ("cc-by-nc-4.0", ["en"]),
    "Anthropic/hh-rlhf": ("mit", ["en"]),
    "Salesforce/wikitext": ("cc-by-sa", ["en"]),
    "stanfordnlp/imdb": (None, ["en"]),
    "uitnlp/vietnamese_students_feedback": (None, ["vi"]),
}


def licence_of(repo_id: str, repo_type: str) -> str:
    licence = _KNOWN.get(repo_id, (None,))[0]
    if licence is None:
        with suppress(httpx2.HTTPError, OSError):
            card = HfApi().repo_info(repo_id, repo_type=repo_type, timeout=5).card_data  # type: ignore[union-attr]
            stated = card.get("license") if card else None
            licence = ", ".join(stated) if isinstance(stated, list) else stated
    if licence is None:
        return "not known; see its page on the Hub"
    return f"{licence} (non-commercial use only)" if "-nc" in licence else licence


def languages_of(datasets: Iterable[str]) -> list[str]:
    return sorted({language for name in datasets for language in _KNOWN.get(name, (None, []))[1]})
