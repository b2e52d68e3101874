"""`zero3.py RECIPE OUT [STEP]`, under torchrun: a run with real ZeRO-3 on DeepSpeed's CPU accelerator."""

import os
from functools import cache

from accelerate import DistributedType, PartialState
from transformers import training_args

from simulated.resuming import run_and_resume
from tuneline.devices import launch

SETTINGS = {"ZERO_STAGE": "3", "ZERO3_INIT": "false", "ZERO3_SAVE_16BIT_MODEL": "true"}  # those of `zero3.yaml`
os.environ |= {f"ACCELERATE_DEEPSPEED_{name}": value for name, value in SETTINGS.items()}
os.environ |= {
    "ACCELERATE_USE_DEEPSPEED": "true",
    "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "1",
    "DS_ACCELERATOR": "cpu",
}
PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
training_args.is_torch_bf16_gpu_available = lambda: True
launch.state, launch.is_on_cpu = cache(PartialState), lambda: False  # told of the CPU, Accelerate drops DeepSpeed

from deepspeed.comm import torch as communication  # noqa: E402

communication.build_shm_op = lambda: None  # gloo does the same with nothing to compile
run_and_resume()
