"""Generating for many prompts at once. A prompt's result does not depend on its batch mates."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from tuneline.engine.forward import PackedModel
from tuneline.engine.frozen import inferring
from tuneline.engine.greedy import continue_greedily
from tuneline.engine.padded import rectangle
from tuneline.engine.scorer import in_batches
from tuneline.engine.steps import split, split_padded
from tuneline.models.describe import context_length

_BATCH_TOKENS = 16_384
# A checkpoint's own generation settings may sample or penalise, and then "greedy" would not be.
GREEDY: dict[str, Any] = {
    "do_sample": False,
    "num_beams": 1,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
}


def room_after(config: Any, prompt_length: int, wanted: int) -> int:
    """How many of the `wanted` new tokens the model has positions for."""
    used = 1 if config.is_encoder_decoder else prompt_length
    return min(wanted, (context_length(config) or used + wanted) - used)


def continue_all(
    model: Any,
    prompts: Sequence[Sequence[int]],
    limits: Sequence[int],
    stop_ids: Sequence[int],
    precision: str,
    is_done: Callable[[list[int]], bool] | None = None,
    packed: PackedModel | None = None,
    **options: Any,
) -> list[list[int]]:
    """For each prompt, at most its limit of new tokens, up to and including the first stop token.

    `is_done` can end a row sooner, given its new tokens. With `packed` decoding is greedy, and takes no `options`.
    """
    limits = [room_after(model.config, len(prompt), limit) for prompt, limit in zip(prompts, limits, strict=True)]

    def has_ended(new: list[int]) -> bool:
        return new[-1] in stop_ids or bool(is_done and is_done(new))

    def run(batch: list[int]) -> list[list[int]]:
        chosen = [prompts[index] for index in batch]
        if packed:
            return continue_greedily(packed, chosen, [limits[index] for index in batch], has_ended)
        return _generate(model, chosen, limits[batch[0]], stop_ids, is_done, options)

    sizes = [(len(prompt) + limit) * options.get("num_beams", 1) for prompt, limit in zip(prompts, limits, strict=True)]
    order = sorted(range(len(prompts)), key=lambda index: (-limits[index], -sizes[index]))
    if packed:
        batches = split(order, sizes, _BATCH_TOKENS)
    else:
        alike = groupby(order, limits.__getitem__)
        batches = [batch for _, same in alike for batch in split_padded(list(same), sizes, _BATCH_TOKENS)]
    with inferring(model, precision):
        return in_batches(batches, run, "generating")


def _generate(
    model: Any,
    prompts: Sequence[Sequence[int]],
    limit: int,
    stop_ids: Sequence[int],
    is_done: Callable[[list[int]], bool] | None,
    options: dict[str, Any],
) -> list[list[int]]:
    """One padded batch, through the model's own `generate`."""
    if limit <= 0:
        return [[] for _ in prompts]
    continues, pad = not model.config.is_encoder_decoder, stop_ids[0] if stop_ids else 0
    ids = rectangle(prompts, pad, left=continues).to(model.device)
    mask = rectangle([np.ones(len(prompt)) for prompt in prompts], 0, left=continues).to(model.device)
    start = ids.shape[1] if continues else 1
    settings = GREEDY | {"max_new_tokens": limit, "eos_token_id": list(stop_ids) or None, "pad_token_id": pad}
    if is_done:
        settings["stopping_criteria"] = [
            lambda rows, *_, **__: rows.new_tensor(list(map(is_done, rows[:, start:].tolist()))).bool()
        ]
    output = model.generate(input_ids=ids, attention_mask=mask, use_cache=True, **settings | options)
    return [_until_stop(row, stop_ids) for row in output[:, start:].tolist()]


def _until_stop(tokens: list[int], stop_ids: Sequence[int]) -> list[int]:
    return tokens[: next((at + 1 for at, token in enumerate(tokens) if token in stop_ids), None)]


def stop_ids_of(model: Any, *others: int | None) -> list[int]:
    own = model.generation_config.eos_token_id
    return list(
        dict.fromkeys(token for token in (*others, *(own if isinstance(own, list) else [own])) if token is not None)
    )


def translate(
    model: Any, tokenizer: Any, sources: Sequence[Sequence[int]], precision: str, beams: int = 1
) -> list[str]:
    """A translation may be about three times as long as its source. Limits come in steps, so that batches are large."""
    limits = [3 * -(-len(source) // 8) * 8 + 8 for source in sources]
    outputs = continue_all(
        model, sources, limits, stop_ids_of(model, tokenizer.eos_token_id), precision, num_beams=beams
    )
    return [tokenizer.decode(ids, skip_special_tokens=True).strip() for ids in outputs]
