"""However a run is stopped, the same command ends with the weights of one that never was."""

import errno
import multiprocessing
import os
import random
import re
import signal
import subprocess
import time

import psutil
import pytest
import torch

import tuneline
from support import at_step, cli, command, every_kind, quick, saved_weights, write_recipe
from tuneline import UserError
from tuneline.engine.training import monitor
from tuneline.errors import Interrupted

STEPS_AN_EPOCH = 6


def assert_identical(folder, expected):
    for name in expected.metrics:
        torch.testing.assert_close(
            saved_weights(folder / name / "model"), saved_weights(expected.model(name)), atol=0, rtol=0
        )


@pytest.fixture
def recipe(tmp_path, tiny, request):
    kind, engine = getattr(request, "param", ("sft", "packed"))
    data = {"source": f"sample:{'instructions' if kind == 'sft' else 'preferences'}", "limit": 21, "eval_limit": 2}
    return write_recipe(tmp_path, only=quick(kind, tiny("gpt2", resid_pdrop=0.1), data, 14, engine=engine))


@pytest.mark.parametrize("recipe", [("sft", "packed"), ("sft", "trl"), ("dpo", "trl")], indirect=True)
def test_a_signal_saves_and_the_second_epoch_goes_on_exactly_after_a_move(tmp_path, recipe):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Interrupted, match="goes on from step 8"):
        at_step(patch, 7, lambda _: os.kill(os.getpid(), signal.SIGTERM))
        tuneline.run(recipe, tmp_path / "stopped")
    resumed, whole = (
        tuneline.run(recipe, (tmp_path / "stopped").rename(tmp_path / "moved")),
        tuneline.run(recipe, tmp_path / "whole"),
    )
    assert_identical(resumed.folder, whole)
    assert resumed.metrics["only"]["resumed_from_step"] == 8
    assert all(resumed.metrics["only"][part] == whole.metrics["only"][part] for part in ("history", "before", "after"))


