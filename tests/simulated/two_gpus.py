"""`two_gpus.py RECIPE OUT`, under torchrun: two simulated GPUs. The second runs out of memory once in each stage."""

import os
import sys

import torch

import tuneline
from simulated.profiles import simulating
from tuneline.devices import processes
from tuneline.engine.training import graphs
from tuneline.engine.training.packed import PackedEngine

os.environ["ACCELERATE_USE_CPU"] = "true"
accumulate, failed = PackedEngine.accumulate, []


def failing_once(engine, *arguments):
    assert engine.replay
    sums = accumulate(engine, *arguments)
    if processes.rank() == 1 and engine.has_stepped and engine not in failed:
        failed.append(engine)
        raise torch.OutOfMemoryError("CUDA out of memory")
    return sums


PackedEngine.accumulate, graphs.STEPS_TO_REPAY_GRAPHS = failing_once, 0
with simulating("h100"):
    run = tuneline.run(*sys.argv[1:])
assert len(failed) == len(run.metrics) * processes.rank()
