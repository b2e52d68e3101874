"""The model, its optimizer and its schedule as Accelerate has prepared them, and their files in a checkpoint."""

import math
from pathlib import Path
from typing import Any

import torch
from accelerate import utils
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers.integrations.deepspeed import deepspeed_init, deepspeed_load_checkpoint, unset_hf_deepspeed_config

from tuneline.devices import launch, processes
from tuneline.devices.cpu_clipping import clip_in_next_step, clips_while_stepping
from tuneline.devices.sharding import is_sharded, local_shard
from tuneline.engine.training.averaging import average_gradients, broadcast_weights

_WEIGHTS, _OPTIMIZER, _SCHEDULER, _SCALER = "trained.safetensors", "optimizer.pt", "scheduler.pt", "scaler.pt"
_BUCKET_MB = 25  # as in DDP


def required_files() -> list[str]:
    """What no checkpoint can be without. Sharded ones are laid out by their libraries."""
    return [_SCHEDULER] if launch.is_sharded() else [_SCHEDULER, _WEIGHTS, _OPTIMIZER]


class Optimization:
    def __init__(self, trainer: Any, total_steps: int) -> None:
        self.model, self.accelerator, self.arguments = trainer.model, trainer.accelerator, trainer.args
        self.deepspeed, self.fsdp = trainer.is_deepspeed_enabled, trainer.is_fsdp_enabled
        self.averages = processes.count() > 1 and not launch.is_sharded()
        optimizer = deepspeed_init(trainer, total_steps)[0] if self.deepspeed else trainer.create_optimizer()
        if self.averages:
            self.wrapped = self.accelerator.prepare_model(self.model, evaluation_mode=True)  # that is, without DDP
            self.optimizer = self.accelerator.prepare(optimizer)
            broadcast_weights(list(self._trained().values()))
        else:
            sharded = [list(group["params"]) for group in optimizer.param_groups] if is_sharded(self.model) else []
            self.wrapped, self.optimizer = self.accelerator.prepare(self.model, optimizer)
            # Accelerate finds them again by their addresses, and mixes up those of which this process has no rows.
            for at, weights in enumerate(sharded):
                optimizer.param_groups[at]["params"] = weights
        self.scheduler = trainer.create_scheduler(total_steps, self.optimizer)
        self.weights = list(self.model.parameters())  # finding them takes as long as a small model's step on a GPU

    def backward(self, loss: Tensor, last: bool) -> None:
        """DeepSpeed steps by itself after the `last` micro-batch. FSDP reduces after each, to keep only shards."""
        self.accelerator.sync_gradients = last
        self.accelerator.backward(loss, **({"scale_wrt_gas": False} if self.deepspeed else {}))

    def step(self) -> dict[str, Any] | None:
        """Update the weights. Returns the gradient's norm before clipping, and the learning rate that was used.

        If fp16's gradients have overflowed, it only lowers the loss scale, and returns None.
        """
        if self.averages:
            average_gradients(list(self._trained().values()), (self.arguments.ddp_bucket_cap_mb or _BUCKET_MB) * 2**20)
        norm, scaler = self._clip(), self.accelerator.scaler
        if scaler and not math.isfinite(norm):
            scaler.update(scaler.get_scale() * scaler.get_backoff_factor())
            self.optimizer.zero_grad()
            return None
        used = {"grad_norm": norm, "learning_rate": self.scheduler.get_last_lr()[0]}
        self.optimizer.step()
        if not self.accelerator.optimizer_step_was_skipped:  # DeepSpeed scales the loss by itself
            self.scheduler.step()
        self.optimizer.zero_grad()
        return used

    def _clip(self) -> Any:
        limit = self.arguments.max_grad_norm
        if limit and not launch.is_sharded() and clips_while_stepping(self.optimizer.optimizer):
            return clip_in_next_step(self.optimizer.optimizer, limit)
        return self.accelerator.clip_grad_norm_(self.weights, limit or math.inf)

    def trained_shards(self) -> list[Tensor]:
        """This process's part of each trained weight, sharing its memory."""
        return list(map(local_shard, self._trained().values()))

    def weights_are_finite(self) -> bool:
        finite = bool(torch.stack([shard.sum() for shard in self.trained_shards()]).isfinite().all())
        return not processes.largest([not finite])[0]

    def save_weights(self, folder: Path) -> None:
        """Every process takes part. DeepSpeed's files hold its optimizer too."""
        if self.deepspeed:
            self.wrapped.save_checkpoint(str(folder), exclude_frozen_parameters=self._has_adapter)
        elif self.fsdp:
            utils.save_fsdp_model(self._plugin, self.accelerator, self.wrapped, str(folder), adapter_only=True)
        elif processes.rank() == 0:
            # Just what is trained, under its name in memory: the rest is rebuilt, and stock files can rename weights.
            save_file(
                {name: weight.detach().contiguous() for name, weight in self._trained().items()}, folder / _WEIGHTS
            )

    def load_weights(self, folder: Path) -> None:
        if self.deepspeed:
            deepspeed_load_checkpoint(self.wrapped, str(folder), load_module_strict=not self._has_adapter)
        elif self.fsdp:
            utils.load_fsdp_model(self._plugin, self.accelerator, self.wrapped, str(folder), adapter_only=True)
        else:
            saved = load_file(folder / _WEIGHTS)
            for name, weight in self._trained().items():
                # 0.2.0 took the language model out of some multimodal models.
                weight.detach().copy_(saved[name if name in saved else name.replace("language_model.", "")])

    def save(self, folder: Path) -> None:
        self.save_weights(folder)
        if self.fsdp:
            utils.save_fsdp_optimizer(self._plugin, self.accelerator, self.optimizer, self.wrapped, str(folder))
        elif not self.deepspeed and processes.rank() == 0:
            torch.save(self.optimizer.state_dict(), folder / _OPTIMIZER)
        if processes.rank() == 0:
            torch.save(self.scheduler.state_dict(), folder / _SCHEDULER)
            if self.accelerator.scaler:
                torch.save(self.accelerator.scaler.state_dict(), folder / _SCALER)

    def load(self, folder: Path) -> None:
        self.load_weights(folder)
        if self.fsdp:
            utils.load_fsdp_optimizer(self._plugin, self.accelerator, self.optimizer, self.wrapped, str(folder))
        elif not self.deepspeed:
            state = torch.load(folder / _OPTIMIZER, "cpu", weights_only=True)
            self.optimizer.load_state_dict(_without_idle_weights(state, self.optimizer.param_groups))
        self.scheduler.load_state_dict(torch.load(folder / _SCHEDULER, weights_only=True))
        if self.accelerator.scaler and (folder / _SCALER).exists():
            self.accelerator.scaler.load_state_dict(torch.load(folder / _SCALER, weights_only=True))

    def finish(self) -> tuple[Any, dict[str, Tensor]]:
        """The model as it must now be called, and its weights, whole in the first process."""
        if launch.is_sharded():
            unset_hf_deepspeed_config()  # or with ZeRO-3 the next model would be loaded in parts
            return self.wrapped, self.accelerator.get_state_dict(self.wrapped)
        self.accelerator.unwrap_model(self.wrapped, keep_fp32_wrapper=False)  # takes autocast off again
        return self.model, self.model.state_dict()

    @property
    def _plugin(self) -> Any:
        return self.accelerator.state.fsdp_plugin

    @property
    def _has_adapter(self) -> bool:
        return hasattr(self.model, "peft_config")

    def _trained(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}


def _without_idle_weights(state: dict[str, Any], groups: list[dict[str, Any]]) -> dict[str, Any]:
    """The optimizer of 0.2.0 also held weights that get no gradient, such as a vision tower's. They have no state."""
    for saved, group in zip(state["param_groups"], groups, strict=True):
        if len(saved["params"]) > len(group["params"]):
            stepped = [index for index in saved["params"] if index in state["state"]]
            saved["params"] = stepped or saved["params"][: len(group["params"])]  # plain SGD keeps no state at all
    return state
