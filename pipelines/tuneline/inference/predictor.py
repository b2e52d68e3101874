"""Labels, numbers, tags, filled masks and translations, from a model that is loaded."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
import torch
from scipy.special import expit, softmax

from tuneline.data.encoding import passages
from tuneline.data.encoding.store import Encoded
from tuneline.data.encoding.text import prepare
from tuneline.data.example import Example
from tuneline.data.formats.rows import Row
from tuneline.errors import UserError
from tuneline.evaluation.entities import are_bio
from tuneline.inference.offsets import entities_in
from tuneline.inference.scorers import Scorers
from tuneline.inference.translate import translate
from tuneline.models.describe import Head, model_labels

_CANDIDATES = 5
_WORD = re.compile(r"\w+(?:[-'’.,]\w+)*|[^\w\s]")


@dataclass(frozen=True)
class Predictor:
    scorers: Scorers
    tokenizer: Any
    max_length: int
    calibration: dict[str, Any]  # from the validation rows of the stage that trained it
    beams: int = 1
    probabilities: bool = False

    def outputs(self, encoded: list[Encoded], reduce: Callable[[torch.Tensor], torch.Tensor]) -> list[np.ndarray]:
        """For each row, `reduce` of its logits [positions, outputs]."""
        examples = [example for row in encoded for example in row.examples]
        outputs = self.scorers.suited_to(len(examples)).outputs(examples, lambda logits, _: reduce(logits))
        return [np.concatenate(parts) for parts in passages.regroup(outputs, encoded)]

    def top(self, encoded: list[Encoded], count: int = 1) -> list[np.ndarray]:
        """For each row [positions, 2, count]: the best outputs' probabilities and numbers."""
        return self.outputs(encoded, lambda logits: torch.stack(logits.softmax(-1).topk(count), dim=1))

    @cached_property
    def labels(self) -> list[str]:
        return model_labels(self.scorers.model.config)


def problem_type(config: Any) -> str:
    """Where it is not stated, as transformers takes it when it trains."""
    return config.problem_type or ("regression" if config.num_labels == 1 else "single_label_classification")


def _cut(row: Encoded) -> dict[str, bool]:
    return {"truncated": True} if row.truncated else {}


def _label(predictor: Predictor, rows: list[Row]) -> list[Row]:
    encoded = passages.encode_texts(rows, predictor.tokenizer, predictor.max_length)
    logits = np.concatenate(predictor.outputs(encoded, lambda logits: logits))
    answer = _ANSWERS[problem_type(predictor.scorers.model.config)]
    return [found | _cut(row) for found, row in zip(answer(predictor, logits), encoded, strict=True)]


def _numbers(predictor: Predictor, logits: np.ndarray) -> Iterator[Row]:
    for outputs in logits:
        values = [float(f"{value:.7g}") for value in outputs]
        yield {"prediction": values[0] if len(values) == 1 else values}


def _one_label(predictor: Predictor, logits: np.ndarray) -> Iterator[Row]:
    """With `probabilities`, the score is calibrated as they are."""
    temperature = predictor.calibration.get("temperature", 1) if predictor.probabilities else 1
    for own in softmax(logits.astype(float) / temperature, axis=1):
        best = {"prediction": predictor.labels[own.argmax()], "score": round(float(own.max()), 4)}
        yield best | _probabilities(predictor, own)


def _several_labels(predictor: Predictor, logits: np.ndarray) -> Iterator[Row]:
    thresholds = [predictor.calibration.get("thresholds", {}).get(label, 0.5) for label in predictor.labels]
    for own in logits.astype(float):
        chosen = {"prediction": list(compress(predictor.labels, expit(own) >= thresholds))}
        yield chosen | _probabilities(predictor, expit(own / predictor.calibration.get("temperature", 1)))


def _probabilities(predictor: Predictor, own: np.ndarray) -> Row:
    by_label = dict(zip(predictor.labels, own.round(4).tolist(), strict=True)) if predictor.probabilities else None
    return {"probabilities": by_label} if by_label else {}


_ANSWERS = {
    "regression": _numbers,
    "single_label_classification": _one_label,
    "multi_label_classification": _several_labels,
}


def _tags(predictor: Predictor, rows: list[Row]) -> list[Row]:
    """The offsets of words that were given one by one are those that they have with a space between."""
    words = [{"tokens": row.get("tokens") or _WORD.findall(prepare(row["text"], predictor.tokenizer))} for row in rows]
    tops, answers = predictor.top(passages.encode_words(words, predictor.tokenizer, predictor.max_length)), []
    for row, own, best in zip(rows, words, tops, strict=True):
        tags = [predictor.labels[int(tag)] for tag in best[:, 1, 0]]
        answers.append(own | {"prediction": tags})
        if are_bio(predictor.labels):
            answers[-1]["entities"] = entities_in(row.get("text") or " ".join(own["tokens"]), own["tokens"], tags)
    return answers


def _masks(predictor: Predictor, rows: list[Row]) -> list[Row]:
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


def _translations(predictor: Predictor, rows: list[Row]) -> list[Row]:
    encoded = passages.encode_sources([row["text"] for row in rows], predictor.tokenizer, predictor.max_length)
    sources = [row.examples[0].input_ids for row in encoded]
    outputs = translate(
        predictor.scorers.model, predictor.tokenizer, sources, predictor.scorers.precision, predictor.beams
    )
    return [{"prediction": output} | _cut(row) for row, output in zip(encoded, outputs, strict=True)]


TASKS: dict[Head, tuple[tuple[str, ...], Callable[[Predictor, list[Row]], list[Row]]]] = {
    "sequence": (("text", "text_pair"), _label),
    "token": (("tokens", "text"), _tags),
    "masked": (("text",), _masks),
    "seq2seq": (("source_text", "document", "text"), _translations),
}
