"""An attention kernel is used only where it has shown the formula's result."""

import numpy as np
import pytest
import torch

from simulated import kernels as stand_ins
from simulated.profiles import simulating
from tuneline.devices.device import Device, current_device
from tuneline.engine.packing.kernels import KERNELS, Call, efficient, flash, kernel_for, kernel_problem, trial_call
from tuneline.engine.packing.segments import Segments


def chosen(dtype=torch.float16, widths=(16, 16), causal=True, window=False, dropout=False):
    return kernel_for(current_device(), dtype, widths, trial_call(causal, window, dropout))


@pytest.mark.parametrize(
    ("profile", "asked", "expected"),
    [
        ("h100", {"dtype": torch.bfloat16, "dropout": True, "window": True}, flash),
        ("h100", {"causal": False, "window": True}, flash),
        ("h100", {"dtype": torch.float32}, efficient),
        ("h100", {"widths": (24, 16)}, efficient),
        ("h100", {"widths": (12, 12)}, None),
        ("t4", {"dropout": True, "window": True}, efficient),
        ("t4", {"causal": False, "window": True}, None),
        ("t4", {"dtype": torch.bfloat16}, None),
        ("windows", {"dtype": torch.bfloat16}, efficient),
        ("rocm", {}, None),
        ("apple", {}, None),
    ],
)
def test_the_fastest_kernel_that_takes_the_call_is_chosen(profile, asked, expected):
    with simulating(profile):
        assert chosen(**asked) is expected


def test_a_backward_pass_that_forgets_the_window_or_the_dropout_is_found_out(monkeypatch):
    right = stand_ins.efficient_backward

    def forgetful(*args, scale, **_):
        return right(*args[:12], args[12] + 1, *args[13:], scale=scale)

    monkeypatch.setattr(stand_ins, "efficient_backward", forgetful)
    with simulating("t4"):
        state = torch.get_rng_state()
        assert (chosen(), chosen(window=True), chosen(dropout=True)) == (efficient, None, None)
        assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("kernel", KERNELS.values())
def test_the_call_fits_the_operator_in_both_directions(kernel):
    meta = torch.device("meta")
    segments = Segments(np.array([5, 2]), np.array([5, 4]), Device(meta, "any"))
    query, key, value = (
        torch.empty(*shape, 64, dtype=torch.bfloat16, device=meta, requires_grad=True)
        for shape in ((7, 4), (9, 2), (9, 2))
    )
    output = kernel(query, key, value, segments, Call(True, 0.125, window=3, dropout=0.1))
    assert output.shape == query.shape
    assert [gradient.shape for gradient in torch.autograd.grad(output.sum(), (query, key))] == [query.shape, key.shape]


@pytest.mark.cuda
@pytest.mark.parametrize("width", [32, 64, 128])
@pytest.mark.parametrize("causal", [False, True])
def test_on_a_gpu_the_kernels_pass(width, causal):
    device, is_ampere = current_device(), torch.cuda.get_device_capability()[0] >= 8
    for dtype in (torch.float16, torch.float32):
        assert kernel_problem(efficient, device, dtype, (width, width), trial_call(causal, False, False)) is None
    if is_ampere and torch.backends.cuda.is_flash_attention_available():
        for features in ((False, False), (True, False), (True, True)):
            assert kernel_problem(flash, device, torch.bfloat16, (width, width), trial_call(causal, *features)) is None
