"""Decoding on padded rows, through the model's own `generate`. That knows every architecture's cache."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from tuneline.devices.device import current_device
from tuneline.engine.generation.sampling import (
    CONSTRAINTS,
    Completion,
    Request,
    Sampler,
    SamplingParams,
    Watcher,
)
from tuneline.engine.padded import rectangle
from tuneline.engine.probing import FP32_TOLERANCE, MODEL_ERRORS, in_fp32, probe_tokens, relative_gap
from tuneline.models.describe import decoder_start_id
from tuneline.models.load import without_adapter
from tuneline.patching import patch_attr

_IGNORES_PADDING: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()


def decode_padded(model: Any, prompts: Sequence[Sequence[int]], sampler: Sampler) -> None:
    """The sampler chooses every token, and `generate` is shown scores that leave it no other choice."""

    def choose(ids: Tensor, logits: Tensor) -> Tensor:
        forced = torch.full_like(logits, -torch.inf)
        if rows := sampler.unfinished():
            forced[rows, sampler.advance(rows, logits[rows])] = 0
        return forced

    def finished(ids: Tensor, scores: Any, **_: Any) -> Tensor:
        return torch.tensor([sequence.finished for sequence in sampler.sequences], device=ids.device)

    repeated = [prompt for prompt in prompts for _ in range(sampler.params.n)]
    settings = {"max_new_tokens": max(sequence.limit for sequence in sampler.sequences)}
    _generate(model, repeated, sampler.params, settings, logits_processor=[choose], stopping_criteria=[finished])


def ignores_left_padding(model: Any) -> bool:
    """Some architectures count positions from the row's start, or let padding into their state."""
    if model not in _IGNORES_PADDING:  # an encoder's sources are padded on the right
        _IGNORES_PADDING[model] = model.config.is_encoder_decoder or _padding_changes_nothing(model)
    return _IGNORES_PADDING[model]


def _padding_changes_nothing(model: Any) -> bool:
    short, long = probe_tokens(model, (3,)).tolist(), probe_tokens(model, (7,), seed=1).tolist()

    def logits(prompts: list[list[int]]) -> Tensor:
        seen = []

        def repeat_first_token(ids: Tensor, scores: Tensor) -> Tensor:
            seen.append(scores[0].clone())
            return torch.full_like(scores, -torch.inf).index_fill_(1, ids.new_tensor(short[:1]), 0)

        _generate(model, prompts, SamplingParams(2), {"max_new_tokens": 2}, logits_processor=[repeat_first_token])
        return torch.stack(seen)

    try:
        with in_fp32(without_adapter(model)):
            return relative_gap(logits([short, long]), logits([short])) <= FP32_TOLERANCE
    except MODEL_ERRORS:
        return False


def beam_search(
    model: Any, requests: Sequence[Request], limit: int, params: SamplingParams, is_done: Watcher
) -> list[list[Completion]]:
    """With sampling, `generate` draws from the global generator, which is seeded for one request and put back."""
    stop_ids, prompts = list(params.stop_token_ids), [request.prompt_ids for request in requests]
    start = 1 if model.config.is_encoder_decoder else max(map(len, prompts))
    settings = {
        name: getattr(model.generation_config, name) for name in (*CONSTRAINTS, "length_penalty", "early_stopping")
    }
    settings |= {"max_new_tokens": limit, "num_beams": params.beams, "eos_token_id": stop_ids or None}

    def finished(ids: Tensor, scores: Any, **_: Any) -> Tensor:
        return torch.tensor(list(map(is_done, ids[:, start:].tolist())), device=ids.device)

    with (device := current_device()).fork_rng():
        if not params.greedy:
            (request,) = requests
            device.seed(int(np.random.SeedSequence(request.seed).generate_state(1)[0]))
            settings |= {"do_sample": True, "temperature": float(params.temperature or 1)}
            settings |= {"top_k": params.top_k or 0, "top_p": params.top_p or 1.0}
        output = _generate(model, prompts, params, settings, stopping_criteria=[finished])
    return [[_until_stop(tokens, stop_ids, is_done)] for tokens in output[:, start:].tolist()]


def _until_stop(tokens: list[int], stop_ids: Sequence[int], is_done: Watcher) -> Completion:
    for length, token in enumerate(tokens, 1):
        if token in stop_ids or is_done(tokens[:length]):
            return Completion(tokens[:length], finish_reason="stop")
    return Completion(tokens)


def _generate(
    model: Any, prompts: Sequence[Sequence[int]], params: SamplingParams, settings: dict[str, Any], **hooks: Any
) -> Tensor:
    """`generate` with these `settings` alone. Those left unset it would take from the checkpoint's."""
    left, pad = not model.config.is_encoder_decoder, next(iter(params.stop_token_ids), 0)
    ids = rectangle(prompts, pad, left).to(model.device)
    mask = rectangle([np.ones(len(prompt)) for prompt in prompts], 0, left).to(model.device)
    special = {"decoder_start_token_id": decoder_start_id(model), "bos_token_id": model.generation_config.bos_token_id}
    use_cache = model.config.model_type != "rwkv"  # its cached step mixes a batch's rows
    config = GenerationConfig(pad_token_id=pad, use_cache=use_cache, **special, **settings)
    with patch_attr(without_adapter(model), "generation_config", config):
        return model.generate(input_ids=ids, attention_mask=mask, synced_gpus=False, **hooks)
