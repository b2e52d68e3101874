"""`fsdp.py RECIPE OUT [STEP]`, under torchrun: real FSDP2 on CPU ranks, which Accelerate would not set up."""

import os

import torch
from accelerate import DistributedType, state
from torch.distributed.tensor import DTensor

from simulated.resuming import run_and_resume
from tuneline.devices import launch
from tuneline.engine.scorer import Scorer

os.environ["ACCELERATE_USE_CPU"] = "true"
launch.state()
os.environ |= {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2", "FSDP_STATE_DICT_TYPE": "SHARDED_STATE_DICT"}
os.environ |= {"FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP", "FSDP_RESHARD_AFTER_FORWARD": "true"}
start_accelerate, over = state.AcceleratorState.__init__, Scorer.each


def with_fsdp(self, *args, fsdp_plugin=None, **kwargs):
    start_accelerate(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
    if fsdp_plugin is not None:
        self.distributed_type = state.PartialState._shared_state["distributed_type"] = DistributedType.FSDP
        self.fsdp_plugin = fsdp_plugin


def weight_in_use(layer, inputs):
    """A rounded copy of a block's weight would be kept for the backward pass."""
    if (
        type(layer).__name__ == "LlamaMLP"
        and torch.is_autocast_enabled("cpu")
        and type(layer.up_proj) is torch.nn.Linear
    ):
        assert layer.up_proj.weight.dtype == torch.bfloat16 or not torch.is_grad_enabled()


def only_in_shards(scorer, *arguments):
    assert all(isinstance(weight, DTensor) for weight in scorer.model.parameters() if weight.is_floating_point())
    return over(scorer, *arguments)


state.AcceleratorState.__init__, Scorer.each = with_fsdp, only_in_shards
torch.nn.modules.module.register_module_forward_pre_hook(weight_in_use)
run_and_resume()
