"""`fsdp.py RECIPE OUT [STEP]`, under torchrun: a run with real FSDP2 on CPU ranks, which Accelerate would not set up.

With STEP, every stage is stopped once after so many steps, and resumed.
"""

import os
import signal
import sys

from accelerate import DistributedType, state
from torch.distributed.tensor import DTensor

import tuneline
from tuneline.devices import launch
from tuneline.engine.scorer import Scorer
from tuneline.engine.training.loop import Loop
from tuneline.errors import Interrupted

os.environ["ACCELERATE_USE_CPU"] = "true"
launch.state()
os.environ |= {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2", "FSDP_STATE_DICT_TYPE": "SHARDED_STATE_DICT"}
os.environ |= {"FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP", "FSDP_RESHARD_AFTER_FORWARD": "true"}
start_accelerate, over, train_step = state.AcceleratorState.__init__, Scorer._over, Loop.train_step


def with_fsdp(self, *args, fsdp_plugin=None, **kwargs):
    start_accelerate(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
    if fsdp_plugin is not None:
        self.distributed_type = state.PartialState._shared_state["distributed_type"] = DistributedType.FSDP
        self.fsdp_plugin = fsdp_plugin


def only_in_shards(scorer, *arguments):
    assert all(isinstance(weight, DTensor) for weight in scorer.model.parameters() if weight.is_floating_point())
    return over(scorer, *arguments)


def stopping(loop, step):
    if sys.argv[3:] == [str(loop.done + 1)]:
        loop.monitor.signal = signal.SIGTERM
    return train_step(loop, step)


state.AcceleratorState.__init__, Scorer._over, Loop.train_step = with_fsdp, only_in_shards, stopping
while True:
    try:
        tuneline.run(*sys.argv[1:3])
        break
    except Interrupted:
        continue
