"""A tree of tokens gives what its paths give alone."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
import transformers

from support import SGD, assert_same_update, fit, make_stage, quick, trained_weights, training_of
from tuneline import UserError
from tuneline.data.encoding import store
from tuneline.data.example import Example, Node
from tuneline.devices.device import current_device
from tuneline.engine.layout import Layout
from tuneline.engine.packing.batch import Rounding, pack
from tuneline.engine.packing.model import PackedModel
from tuneline.engine.scorer import Scorer
from tuneline.engine.training.memory import set_activation_checkpointing
from tuneline.objectives.base import Needs, Objective
from tuneline.objectives.cross_entropy import CrossEntropy
from tuneline.objectives.dpo import Preference


def random_nodes(random):
    """Any forest, in depth-first order, with weights of 0, 1 or a fraction."""
    nodes, ancestors = [], [-1]
    for number in range(random.integers(1, 9)):
        depth = random.integers(min(number, random.random() > 0.1), len(ancestors))
        ids = random.integers(5, 700, random.integers(1, 11))
        weights = random.choice([0, 1, 0.3, -2], len(ids))
        weights[0] *= depth > 0
        nodes.append(Node(ids, weights, ancestors[depth]))
        ancestors = [*ancestors[: depth + 1], number]
    return nodes


def log_probs_alone(model, nodes):
    """Each node's weighted log-probabilities, from a plain forward pass on its ancestors and itself."""
    for node in nodes:
        ids, parent = list(node.input_ids), node.parent
        while parent >= 0:
            ids, parent = [*nodes[parent].input_ids, *ids], nodes[parent].parent
        ids = torch.tensor(ids, device=model.device)
        each = model(ids[None]).logits[0].log_softmax(-1).roll(1, 0).gather(1, ids[:, None])[-len(node.input_ids) :, 0]
        weights = torch.tensor(node.weights, dtype=torch.float32, device=model.device)
        yield each[weights != 0], weights[weights != 0]


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).to(current_device().torch_device)


@pytest.mark.parametrize("seed", range(12))
def test_any_tree_has_the_loss_and_gradients_of_its_paths_run_alone(tiny, seed):
    random, model = np.random.default_rng(seed), load(tiny(["gpt2", "llama", "mistral"][seed % 3])).train()
    forests = [random_nodes(random) for _ in range(3)]
    log_probs, weights = map(
        torch.cat, zip(*(p for nodes in forests for p in log_probs_alone(model, nodes)), strict=True)
    )
    expected = -(log_probs * weights).sum()
    expected_gradients = torch.autograd.grad(expected, model.parameters())

    examples, packed = list(map(Example.tree, forests)), PackedModel(model, "causal")
    set_activation_checkpointing(model, seed % 4 == 3)
    batch = pack(examples, packed.layout, current_device(), Rounding.of(examples) if seed % 4 == 1 else None)
    with packed.active():
        loss = CrossEntropy().sums(packed.log_probs(batch), batch.targets)["loss"]
        gradients = torch.autograd.grad(loss, model.parameters())
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(gradients, expected_gradients, atol=1e-4, rtol=1e-4)
    for engine in (packed, None):
        scores = Scorer(model, packed.layout, "fp32", engine).log_probs(examples)
        np.testing.assert_allclose(np.concatenate(scores), log_probs.detach().cpu(), atol=1e-5)


def test_five_replies_share_one_prompt_and_are_summed_apart():
    replies = [Node([10 + number] * (number + 1), 1, parent=0) for number in range(5)]
    example = Example.tree([Node([1, 2, 3]), *replies], advantages=np.arange(5.0))
    batch = pack([example, example], Layout("causal"), current_device())
    assert batch.row.inputs["input_ids"].shape == (1, 2 * (3 + 15))
    assert batch.targets.sum_by_completion(batch.targets.ids).tolist() == [10, 22, 36, 52, 70] * 2
    assert batch.targets.extras["advantages"].tolist() == [0, 1, 2, 3, 4] * 2


