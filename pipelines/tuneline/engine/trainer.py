"""The training step that all engines share, and the packed engine's `Trainer`."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import Trainer

from tuneline import processes
from tuneline.data.examples import Example
from tuneline.engine.batch import Batch, pack
from tuneline.engine.checkpoints import Checkpoints
from tuneline.engine.forward import PackedModel
from tuneline.engine.graphs import Replay
from tuneline.engine.losses import by_reply
from tuneline.engine.steps import Pass, Steps

_TRAINED = "trained.safetensors"


class StepwiseTrainer(Trainer):
    """A Trainer that is fed whole steps. An engine adds `summed_loss`, and for DPO `reply_log_probs`."""

    steps: Steps
    checkpoints: Checkpoints
    tokens = 0

    def summed_loss(self, model: Any, examples: Sequence[Example]) -> Tensor:
        """The stock loss of a padded batch, from its mean back to its sum."""
        inputs = self._prepare_inputs(self.data_collator(examples))
        return self.compute_loss(model, inputs) * sum(map(self.steps.objective.weight, examples))

    def backward(self, model: Any, part: Pass) -> Tensor:
        loss = self.summed_loss(model, part.examples) * part.scale
        self.accelerator.backward(loss, **({"scale_wrt_gas": False} if self.is_deepspeed_enabled else {}))
        return loss.detach()

    def training_step(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        if not self.model.training:
            model.train()
        self._seed_dropout()
        self.tokens += inputs["tokens"]
        losses = []
        for number, part in enumerate(inputs["passes"], 1):
            last = number == len(inputs["passes"])
            self.accelerator.gradient_state._set_sync_gradients(last)
            # FSDP without its sync would hold whole gradients, which is what sharding is meant to avoid.
            synced = last or self.is_fsdp_enabled or self.is_deepspeed_enabled
            with nullcontext() if synced else self.accelerator.no_sync(model):
                losses.append(self.backward(model, part))
        return torch.stack(losses).sum()

    def _seed_dropout(self) -> None:
        """From the step's number, so that neither a resume nor a memory probe can change a later step."""
        entropy = [self.args.seed, self.state.global_step, processes.rank()]
        seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.args.device.type != "cpu":
            torch.get_device_module(self.args.device).manual_seed(seed)

    def get_train_dataloader(self) -> Steps:
        return self.steps

    def get_resumed_dataloader(self, dataloader: Steps, num_batches: int) -> Steps:
        return replace(dataloader, skipped=num_batches)

    def _get_output_dir(self, trial: Any) -> str:
        return str(self.checkpoints.partial)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self.checkpoints.save(self.state.global_step, lambda: Trainer._save_checkpoint(self, model, trial))

    def _save(self, output_dir: str, state_dict: Any = None) -> None:
        """Just what is trained, under its name in memory: the rest is rebuilt, and stock files can rename weights."""
        if self.args.should_save and not self.is_fsdp_enabled and not self.is_deepspeed_enabled:
            Path(output_dir).mkdir(parents=True, exist_ok=True)
            weights = {name: weight.detach().contiguous() for name, weight in self._trained().items()}
            save_file(weights, Path(output_dir) / _TRAINED)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if self.is_fsdp_enabled:
            return super()._load_from_checkpoint(resume_from_checkpoint, model)
        saved = load_file(Path(resume_from_checkpoint) / _TRAINED)
        for name, weight in self._trained().items():
            weight.detach().copy_(saved[name])
        return None

    def _trained(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}


class PackedTrainer(StepwiseTrainer):
    packed: PackedModel
    replay: Replay | None = None

    def batch_loss(self, batch: Batch) -> Tensor:
        objective = self.steps.objective
        return objective.total(self.packed.log_probs(batch, objective.smoothing), batch)

    def summed_loss(self, model: Any, examples: Sequence[Example]) -> Tensor:
        self.packed.call = model
        return self.batch_loss(self._pack(examples))

    def reply_log_probs(self, examples: Sequence[Example]) -> Tensor:
        batch = self._pack(examples)
        return by_reply(self.packed.log_probs(batch), batch)[: len(examples)]

    def backward(self, model: Any, part: Pass) -> Tensor:
        if self.replay is None:
            return super().backward(model, part)
        return self.replay.backward(self._pack(part.examples), part.scale)

    def _clip_grad_norm(self, model: Any) -> Any:
        """On a CPU each pass over the gradients counts, and fused AdamW can divide them as it reads them."""
        optimizer = self.optimizer.optimizer
        if not (self.args.use_cpu and type(optimizer) is torch.optim.AdamW and optimizer.defaults["fused"]):
            return super()._clip_grad_norm(model)
        gradients = [weight.grad.flatten() for weight in self._trained().values() if weight.grad is not None]
        norm = torch.stack([gradient.dot(gradient) for gradient in gradients]).sum().sqrt()
        optimizer.grad_scale = ((norm + 1e-6) / self.args.max_grad_norm).clamp(min=1)  # type: ignore[attr-defined]
        return norm

    def _pack(self, examples: Sequence[Example]) -> Batch:
        return pack(examples, self.packed.layout, self.args.device, rounded=self.replay is not None)
