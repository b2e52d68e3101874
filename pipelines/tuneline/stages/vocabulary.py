"""A stage's tokenizer: its padding token, the tokens that the stage adds, and how the model is to start on them."""

from collections.abc import Iterable, Mapping
from typing import Any

from tokenizers import AddedToken

from tuneline.data.encoding.text import tokenize


def add_tokens(tokenizer: Any, tokens: Mapping[str, bool]) -> list[int]:
    """`tokens` says of each whether it is special. Returns the ids of those that are new."""
    size, known = len(tokenizer), tokenizer.get_added_vocab()
    for token, special in tokens.items():
        if token not in known:
            tokenizer.add_tokens([AddedToken(token, special=special, normalized=False)], special_tokens=special)
    return list(range(size, len(tokenizer)))


def spellings(tokenizer: Any, ids: Iterable[int], rows: int) -> dict[int, list[int]]:
    """For each token, those that spell its two halves and have one of the model's `rows`."""

    def pieces(token: int) -> list[int]:
        text = tokenizer.convert_ids_to_tokens(token) or ""
        halves = tokenize(tokenizer, [text[: len(text) // 2], text[len(text) // 2 :]])
        known = [
            piece for half in halves for piece in half if piece < rows and piece not in (token, tokenizer.unk_token_id)
        ]
        return known if len(text) > 1 else []

    return {token: pieces(token) for token in ids}


def padding_token(tokenizer: Any, config: Any) -> str | None:
    """The one that the model's configuration names, if that is a special token; else EOS."""
    named = config and tokenizer.added_tokens_decoder.get(getattr(config.get_text_config(), "pad_token_id", None))
    return named.content if named and named.special else tokenizer.eos_token
