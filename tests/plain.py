"""The independent answer for any causal model: its own eager forward pass, one example at a time, and SGD by hand."""

import copy

import pytest
import torch
from torch.nn.functional import logsigmoid
from torch.nn.utils.rnn import pad_sequence
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from support import SGD, assert_same_update, trained_weights
from tuneline.engine.generation.generator import Generator
from tuneline.engine.generation.sampling import Request, SamplingParams
from tuneline.engine.training.train import Training


def eager_copy(model):
    plain = copy.deepcopy(model).eval()
    plain.set_attn_implementation("eager")
    return plain


def _forward(model, paths, **options):
    ids = pad_sequence([torch.tensor(path.input_ids).long() for path in paths], batch_first=True).to(model.device)
    mask = pad_sequence([torch.ones(len(path.input_ids)).long() for path in paths], batch_first=True).to(model.device)
    return ids, model(input_ids=ids, attention_mask=mask, use_cache=False, **options)


def completion_log_probs(model, example):
    paths = example.paths()
    ids, output = _forward(model, paths)
    log_probs = output.logits[:, :-1].float().log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0].cpu()
    return [row[: len(path.weights) - 1][path.weights[1:] != 0] for row, path in zip(log_probs, paths, strict=True)]


def _router_loss(model, examples):
    """By TRL's rule."""
    config = model.config.get_text_config()
    if not (hasattr(config, "output_router_logits") and getattr(config, "router_aux_loss_coef", 0)):
        return 0
    paths = [path for example in examples for path in example.paths()]
    ids, output = _forward(model, paths, output_router_logits=True)
    if not getattr(output, "router_logits", None):
        return 0
    if (loss := getattr(output, "aux_loss", None)) is None:  # Llama 4 gives only the logits
        mask = torch.arange(ids.shape[1]) < torch.tensor([[len(path.input_ids)] for path in paths])
        logits = output.router_logits
        loss = load_balancing_loss_func(logits, logits[0].shape[-1], config.num_experts_per_tok, mask.to(ids.device))
    return config.router_aux_loss_coef * loss


def _sft_loss(model, _, examples):
    return -torch.cat([part for example in examples for part in completion_log_probs(model, example)]).mean()


def _dpo_loss(model, start, examples):
    def margins(of):
        pairs = (completion_log_probs(of, example) for example in examples)
        return torch.stack([chosen.sum() - rejected.sum() for chosen, rejected in pairs])

    with torch.no_grad():
        reference = margins(start)
    chosen = torch.cat([completion_log_probs(model, example)[0] for example in examples])
    return -logsigmoid(0.1 * (margins(model) - reference)).mean() - chosen.mean()


def train_plainly(training):
    start, model, losses = eager_copy(training.scorer.model), eager_copy(training.scorer.model), []
    optimizer = torch.optim.SGD(model.parameters(), SGD["learning_rate"])
    for number in range(training.source.total):
        examples = list(training.source.step(number).values())
        loss = {"sft": _sft_loss, "dpo": _dpo_loss}[training.spec.kind](model, start, examples)
        loss = loss + _router_loss(model, examples)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return model, losses


def check_each_training(patch):
    """Makes every stage compare its losses and updates with the plain ones. Gives the list of the stages' scorers."""
    scorers, run = [], Training.run

    def checking(training):
        first, (plain, losses) = trained_weights(training.scorer.model), train_plainly(training)
        result = run(training)
        assert [entry["loss"] for entry in result.report["history"]] == pytest.approx(losses, abs=1e-4)
        # Gemma 4 does not scale its attention scores, and its plain update in fp32 is itself 1.3e-4 from that in fp64.
        tolerance = 4e-4 if plain.config.model_type.startswith("gemma4") else 1e-4
        assert_same_update(first, trained_weights(result.model), trained_weights(plain), tolerance)
        scorers.append(training.scorer)
        return result

    patch.setattr(Training, "run", checking)
    return scorers


def assert_decodes_as_alone(scorer, lengths=(3, 12, 12, 6)):
    prompts = [list(range(10 * length + row, 11 * length + row)) for row, length in enumerate(lengths)]
    generator = Generator(scorer.model, "fp32", scorer.packed)
    together = generator.generate_batch(list(map(Request, prompts)), SamplingParams(5))
    for prompt, (completion,) in zip(prompts, together, strict=True):
        assert generator.generate_batch([Request(prompt)], SamplingParams(5))[0][0].token_ids == completion.token_ids
    return prompts, [completion.token_ids for (completion,) in together]
