"""FSDP2, applied before the first score and a block at a time, so that the model is never whole on one GPU.

Accelerate leaves a sharded model as it is.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import ParallelismConfig
from accelerate.utils import parse_flag_from_env
from torch import nn
lazy from torch.distributed.device_mesh import init_device_mesh
lazy from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

from tuneline.devices import processes
from tuneline.devices.device import DTYPES, current_device
from tuneline.devices.streaming import blocks, stop_streaming


def shard(model: Any, precision: str) -> None:
    """Every process takes part. Only a model that is being streamed is sharded, and quantized weights never are."""
    if not stop_streaming(model):
        return
    options: dict[str, Any] = {"mesh": _mesh()}
    options["ignored_params"] = {weight for weight in model.parameters() if not weight.is_floating_point()}
    if parse_flag_from_env("FSDP_OFFLOAD_PARAMS"):
        options["offload_policy"] = CPUOffloadPolicy()
    reshard = parse_flag_from_env("FSDP_RESHARD_AFTER_FORWARD", default=True)
    # Autocast's rounded copies of fp32 weights would stay for the backward pass, and add up to a whole model.
    rounds = precision != "fp32" and not hasattr(model, "peft_config")
    policy = MixedPrecisionPolicy(DTYPES[precision], reduce_dtype=torch.float32) if rounds else MixedPrecisionPolicy()
    for block in blocks(model).values():
        fully_shard(_trained_in_fp32(block), reshard_after_forward=reshard, mp_policy=policy, **options)
    # The embeddings and the head make one unit with all else, since they may share their weight.
    fully_shard(_trained_in_fp32(model), reshard_after_forward=False, **options)
    # FSDP takes the first unit that runs for the outermost, and `generate` may begin with an inner one.
    ids = torch.ones((1, 2), dtype=torch.long, device=current_device().torch_device)
    with torch.no_grad(), current_device().autocast(precision), gathered_head(model.eval()):
        model(input_ids=ids, **({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}))


def _mesh() -> Any:
    kind = current_device().type
    if parse_flag_from_env("ACCELERATE_USE_PARALLELISM_CONFIG"):
        config = ParallelismConfig()
        return config.build_device_mesh(kind)[tuple(config.fsdp_dim_names)]
    return init_device_mesh(kind, (processes.count(),))


def _trained_in_fp32(module: nn.Module) -> Any:
    for weight in module.parameters():
        if weight.requires_grad and weight.element_size() < 4:
            weight.data = weight.data.to(current_device().torch_device).float()
    return module


def local_shard(weight: Any) -> torch.Tensor:
    """This process's part of a weight, sharing its memory."""
    return weight.detach().to_local() if hasattr(weight, "to_local") else weight.detach()


def is_sharded(model: Any) -> bool:
    """If so, every process must run each of its blocks when the others do."""
    return hasattr(model, "unshard")


@contextmanager
def gathered_head(model: Any) -> Iterator[None]:
    """Around forward passes that have no backward pass: the embeddings and the head are whole meanwhile."""
    if not is_sharded(model):
        yield
        return
    model.unshard()
    try:
        yield
    finally:
        model.reshard()
