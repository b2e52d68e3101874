"""How text is made ready for a tokenizer, the same way in training, scoring and inference.

What a model needs beyond NFC is kept in its tokenizer's settings, so it is saved and loaded with the model.
"""

import re
from collections.abc import Sequence
from typing import Any
from unicodedata import combining, normalize

from tuneline.errors import UserError

_SYLLABLE = r"(?:ngh|ng|nh|ch|gh|kh|ph|th|tr|[bcdđghklmnpqrstvx])?[aeiouy]{1,4}(?:ch|ng|nh|[cmnpt])?"
_JOINED_WORD = re.compile(rf"\b{_SYLLABLE}(?:_{_SYLLABLE})+\b")


def configure(tokenizer: Any, segment_words: bool | None = None, prefix: str | None = None) -> None:
    """Record a stage's choices in the tokenizer; None keeps what it has."""
    chosen = {"segment_words": segment_words, "source_prefix": prefix}
    tokenizer.init_kwargs.update({name: value for name, value in chosen.items() if value is not None})


def segments_words(tokenizer: Any) -> bool:
    return tokenizer.init_kwargs.get("segment_words", type(tokenizer).__name__.startswith("Phobert"))


def prepare(text: str, tokenizer: Any) -> str:
    text = normalize("NFC", text)
    return _segmented(text, tokenizer.mask_token) if segments_words(tokenizer) else text


def _segmented(text: str, mask: str | None) -> str:
    """Vietnamese with each word's syllables joined by `_`. Text that already has such a word stays as it is."""
    try:
        from pyvi import ViTokenizer
    except ImportError:
        raise UserError("this model needs Vietnamese word segmentation: run `pip install pyvi`") from None
    if "_" in text and _JOINED_WORD.search(_unaccented(text).lower()):
        return text
    return f" {mask} ".join(map(ViTokenizer.tokenize, text.split(mask) if mask else [text])).strip()


def _unaccented(text: str) -> str:
    return "".join(character for character in normalize("NFD", text) if not combining(character))


def tokenize(tokenizer: Any, texts: Sequence[str], special_tokens: bool = False) -> list[list[int]]:
    if not texts:
        return []
    only_ids = {"return_attention_mask": False, "return_token_type_ids": False, "verbose": False}
    return tokenizer(list(texts), add_special_tokens=special_tokens, **only_ids)["input_ids"]


def frame(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The special tokens that the tokenizer puts before and after a text."""
    (bare,), (framed,) = (
        tokenize(tokenizer, [tokenizer.decode([len(tokenizer) // 2]) + " 0"], flag) for flag in (False, True)
    )
    start = next(at for at in range(len(framed)) if framed[at : at + len(bare)] == bare)
    return framed[:start], framed[start + len(bare) :]


def losses(tokenizer: Any, texts: Sequence[str]) -> list[str]:
    """Warnings for a tokenizer that destroys a real part of these texts."""
    texts = [prepare(text[:2000], tokenizer) for text in texts]
    encoded = tokenize(tokenizer, texts)
    warnings = []
    tokens = [token for ids in encoded for token in ids]
    if tokenizer.unk_token_id != tokenizer.eos_token_id and tokens.count(tokenizer.unk_token_id) > 0.02 * len(tokens):
        share = tokens.count(tokenizer.unk_token_id) / len(tokens)
        warnings.append(f"the tokenizer does not know {share:.0%} of this text's tokens")
    written, kept = (
        sum(map(bool, map(combining, normalize("NFD", "".join(version)))))
        for version in (texts, map(tokenizer.decode, encoded))
    )
    if written > 0.005 * sum(map(len, texts)) and kept < written / 2:
        warnings.append("the tokenizer strips accents, so words such as ma, má and mà become one token")
    return [f"{warning}; choose a model made for this language" for warning in warnings]
