"""The generator, packed and padded, against stock `generate` and plain forward passes."""

import random
from collections import Counter

import pytest
import torch

from tuneline.engine.generation.generator import Generator
from tuneline.engine.generation.sampling import Request, SamplingParams
from tuneline.engine.packing.model import PackedModel
from tuneline.models.load import load_for_inference
from tuneline.models.locate import locate_model

BOTH = pytest.mark.parametrize("packed", [True, False], ids=["packed", "padded"])


def generator_of(folder, packed, head="causal"):
    model = load_for_inference(locate_model(folder), head, "fp32")
    return Generator(model, "fp32", PackedModel(model, head) if packed else None)


def tokens(results):
    return [[completion.token_ids for completion in group] for group in results]


def stock(model, prompt, **options):
    output = model.generate(torch.tensor([prompt], device=model.device), **options)[0].tolist()
    return output[1 if model.config.is_encoder_decoder else len(prompt) :]


@BOTH
@pytest.mark.parametrize(("family", "head"), [("gpt2", None), ("mistral", None), ("tuneline", "causal")])
@pytest.mark.parametrize("seed", range(2))
def test_greedy_equals_generate_while_rows_end_at_different_times(tiny, packed, family, head, seed):
    generator, draw = generator_of(tiny(family, head), packed), random.Random(seed)
    prompts = [draw.choices(range(5, 700), k=length) for length in (1, 2, 9, 60, 61, 90, 96)]
    requests, stops = [Request(ids, None, draw.randint(10, 20)) for ids in prompts], draw.sample(range(5, 700), 60)
    results = [only for (only,) in generator.generate_batch(requests, SamplingParams(1, stop_token_ids=stops))]
    for request, result in zip(requests[:-1], results, strict=False):
        limit = min(request.max_new_tokens, 96 - len(request.prompt_ids))
        assert result.token_ids == stock(generator.model, request.prompt_ids, max_new_tokens=limit, eos_token_id=stops)
        assert (result.finish_reason == "stop") == (result.token_ids[-1] in stops)
    assert results[-1].token_ids == [] and len({len(result.token_ids) for result in results}) > 2


@pytest.mark.parametrize("settings", [{"temperature": 1.3}, {"top_k": 20}, {"top_p": 0.5, "temperature": 0.7}])
def test_a_requests_samples_depend_on_nothing_but_its_seed(tiny, settings):
    requests = [Request(list(range(5, 6 + 3 * number)), seed=number % 3) for number in range(6)]
    params = SamplingParams(12, n=3, stop_token_ids=range(5, 60), **settings)
    generator, state = generator_of(tiny("mistral"), True), torch.get_rng_state()
    together = tokens(generator.generate_batch(requests, params))
    assert together == [tokens(generator.generate_batch([request], params))[0] for request in requests]
    assert together == tokens(Generator(generator.model, "fp32").generate_batch(requests, params))
    assert all(len(set(map(tuple, group))) == 3 for group in together) and torch.equal(torch.get_rng_state(), state)


@BOTH
def test_logprobs_are_those_of_a_plain_forward_pass(tiny, packed):
    generator, prompts = generator_of(tiny("llama"), packed), [[5, 6, 7], [9] * 20]
    params = SamplingParams(8, temperature=0.8, top_k=5, n=2, logprobs=True)
    for prompt, group in zip(prompts, generator.generate_batch(list(map(Request, prompts)), params), strict=True):
        for completion in group:
            ids = torch.tensor([prompt + completion.token_ids], device=generator.model.device)
            expected = (generator.model(ids).logits[0, len(prompt) - 1 : -1] / 0.8).log_softmax(-1)
            assert completion.logprobs == pytest.approx(expected[range(8), completion.token_ids].tolist(), abs=1e-5)


def test_n_completions_come_from_one_prefill(tiny):
    generator, fed = generator_of(tiny("llama"), True), []
    generator.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: fed.append(ids[0].numel()))
    generator.generate_batch([Request([5] * 30), Request([6] * 20)], SamplingParams(3, 1.0, n=8))
    assert fed == [50, 16, 16]


def test_samples_follow_the_models_distribution(tiny):
    generator = generator_of(tiny("llama"), True)
    (group,) = generator.generate_batch([Request([5, 6], 0)], SamplingParams(1, 0.3, top_k=4, n=4000))
    logits, ids = generator.model(torch.tensor([[5, 6]], device=generator.model.device)).logits[0, -1].topk(4)
    counts = Counter(completion.token_ids[0] for completion in group)
    assert [counts[token] / 4000 for token in ids.tolist()] == pytest.approx(
        (logits / 0.3).softmax(0).tolist(), abs=0.025
    )


@BOTH
@pytest.mark.parametrize("name", ["suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias"])
def test_a_checkpoints_constraints_hold_for_every_prompt_and_its_penalties_for_none(tiny, packed, name):
    generator, prompts = generator_of(tiny("gpt2"), packed), [[5 + number] * (number + 2) for number in range(5)]
    free = [stock(generator.model, prompt, max_new_tokens=6) for prompt in prompts]
    constraints = {"bad_words_ids": [ids[:2] for ids in free], "sequence_bias": [[ids[:1], -50.0] for ids in free]}
    setattr(generator.model.generation_config, name, constraints.get(name, [ids[0] for ids in free]))
    expected = [[stock(generator.model, prompt, max_new_tokens=6)] for prompt in prompts]
    assert all(constrained != ids for (constrained,), ids in zip(expected, free, strict=True))
    generator.model.generation_config.update(do_sample=True, repetition_penalty=9.0, min_new_tokens=5, num_beams=3)
    params = SamplingParams(6, stop_token_ids=[2])
    assert tokens(generator.generate_batch(list(map(Request, prompts)), params)) == expected


@pytest.mark.parametrize("beams", [1, 3])
def test_a_translators_forced_first_token_comes_first(tiny, beams):
    generator, sources = generator_of(tiny("t5"), False, "seq2seq"), [[5, 6, 7, 2], [9, 2]]
    generator.model.generation_config.forced_bos_token_id = 77
    results = generator.generate_batch(list(map(Request, sources)), SamplingParams(5, beams=beams, stop_token_ids=[2]))
    assert tokens(results) == [[stock(generator.model, ids, max_new_tokens=5, num_beams=beams)] for ids in sources]
    assert results[0][0].token_ids[0] == 77
