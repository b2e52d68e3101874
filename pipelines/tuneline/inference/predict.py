"""Labels, tags, filled masks and translations, for as many texts as there are, in their order."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tuneline.data.encoding import passages
from tuneline.data.encoding.languages import takes_languages
from tuneline.data.encoding.store import Encoded, chunks
from tuneline.data.encoding.text import prepare
from tuneline.data.example import Example
from tuneline.data.formats.rows import Row, texts_in
from tuneline.devices.device import current_device
from tuneline.errors import UserError
from tuneline.inference.inputs import Texts, read_inputs
from tuneline.inference.scorers import Scorers
from tuneline.inference.translate import translate
from tuneline.models.describe import Head, head_of, load_config, load_tokenizer, model_labels, trained_max_length
from tuneline.models.load import load_for_inference
from tuneline.models.locate import locate_model

_CANDIDATES = 5
_WORD = re.compile(r"\w+(?:[-'’.,]\w+)*|[^\w\s]")


def predict(
    model: str | Path,
    texts: Texts = (),
    input: str | Path | None = None,
    column: str | None = None,
    beams: int = 1,
    precision: str = "auto",
    trust_remote_code: bool = False,
) -> Iterator[dict[str, Any]]:
    """For each text, or each row of the file `input`, a dict with the answer under `prediction`; None if it is blank.

    A classifier also takes `(text, text_pair)` tuples. `beams` is for translation.
    """
    model_ref = locate_model(model, trust_remote_code=trust_remote_code)
    head = head_of(model_ref)
    if head not in _TASKS:
        instead = "generate" if head == "causal" else "embed"
        raise UserError(f"{model} has no head that predicts; try `tuneline {instead}`")
    if beams != 1 and (head != "seq2seq" or beams < 1):
        raise UserError("--beams is for translation, and at least 1")
    roles, answer = _TASKS[head]
    rows = read_inputs(texts, input, column, roles, model_ref.metadata.get("columns"))
    tokenizer, precision = (
        load_tokenizer(model_ref),
        current_device().resolve_precision(precision, load_config(model_ref)),
    )
    loaded = load_for_inference(model_ref, head, precision)
    if takes_languages(tokenizer) and not (model_ref.metadata or loaded.generation_config.forced_bos_token_id):
        raise UserError(f"{model} does not say which languages to translate; a `translation` stage saves them with it")
    max_length = trained_max_length(model_ref, loaded.config, tokenizer)
    predictor = _Predictor(loaded, tokenizer, head, precision, max_length, beams)

    def stream() -> Iterator[dict[str, Any]]:
        for chunk in chunks(rows, lambda row: sum(map(len, texts_in(row)))):
            filled = [any(map(str.strip, texts_in(row))) for row in chunk]
            answers = iter(answer(predictor, list(compress(chunk, filled))) if any(filled) else ())
            for row, has_text in zip(chunk, filled, strict=True):
                yield row | (next(answers) if has_text else {"prediction": None})

    return stream()


@dataclass(frozen=True)
class _Predictor:
    model: Any
    tokenizer: Any
    head: Head
    precision: str
    max_length: int
    beams: int

    @cached_property
    def scorers(self) -> Scorers:
        return Scorers(self.model, self.head, self.precision)

    def top(self, encoded: list[Encoded], count: int = 1) -> list[np.ndarray]:
        """For each row [positions, 2, count]: the best outputs' probabilities and numbers."""
        examples = [example for row in encoded for example in row.examples]
        outputs = self.scorers.suited_to(len(examples)).outputs(
            examples, lambda logits, _: torch.stack(self._probabilities(logits).topk(count), dim=1)
        )
        return [np.concatenate(parts) for parts in passages.regroup(outputs, encoded)]

    def _probabilities(self, logits: torch.Tensor) -> torch.Tensor:
        if self.model.config.problem_type == "regression":
            return logits
        independent = logits.shape[1] == 1 or self.model.config.problem_type == "multi_label_classification"
        return logits.sigmoid() if independent else logits.softmax(-1)

    @cached_property
    def labels(self) -> list[str]:
        return model_labels(self.model.config)


def _cut(row: Encoded) -> dict[str, bool]:
    return {"truncated": True} if row.truncated else {}


def _label(predictor: _Predictor, rows: list[Row]) -> list[Row]:
    encoded = passages.encode_texts(rows, predictor.tokenizer, predictor.max_length)
    return [
        {"prediction": predictor.labels[int(best[0, 1, 0])], "score": round(float(best[0, 0, 0]), 4)} | _cut(row)
        for row, best in zip(encoded, predictor.top(encoded), strict=True)
    ]


def _tags(predictor: _Predictor, rows: list[Row]) -> list[Row]:
    words = [{"tokens": row.get("tokens") or _WORD.findall(prepare(row["text"], predictor.tokenizer))} for row in rows]
    tops = predictor.top(passages.encode_words(words, predictor.tokenizer, predictor.max_length))
    return [
        row | {"prediction": [predictor.labels[int(tag)] for tag in best[:, 1, 0]]}
        for row, best in zip(words, tops, strict=True)
    ]


def _masks(predictor: _Predictor, rows: list[Row]) -> list[Row]:
    """Either usual spelling of the mask will do. With several masks, the answer is a list."""
    tokenizer = predictor.tokenizer
    # Not every tokenizer lets the mask take in the space before it, and training never shows a space on its own there.
    texts = [re.sub(r" ?(?:\[MASK\]|<mask>)", lambda _: tokenizer.mask_token, row["text"]) for row in rows]
    tokenized = passages.encode_texts([{"text": text} for text in texts], tokenizer, predictor.max_length)
    encoded = []
    for text, row in zip(texts, tokenized, strict=True):
        ids = row.examples[0].input_ids
        masked = ids == tokenizer.mask_token_id
        if not 0 < masked.sum() == text.count(tokenizer.mask_token):
            raise UserError(f"expected a [MASK] within the first {predictor.max_length} tokens of: {text[:80]}")
        encoded.append(Encoded([Example.path(ids, masked)], row.lost_tokens))
    answers = []
    for row, best in zip(encoded, predictor.top(encoded, _CANDIDATES), strict=True):
        options = [
            [[tokenizer.decode([int(token)]).strip(), round(float(score), 4)] for score, token in mask.T]
            for mask in best
        ]
        found: dict[str, list[Any]] = {"prediction": [mask[0][0] for mask in options], "candidates": options}
        answers.append({name: value[0] if len(value) == 1 else value for name, value in found.items()} | _cut(row))
    return answers


def _translations(predictor: _Predictor, rows: list[Row]) -> list[Row]:
    encoded = passages.encode_sources([row["text"] for row in rows], predictor.tokenizer, predictor.max_length)
    sources = [row.examples[0].input_ids for row in encoded]
    outputs = translate(predictor.model, predictor.tokenizer, sources, predictor.precision, predictor.beams)
    return [{"prediction": output} | _cut(row) for row, output in zip(encoded, outputs, strict=True)]


_TASKS: dict[Head, tuple[tuple[str, ...], Callable[[_Predictor, list[Row]], list[Row]]]] = {
    "sequence": (("text", "text_pair"), _label),
    "token": (("tokens", "text"), _tags),
    "masked": (("text",), _masks),
    "seq2seq": (("source_text", "text"), _translations),
}
