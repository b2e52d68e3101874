"""`doctor` reports what a run would choose."""

import json
from importlib import import_module

import pytest
import torch

import tuneline
from simulated import kernels
from simulated.profiles import simulating
from support import cli, fit, quick
from tuneline.engine.packing import head
from tuneline.engine.training import graphs


@pytest.fixture(autouse=True)
def small(monkeypatch):
    sizes = {"hidden_size": 128, "intermediate_size": 32, "num_hidden_layers": 1}
    doctor = import_module("tuneline.runner.doctor")
    monkeypatch.setattr(doctor, "_LLAMA", doctor._LLAMA | sizes | {"num_attention_heads": 2, "num_key_value_heads": 1})
    monkeypatch.setattr(doctor, "_milliseconds", lambda work: (work(), 1.0)[1])
    monkeypatch.setattr(torch, "compile", lambda forward, **_: forward)


def used(report):
    return {each["path"] for each in report["paths"] if each["used"]} - {"packed training", "packed generation"}


@pytest.mark.parametrize(
    ("profile", "precision", "expected"),
    [
        ("h100", "bf16", {"flash attention", "compiled blocks", "CUDA graphs"}),
        ("t4", "fp16", {"efficient attention", "compiled blocks", "CUDA graphs"}),
        pytest.param("rocm", "bf16", {"compiled blocks"}, marks=pytest.mark.slow),
        pytest.param("apple", "fp32", set(), marks=pytest.mark.slow),
    ],
)
def test_it_says_what_each_device_uses(profile, precision, expected):
    with simulating(profile):
        report = tuneline.doctor()
    assert (report["sound"], report["precision"], used(report)) == (True, precision, expected), report["paths"]
    assert all(each["why"] for each in report["paths"]) and len(report["paths"]) == 7


def test_a_kernel_that_fails_there_is_left_out_of_a_run_too(tmp_path, tiny, monkeypatch):
    stage = quick("sft", tiny("llama"), "sample:instructions")
    *_, expected = fit(tmp_path, stage)
    right = kernels.flash_forward
    monkeypatch.setattr(kernels, "flash_forward", lambda *args, scale, **rest: right(*args, scale=2 * scale, **rest))
    monkeypatch.setattr(graphs, "STEPS_TO_REPAY_GRAPHS", 0)
    with simulating("h100"):
        report = tuneline.doctor()
        *_, losses = fit(tmp_path, stage | {"precision": "auto"})
    assert report["sound"] and report["paths"][0]["why"] == "its result is not the formula's"
    assert "efficient attention" in used(report) and losses == pytest.approx(expected, rel=5e-3)


def test_a_wrong_gradient_is_not_sound(monkeypatch):
    backward = head._Head.backward
    monkeypatch.setattr(head._Head, "backward", lambda ctx, gradient: backward(ctx, 1.2 * gradient))
    report = tuneline.doctor()
    assert not report["sound"] and report["paths"][2]["gradient_gap"] == pytest.approx(0.2, abs=0.02)


@pytest.mark.slow
def test_the_command():
    report = json.loads(cli("doctor", "--json").stdout)
    assert report["sound"] and report["versions"]["torch"] == torch.__version__
    assert all(each["milliseconds"] and each["stock_milliseconds"] for each in report["paths"] if each["used"])