def test_a_tree_that_makes_no_sense_is_refused():
    with pytest.raises(ValueError, match="depth-first"):
        Example.tree([Node([1]), Node([2], 1, 0), Node([3], 1, 0), Node([4], 1, 1)])
    with pytest.raises(ValueError, match="nothing predicts the first token"):
        pack([Example.path([1, 2], 1)], Layout("causal"), current_device())


def test_trees_come_back_from_the_cache_as_they_went_in(tmp_path, tiny, monkeypatch):
    monkeypatch.setattr(store, "_CHUNK_ROWS", 7)
    random, made = np.random.default_rng(0), []

    def encode(rows):
        new = [Example.tree(random_nodes(random), score=random.random(2), count=len(made)) for _ in rows]
        made.extend(new)
        return [store.Encoded([example]) for example in new]

    rows = make_stage(tmp_path, quick("sft", tiny("gpt2"), "sample:instructions")).rows
    stored = store.encode_rows(rows, "train", encode, "trees")
    assert stored.num_tokens.tolist() == [len(example.input_ids) for example in made]
    for ours, original in zip(stored, made, strict=True):
        for field in Example.__slots__:
            np.testing.assert_equal(getattr(ours, field), getattr(original, field))


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_forward_pass_in_between_does_not_change_a_gradient(tiny, family, checkpointing):
    model = load(tiny(family)).train()
    set_activation_checkpointing(model, checkpointing)
    packed, ids = PackedModel(model, "causal"), np.arange(5, 25)
    first, other = (
        pack([Example.path(ids, np.isin(ids, in_loss))], packed.layout, current_device())
        for in_loss in ([22, 23, 24], [7, 8, 9])
    )
    expected = torch.autograd.grad(next(log_probs_alone(model, [Node(ids, ids > 21)]))[0].sum(), model.parameters())
    attributes = [set(vars(module)) for module in model.modules()]
    with packed.active():
        loss = packed.log_probs(first).sum()
        with torch.no_grad():
            packed.log_probs(other)
        torch.testing.assert_close(torch.autograd.grad(loss, model.parameters()), expected, atol=1e-5, rtol=1e-4)
    assert [set(vars(module)) for module in model.modules()] == attributes


@dataclass(frozen=True)
class FromLogits(Objective):
    """Cross-entropy again, as a new objective would be written."""

    logged = ("entropy",)
    needs = Needs(logits=True, no_dropout=True)

    def weight(self, example):
        return example.weights.sum()

    def sums(self, outputs, targets):
        entropy = torch.distributions.Categorical(logits=outputs).entropy()
        loss = torch.nn.functional.cross_entropy(outputs, targets.ids, reduction="sum")
        return {"loss": loss, "entropy": entropy.sum()}


def test_a_new_objective_gets_what_it_asks_for_and_never_another_ones_loss(tmp_path, tiny):
    stage = quick("sft", tiny("gpt2"), "sample:instructions", train=SGD, micro_batch_tokens=60)
    expected, first, losses = fit(tmp_path, stage)
    training = training_of(tmp_path, stage | {"model": tiny("gpt2", resid_pdrop=0.5)}, objective=FromLogits())
    history = training.run().report["history"]
    assert [entry["loss"] for entry in history] == pytest.approx(losses, abs=1e-5)
    assert 0.9 * np.log(700) < history[0]["entropy"] < np.log(700)
    assert_same_update(first, trained_weights(training.scorer.model), trained_weights(expected))
    with pytest.raises(UserError, match="no stock trainer has this stage's loss"):
        fit(tmp_path, stage | {"engine": "trl", "micro_batch_tokens": None}, objective=FromLogits())


def test_a_missing_reference_is_an_error():
    pair = Example.tree([Node([1]), Node([2], 1, 0), Node([3], 1, 0)])
    objective = Preference(0.1, {"sigmoid": 1})
    targets = pack(objective.for_step([pair]), Layout("causal"), current_device()).targets
    with pytest.raises(KeyError, match="reference"):
        objective.sums(targets.weights, targets)
