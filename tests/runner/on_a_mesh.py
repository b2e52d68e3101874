"""Run by two processes: one packed step of each stage under FSDP2 on a CPU mesh, which Accelerate will not set up."""

import sys
from pathlib import Path

import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers.modeling_layers import GradientCheckpointingLayer

from tuneline import stages
from tuneline.devices import processes
from tuneline.devices.device import current_device
from tuneline.engine.packing.batch import pack
from tuneline.engine.training.steps import micro_batches
from tuneline.recipe.load import load_recipe
from tuneline.runner.resolve import resolve_stages

recipe, out = map(Path, sys.argv[1:])
for name, found in processes.once(lambda: resolve_stages(load_recipe(recipe), out / "unused")).items():
    stage = stages.create(found.job)
    model = stage.factory.build()
    scorer, mesh = stage.scorer(model), init_device_mesh("cpu", (2,))
    step, objective = stage.step_source().step(0), stage.objective()
    for module in [*(block for block in model.modules() if isinstance(block, GradientCheckpointingLayer)), model]:
        fully_shard(module, mesh=mesh)
    with scorer.packed.active():
        for part in micro_batches(step, objective, dict.fromkeys(step, 1), 4):
            batch = pack(part.examples, scorer.layout, current_device())
            (objective.sums(scorer.packed.log_probs(batch), batch.targets)["loss"] * part.scale).backward()
    torch.optim.SGD(model.parameters(), stage.spec.train.learning_rate).step()
    weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    if processes.rank() == 0:
        stage.factory.save(model, weights, out / name)
torch.distributed.destroy_process_group()
