"""One vector for each text."""

from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tuneline.data.encoding.passages import encode_texts
from tuneline.data.example import Example
from tuneline.data.formats import cells
from tuneline.data.formats.rows import Row
from tuneline.devices.device import current_device
from tuneline.errors import UserError, unknown
from tuneline.inference.inputs import Texts, read_inputs
from tuneline.inference.loaded import kept
from tuneline.inference.scorers import Scorers
from tuneline.models.describe import head_of, load_config, load_tokenizer, trained_max_length
from tuneline.models.load import place
from tuneline.models.locate import ModelRef, locate_model
from tuneline.models.merge import load_merged

Embedder = Callable[[list[Row]], Any]
_TEXTS_AT_ONCE, _MOST_COMPARED = 256, 10_000
_POOLINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "cls": lambda vectors: vectors[0],
    "mean": lambda vectors: vectors.mean(0),
    "max": lambda vectors: vectors.max(0),
    "last": lambda vectors: vectors[-1],
}
_SENTENCE_POOLINGS = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max", "lasttoken": "last"}


def embed(
    model: str | Path,
    texts: Texts = (),
    input: Any = None,
    column: str | None = None,
    similarity: bool = False,
    pooling: str | None = None,
    precision: str = "fp32",
    trust_remote_code: bool = False,
) -> Any:
    """An iterator of `{"text", "embedding"}` in input order; with `similarity`, the matrix of their cosines.

    `pooling` is `cls`, `mean`, `max` or `last`. By default it is the model's own.
    """
    if pooling is not None and pooling not in _POOLINGS:
        raise UserError(unknown("pooling", pooling, _POOLINGS))
    rows: Iterator[Row] = (each.row for each in read_inputs(texts, input, column))
    if similarity:
        listed = list(islice(rows, _MOST_COMPARED + 1))
        if not 0 < len(listed) <= _MOST_COMPARED:
            raise UserError(f"a similarity matrix takes 1 to {_MOST_COMPARED:,} texts")
        rows = iter(listed)
    model_ref = locate_model(model, trust_remote_code=trust_remote_code)
    precision = current_device().resolve_precision(precision, load_config(model_ref))
    embedder = kept(model_ref, ("embed", pooling, precision), lambda: _embedder(model_ref, pooling, precision))

    def stream() -> Iterator[dict[str, Any]]:
        while chunk := list(islice(rows, _TEXTS_AT_ONCE)):
            yield from (row | {"embedding": vector} for row, vector in zip(chunk, embedder(chunk), strict=True))

    if not similarity:
        return stream()
    directions = _unit(np.stack([row["embedding"] for row in stream()]).astype(float))
    return (directions @ directions.T).round(4)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12)


def _embedder(model_ref: ModelRef, pooling: str | None, precision: str) -> tuple[Embedder, Any]:
    modules = {module["type"].rpartition(".")[2]: module["path"] for module in model_ref.read("modules.json") or []}
    settings = (modules and model_ref.read("sentence_bert_config.json")) or {}
    config = load_config(model_ref)
    if pooling is None and modules:
        pooling = _sentence_pooling(model_ref, modules)
        if pooling is None or config.is_encoder_decoder or settings.get("do_lower_case"):
            return _sentence_transformer(model_ref)
    if config.is_encoder_decoder and config.model_type != "tuneline":
        raise UserError(f"{model_ref.name} is an encoder-decoder, which has no vector for a text")

    tokenizer, head = load_tokenizer(model_ref), head_of(model_ref)
    max_length = settings.get("max_seq_length") or trained_max_length(model_ref, config, tokenizer)
    if pooling is None and config.model_type == "tuneline" and head == "sequence":
        learned = load_merged(model_ref, "sequence", torch.float32).classifier.requires_grad_(False)
        pool = lambda vectors: learned.pool(torch.from_numpy(vectors)[None])[0].numpy()  # noqa: E731
    else:
        pool = _POOLINGS[
            pooling or ("last" if head == "causal" else "mean" if config.model_type == "tuneline" else "cls")
        ]
    scorers = Scorers(place(load_merged(model_ref, "bare", torch.float32)).requires_grad_(False), "bare", precision)

    def vectors_of(rows: list[Row]) -> np.ndarray:
        sequences = [row.examples[0].input_ids for row in encode_texts(rows, tokenizer, max_length)]
        examples = [Example.path(ids, 1) for ids in sequences]
        outputs = scorers.suited_to(len(examples)).outputs(examples, lambda vectors, _: vectors)
        pooled = np.stack(list(map(pool, outputs)))
        return _unit(pooled) if "Normalize" in modules else pooled

    return vectors_of, scorers.model


def _sentence_pooling(model_ref: ModelRef, modules: dict[str, str]) -> str | None:
    """The pooling of a sentence-transformers model, if that and normalising are all that it adds."""
    if (
        "Pooling" not in modules
        or modules.keys() - {"Transformer", "Pooling", "Normalize"}
        or modules.get("Transformer")
    ):
        return None
    if (model_ref.read("config_sentence_transformers.json") or {}).get("default_prompt_name"):
        return None
    settings = model_ref.read(f"{modules['Pooling']}/config.json") or {}
    modes = [
        name.removeprefix("pooling_mode_") for name, on in settings.items() if name.startswith("pooling_mode_") and on
    ]
    mode = str(settings.get("pooling_mode") or "+".join(modes))
    return mode if mode in _POOLINGS else _SENTENCE_POOLINGS.get(mode)


def _sentence_transformer(model_ref: ModelRef) -> tuple[Embedder, Any]:
    try:
        from sentence_transformers import SentenceTransformer
    except ImportError:
        raise UserError(
            f"{model_ref.name} has layers after its pooling: run `pip install sentence-transformers`"
        ) from None
    model = SentenceTransformer(model_ref.name, device=str(current_device().torch_device), **model_ref.options)
    return lambda rows: model.encode([cells.text(row["text"]) for row in rows]), model
