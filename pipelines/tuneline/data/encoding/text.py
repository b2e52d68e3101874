"""How text is made ready for a tokenizer, the same way in training, scoring and inference.

What a model needs beyond NFC is kept in its tokenizer's settings, so it is saved and loaded with the model.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Any
from unicodedata import combining, normalize

from tuneline.errors import UserError

_SYLLABLE = r"(?:ngh|ng|nh|ch|gh|kh|ph|th|tr|[bcdđghklmnpqrstvx])?[aeiouy]{1,4}(?:ch|ng|nh|[cmnpt])?"
_JOINED_WORD = re.compile(rf"\b{_SYLLABLE}(?:_{_SYLLABLE})+\b")
# In a syllable that ends in oa, oe or uy, the tone mark may stand on either vowel. PhoBERT knows it on the second.
_EARLY_TONE = re.compile(
    r"(o(?=.[ae])|u(?=.y))([\u0300\u0301\u0303\u0309\u0323])([aey])(?![^\W_]|[\u0300-\u036f])", re.I
)
_SETTINGS = {"segment_words": "segment_words", "unify_tone_marks": "unify_tone_marks", "prefix": "source_prefix"}


def configure(tokenizer: Any, spec: Any) -> None:
    """Record a stage's choices in the tokenizer; None keeps what it has."""
    chosen = {saved: getattr(spec, name, None) for name, saved in _SETTINGS.items()}
    tokenizer.init_kwargs.update({name: value for name, value in chosen.items() if value is not None})


def segments_words(tokenizer: Any) -> bool:
    return _is_on("segment_words", tokenizer)


def _is_on(setting: str, tokenizer: Any) -> bool:
    return tokenizer.init_kwargs.get(setting, type(tokenizer).__name__.startswith("Phobert"))


def spelled(text: str, tokenizer: Any) -> str:
    """In NFC, and for PhoBERT with `hòa` as `hoà`."""
    if _is_on("unify_tone_marks", tokenizer):
        text = _EARLY_TONE.sub(r"\1\3\2", normalize("NFD", text))
    return normalize("NFC", text)


def prepare(text: str, tokenizer: Any) -> str:
    text = spelled(text, tokenizer)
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


def unwritable(tokenizer: Any, texts: Iterable[str]) -> list[str]:
    """A warning that names the characters of these targets for which the model has no token."""
    characters = sorted({character for text in texts for character in set(text) if not character.isspace()})
    encoded = tokenize(tokenizer, characters)
    if not (unknown := [each for each, ids in zip(characters, encoded, strict=True) if tokenizer.unk_token_id in ids]):
        return []
    listed = " ".join(unknown[:40]) + " ..." * (len(unknown) > 40)
    return [f"the model cannot write these characters of the targets: {listed} (list them in `added_tokens`)"]