def test_checkpoints_are_saved_by_time_and_a_non_finite_loss_keeps_the_last_good_one(tmp_path, recipe, monkeypatch):
    monkeypatch.setattr(monitor, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(monitor, "_MOST_TIME_SAVING", 1e9)
    at_step(monkeypatch, 4, lambda self: next(self.engine.model.parameters()).detach().fill_(torch.nan))
    with pytest.raises(UserError, match=r"diverged.*at step 5.*checkpoint-4"):
        tuneline.run(recipe, tmp_path / "run")
    (kept,) = (tmp_path / "run" / "only" / "checkpoints").glob("checkpoint-*")
    assert all(weight.isfinite().all() for weight in saved_weights(kept).values())


def test_a_full_disk_is_named_and_loses_only_the_steps_since_the_last_checkpoint(tmp_path, recipe):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.MonkeyPatch.context() as patch, pytest.raises(UserError, match=r"No space left.*goes on from step 3"):
        at_step(patch, 4, lambda _: patch.setattr(torch, "save", full))
        tuneline.run(recipe, tmp_path / "run", ["only.train.save_steps=3"])
    assert_identical(tuneline.run(recipe, tmp_path / "run").folder, tuneline.run(recipe, tmp_path / "whole"))


def test_a_stop_while_scoring_does_not_cost_the_training(tmp_path, recipe, monkeypatch):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("tuneline.stages.trained.load_for_inference", lambda *_: signal.default_int_handler(2, None))
        tuneline.run(recipe, tmp_path / "run")
    at_step(monkeypatch, 0, lambda _: pytest.fail("trained again"))
    assert tuneline.run(recipe, tmp_path / "run").metrics["only"]["steps"] == 14


def wait_for_step(stage, step, running):
    """Until that step's checkpoint is being written, or the stage is over."""
    while running() and not (stage / "model").exists():
        names = [
            name
            for folder in ("", "partial")
            for _, found, _ in os.walk(stage / "checkpoints" / folder)
            for name in found
        ]
        if (stage / "checkpoints" / "trained.json").exists() or any(
            int(number) >= step for name in names for number in re.findall(r"checkpoint-(\d+)", name)
        ):
            return
        time.sleep(0.002)


@pytest.mark.slow
def test_kills_at_random_moments_in_every_kind_of_stage(tmp_path, tiny):
    stages = every_kind(tiny, dropout=0.1, save_steps=1, eval_steps=5, num_train_epochs=4)
    recipe, draw, kills = write_recipe(tmp_path, **stages), random.Random(0), 0
    each = -(-int(os.environ.get("TUNELINE_KILLS", "12")) // len(stages))
    forks = multiprocessing.get_context("forkserver")  # so that each restart need not import torch again
    forks.set_forkserver_preload(
        ["tuneline.engine.training.train", "tuneline.runner.run", *(f"tuneline.stages.{kind}" for kind in stages)]
    )
    for name in stages:
        second_epoch = draw.randint(STEPS_AN_EPOCH + 1, 2 * STEPS_AN_EPOCH - 1)
        for step in sorted([second_epoch, *(draw.randint(1, 4 * STEPS_AN_EPOCH) for _ in range(each - 1))]):
            child = forks.Process(target=tuneline.run, args=(recipe, tmp_path / "killed"))
            child.start()
            wait_for_step(tmp_path / "killed" / name, step, child.is_alive)
            time.sleep(draw.uniform(0, 0.03))
            child.kill()
            child.join()
            assert child.exitcode == -signal.SIGKILL
            kills += 1
    resumed, whole = tuneline.run(recipe, tmp_path / "killed"), tuneline.run(recipe, tmp_path / "whole")
    print(f"{kills} kills")
    assert_identical(resumed.folder, whole)
    assert all(
        metrics["resumed_from_step"] and metrics["after"] == whole.metrics[name]["after"]
        for name, metrics in resumed.metrics.items()
    )


@pytest.mark.slow
def test_two_processes_survive_a_kill_and_a_ctrl_c(tmp_path, tiny):
    stages = every_kind(
        tiny, dropout=0.1, save_steps=2, eval_steps=7, num_train_epochs=5, per_device_train_batch_size=2
    )
    recipe = write_recipe(tmp_path, **{name: stages[name] for name in ("mlm", "sft", "dpo")})
    for name, stop in (("mlm", signal.SIGKILL), ("dpo", signal.SIGINT)):
        launcher = psutil.Popen(
            command("run", recipe, "--out", tmp_path / "killed", processes=2),
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job would ignore it
        )
        wait_for_step(tmp_path / "killed" / name, STEPS_AN_EPOCH + 3, lambda launcher=launcher: launcher.poll() is None)
        for process in [launcher, *launcher.children(recursive=True) * (stop == signal.SIGKILL)]:
            process.send_signal(stop)
        assert ("The same command goes on from step" in launcher.communicate()[1]) == (stop == signal.SIGINT)
    for out in ("killed", "whole"):
        cli("run", recipe, "--out", tmp_path / out, processes=2)
    resumed = tuneline.run(recipe, tmp_path / "killed")
    assert resumed.metrics["mlm"]["resumed_from_step"] > STEPS_AN_EPOCH < resumed.metrics["dpo"]["resumed_from_step"]
    assert_identical(tmp_path / "whole", resumed)


@pytest.mark.cuda
def test_resuming_with_graph_replay(tmp_path, recipe, monkeypatch):
    monkeypatch.setattr("tuneline.engine.training.graphs.STEPS_TO_REPAY_GRAPHS", 0)
    settings = ["only.precision=bf16", "only.train.optim=sgd"]
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Interrupted):
        at_step(patch, 7, lambda _: os.kill(os.getpid(), signal.SIGTERM))
        tuneline.run(recipe, tmp_path / "stopped", settings)
    weights = [
        saved_weights(tuneline.run(recipe, tmp_path / out, settings).model("only")) for out in ("stopped", "whole")
    ]
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)  # flash attention's backward pass adds in no fixed order
