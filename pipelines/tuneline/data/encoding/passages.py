"""Texts as examples for encoders and translators. Training and `predict` both come through here."""

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from tuneline.data.encoding.languages import target_language_setting
from tuneline.data.encoding.store import Encoded
from tuneline.data.encoding.text import frame, prepare, segments_words, spelled, tokenize
from tuneline.data.example import Example
from tuneline.data.formats.cells import Dropped
from tuneline.data.formats.rows import Row
from tuneline.errors import UserError, blame


def encode_texts(
    rows: list[Row], tokenizer: Any, max_length: int, label_ids: Mapping[str, int] | None = None
) -> list[Encoded]:
    """Single texts or pairs, cut at the end as the stock tokenizer cuts them. The first token carries the label."""
    texts = [
        (prepare(row["text"], tokenizer), prepare(row["text_pair"], tokenizer))
        if "text_pair" in row
        else prepare(row["text"], tokenizer)
        for row in rows
    ]
    before, after = frame(tokenizer)
    singles = iter(tokenize(tokenizer, [text for text in texts if isinstance(text, str)]))
    room = max_length - len(before) - len(after)
    encoded = []
    for row, text in zip(rows, texts, strict=True):
        labels = [label_ids[row["label"]] if label_ids else 0]
        if isinstance(text, str):
            ids = next(singles)
            ids, types, lost = before + ids[:room] + after, [], max(0, len(ids) - room)
        else:
            pair = tokenizer(*text, truncation=True, max_length=max_length)
            ids, types = pair["input_ids"], pair.get("token_type_ids", [])
            lost = len(tokenizer(*text, verbose=False)["input_ids"]) - len(ids) if len(ids) == max_length else 0
        ids = ids or [tokenizer.unk_token_id or 0]
        example = Example.path(ids, np.arange(len(ids)) == 0, labels=labels, token_type_ids=np.array(types, np.int32))
        encoded.append(Encoded([example], lost))
    return encoded


def _framed(ids: list[int], weights: list[int], before: list[int], after: list[int], **extras: Any) -> Example:
    return Example.path(before + ids + after, [0] * len(before) + weights + [0] * len(after), **extras)


def encode_blocks(rows: list[Row], tokenizer: Any, max_length: int) -> list[Encoded | Dropped]:
    """Each text in as many blocks of about equal length as it takes. The weights mark what may be masked."""
    before, after = frame(tokenizer)
    room = max_length - len(before) - len(after)
    encoded: list[Encoded | Dropped] = []
    for ids in tokenize(tokenizer, [prepare(row["text"], tokenizer) for row in rows]):
        count = -(-len(ids) // room)
        blocks = [ids[len(ids) * at // count : len(ids) * (at + 1) // count] for at in range(count)]
        examples = [_framed(block, [1] * len(block), before, after) for block in blocks]
        encoded.append(Encoded(examples) if examples else Dropped("empty text"))
    return encoded


def encode_words(
    rows: list[Row], tokenizer: Any, max_length: int, label_ids: Mapping[str, int] | None = None
) -> list[Encoded]:
    """Each word's label on its first token. A long row is split between words, so that no word is lost."""
    before, after = frame(tokenizer)
    room = max_length - len(before) - len(after)
    joiner = "_" if segments_words(tokenizer) else " "
    # Word by word, because slow tokenizers such as PhoBERT's cannot say which word a token came from.
    spaced = [
        [" " * (at > 0) + spelled(word, tokenizer).replace(" ", joiner) for at, word in enumerate(row["tokens"])]
        for row in rows
    ]
    distinct = list({word for words in spaced for word in words})
    with blame("the tokenizer has no token for a word, and no unknown token", Exception):
        pieces = dict(zip(distinct, tokenize(tokenizer, distinct), strict=True))
    encoded = []
    for row, words in zip(rows, spaced, strict=True):
        windows: list[tuple[list[int], list[int], list[int]]] = [([], [], [])]
        for at, word in enumerate(words):
            piece = pieces[word][:room] or [tokenizer.unk_token_id or 0]
            if len(windows[-1][0]) + len(piece) > room:
                windows.append(([], [], []))
            ids, weights, labels = windows[-1]
            ids += piece
            weights += [1] + [0] * (len(piece) - 1)
            labels.append(label_ids[row["tags"][at]] if label_ids else 0)
        examples = [_framed(ids, weights, before, after, labels=labels) for ids, weights, labels in windows]
        encoded.append(Encoded(examples))
    return encoded


def encode_sources(texts: Sequence[str], tokenizer: Any, max_length: int) -> list[Encoded]:
    prefix = tokenizer.init_kwargs.get("source_prefix", "")
    return encode_texts([{"text": prefix + text} for text in texts], tokenizer, max_length)


def encode_translations(
    rows: list[Row], tokenizer: Any, max_length: int, target_length: int, own_start: bool
) -> list[Encoded]:
    """`own_start`: the decoder starts from the tokenizer's BOS, which the target then need not repeat."""
    if tokenizer.eos_token_id is None and tokenizer.sep_token_id is None:
        raise UserError("the tokenizer has no end-of-text token, so a translation could never stop")
    end = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    sources = encode_sources([row["source_text"] for row in rows], tokenizer, max_length)
    texts = [row["target_text"] for row in rows]
    targets = tokenizer(text_target=texts, add_special_tokens=not own_start, verbose=False)["input_ids"]
    if "decoder_start_token_id" in target_language_setting(tokenizer):  # which follows the end token here
        targets = [target[:-1] for target in targets]
    encoded = []
    for source, target in zip(sources, targets, strict=True):
        target = target if target[-1:] == [end] else [*target, end]
        example = Example.path(target[:target_length], 1, source_ids=source.examples[0].input_ids)
        encoded.append(Encoded([example], source.lost_tokens + max(0, len(target) - target_length)))
    return encoded


def regroup(items: Sequence[Any], encoded: Sequence[Encoded]) -> list[list[Any]]:
    """One item for each example, gathered into a list for each row."""
    remaining = iter(items)
    return [list(islice(remaining, len(row.examples))) for row in encoded]
