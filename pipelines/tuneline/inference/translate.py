"""Translating and summarizing, for `predict` and for a stage's scores alike."""

from collections.abc import Sequence
from typing import Any

from tuneline.data.encoding.languages import target_language_setting
from tuneline.engine.generation.generator import Generator, stop_ids_of
from tuneline.engine.generation.sampling import Request, SamplingParams

TARGET_LENGTH = "max_target_length"  # among a summarizer's tokenizer's settings


def translate(model: Any, tokenizer: Any, sources: Sequence[Any], precision: str, beams: int = 1) -> list[str]:
    """A translation may be about three times as long as its source. Limits come in steps, so that batches are large."""
    limits = [tokenizer.init_kwargs.get(TARGET_LENGTH) or 3 * -(-len(source) // 8) * 8 + 8 for source in sources]
    requests = [Request(source, max_new_tokens=limit) for source, limit in zip(sources, limits, strict=True)]
    params = SamplingParams(max(limits), beams=beams, stop_token_ids=stop_ids_of(model, tokenizer.eos_token_id))
    results = Generator(model, precision).generate_batch(requests, params)
    language = target_language_setting(tokenizer).values()  # M2M100's tokenizer may not count it as special
    outputs = [[token for token in only.token_ids if token not in language] for (only,) in results]
    return [tokenizer.decode(ids, skip_special_tokens=True).strip() for ids in outputs]
