"""Documents as examples for a causal model. Every token of one is predicted exactly once, and so is its end."""

from typing import Any

from tuneline.data.encoding.store import Encoded
from tuneline.data.encoding.text import frame, tokenize
from tuneline.data.example import Example
from tuneline.data.formats.rows import Row
from tuneline.errors import UserError


def document_text(row: Row, tokenizer: Any) -> str:
    """Without the BOS and EOS that it is about to get."""
    return row["text"].removeprefix(tokenizer.bos_token or "").removesuffix(tokenizer.eos_token)


def encode_documents(rows: list[Row], tokenizer: Any, max_length: int) -> list[Encoded]:
    """In blocks of about equal length. Each starts with the model's BOS, and with the token before its own first one.

    Where the tokenizer adds no BOS, a document starts as it did in pretraining: after another one's EOS.
    """
    if tokenizer.eos_token_id is None:
        raise UserError("the tokenizer has no end-of-text token to put after a document")
    bos, encoded = frame(tokenizer)[0], []
    for text in tokenize(tokenizer, [document_text(row, tokenizer) for row in rows]):
        ids, blocks = [*text, tokenizer.eos_token_id], []
        count = -(-len(ids) // (max_length - len(bos) - 1))
        for start, end in ((len(ids) * at // count, len(ids) * (at + 1) // count) for at in range(count)):
            context = [*bos, ids[start - 1]] if start else bos or [tokenizer.eos_token_id]
            blocks.append(Example.path(context + ids[start:end], [0] * len(context) + [1] * (end - start)))
        encoded.append(Encoded(blocks))
    return encoded
