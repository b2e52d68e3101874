"""The loop: its events, its stops to score, and steps that come from the model itself."""

import json
import os
import signal
from dataclasses import dataclass, replace

import pytest
import torch
import trl

import tuneline
from engine.test_equivalence import text_rows, trl_trainer
from support import SGD, at_step, both_sides, fit, quick, trained_weights, training_of, write_recipe
from tuneline.data.example import Example, Node
from tuneline.engine.generation.generator import Generator
from tuneline.engine.generation.sampling import Request, SamplingParams
from tuneline.engine.training.validation import Validation
from tuneline.errors import Interrupted
from tuneline.evaluation.intervals import means
from tuneline.objectives.dpo import Preference


def stop(_):
    os.kill(os.getpid(), signal.SIGTERM)


def events(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_events_are_written_as_they_happen_and_a_resume_leaves_the_history_as_it_would_have_been(tmp_path, tiny):
    stage = quick("sft", tiny("gpt2", resid_pdrop=0.1), "sample:instructions", 7, train={"logging_steps": 3})
    recipe, path, seen = write_recipe(tmp_path, only=stage), tmp_path / "run" / "only" / "events.jsonl", []
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Interrupted):
        at_step(patch, 3, lambda loop: (seen.extend(events(path)), stop(loop)))
        tuneline.run(recipe, tmp_path / "run")
    assert [(event["event"], event["step"]) for event in seen] == [("log", 1), ("log", 3)]
    resumed, whole = (tuneline.run(recipe, tmp_path / out).metrics["only"]["history"] for out in ("run", "whole"))
    assert resumed == whole
    assert [(event["event"], event["step"]) for event in events(path)[2:]] == [("resume", 4), ("log", 6), ("log", 7)]
    *_, each = fit(tmp_path, stage | {"train": stage["train"] | {"logging_steps": 1}})
    assert whole[2]["loss"] == pytest.approx(sum(each[3:6]) / 3)


@pytest.mark.parametrize("engine", ["packed", "trl"])
def test_stopping_to_score_changes_nothing_and_resumes(tmp_path, tiny, engine):
    stage = quick("sft", tiny("gpt2", resid_pdrop=0.2), "sample:instructions", 5, engine=engine)
    expected, *_ = fit(tmp_path, stage)

    def scoring(training):
        def score():
            Generator(training.scorer.model, "fp32").generate_batch([Request([5, 6])], SamplingParams(3, 1.0))
            return means(loss=-training.scorer.log_probs([Example.path([5, 6, 7], [0, 1, 1])])[0])

        return replace(training, validation=Validation(2, score))

    stopped = scoring(training_of(tmp_path, stage))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Interrupted):
        at_step(patch, 2, stop)
        stopped.run()
    resumed = scoring(training_of(tmp_path, stage, checkpoints=stopped.checkpoints))
    scores = resumed.run().report["validation"]
    torch.testing.assert_close(trained_weights(resumed.scorer.model), trained_weights(expected), atol=0, rtol=0)
    ids = torch.tensor([[5, 6, 7]], device=expected.device)
    assert [entry["step"] for entry in scores] == [2, 4, 5]
    assert scores[-1]["loss"] == pytest.approx(expected.eval()(ids, labels=ids).loss.item(), abs=1e-5)


@dataclass
class BestOfEight:
    """Trains on whichever of the model's own samples has the most even tokens."""

    generator: Generator
    total = steps_per_epoch = 25

    def samples(self, seed):
        (group,) = self.generator.generate_batch([Request([5, 6], seed)], SamplingParams(6, 1.0, n=8))
        return [completion.token_ids for completion in group]

    def step(self, number):
        best = max(self.samples(number), key=lambda ids: sum(token % 2 == 0 for token in ids))
        return {number: Example.tree([Node([5, 6]), Node(best, 1, parent=0)])}

    def heaviest_step(self):
        return [Example.path([5] * 8, [0] + [1] * 7)]


def test_a_step_source_can_sample_from_the_model_as_it_learns(tmp_path, tiny):
    train = {"learning_rate": 0.05, "lr_scheduler_type": "constant"}
    training = training_of(tmp_path, quick("sft", tiny("llama"), "sample:instructions", train=train))
    source = BestOfEight(Generator(training.scorer.model, "fp32", training.scorer.packed))

    def even_share():
        return 1 - (torch.tensor([source.samples(seed) for seed in range(100, 105)]) % 2).float().mean()

    assert 0.4 < even_share() < 0.6
    replace(training, source=source).run()
    assert even_share() > 0.8


@pytest.mark.parametrize("engine", ["packed", "trl"])
def test_dpo_logs_what_trl_logs(tmp_path, tiny, engine):
    stage = quick("dpo", tiny("llama"), both_sides(tmp_path, text_rows("dpo")), engine=engine, train=SGD)
    ours = training_of(tmp_path, stage).run().report["history"][1]
    stock = trl_trainer(tmp_path, "dpo", tiny("llama"))
    stock.train()
    names = [*Preference.logged, "grad_norm", "learning_rate", "epoch"]
    assert [ours[name] for name in names] == pytest.approx([stock.state.log_history[1][n] for n in names], abs=1e-4)


def test_neftune_adds_noise_while_training_and_only_then(tmp_path, tiny):
    stage = quick("sft", tiny("gpt2"), "sample:instructions", 1)
    *_, plain = fit(tmp_path, stage)
    model, _, noisy = fit(tmp_path, stage | {"train": stage["train"] | {"neftune_noise_alpha": 15}})
    embed, ids = model.train().get_input_embeddings(), torch.tensor([[5, 6]], device=model.device)
    assert abs(noisy[0] - plain[0]) > 1e-3 and torch.equal(embed(ids), embed(ids))


def test_the_trl_engine_is_trls_own_trainer_and_sends_no_telemetry(tmp_path, tiny, monkeypatch):
    sent, trainers = [], []
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setattr("trl.trainer.base_trainer.send_telemetry", lambda *given, **_: sent.append(given))
    at_step(monkeypatch, 0, lambda loop: trainers.append(loop.engine.trainer))
    fit(tmp_path, quick("sft", tiny("gpt2"), "sample:instructions", 1, engine="trl"))
    assert type(trainers[0]).compute_loss is trl.SFTTrainer.compute_loss and not sent
    trl_trainer(tmp_path, "sft", tiny("gpt2"))
    assert sent
