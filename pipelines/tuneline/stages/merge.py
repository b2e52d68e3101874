"""An adapter added into its base, giving a model that needs no peft."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tuneline.console import say
from tuneline.data.encoding.store import Examples
from tuneline.data.encoding.text import tokenize
from tuneline.data.example import Example
from tuneline.devices import processes
from tuneline.devices.device import DTYPES, current_device
from tuneline.devices.streaming import blocks, outside_blocks
from tuneline.engine.batching import group_padded
from tuneline.engine.layout import Layout
from tuneline.engine.packing.head import selective_log_softmax
from tuneline.engine.padded import padded_logits, target_ids
from tuneline.engine.reload_check import fingerprint_logits, probe_example, require_same_logits
from tuneline.engine.training.checkpoints import as_os_error
from tuneline.errors import UserError
from tuneline.evaluation.intervals import Scores, before_and_after
from tuneline.evaluation.tokens import token_loss
from tuneline.models.describe import head_of
from tuneline.models.load import skeleton
from tuneline.models.locate import ADAPTER_CONFIG, ModelRef
from tuneline.models.merge import load_for_one_pass, save_merged
from tuneline.recipe.schema import upstream
from tuneline.stages.base import Paths, Stage
from tuneline.stages.earlier import earlier_stages

_PROBE = "The merged model has to say what the adapter said, 1 2 3."
_SCORED_TOKENS, _BATCH_TOKENS = 4096, 1024  # each batch takes the whole model through memory
_MOST_LOSS = 0.01  # by which rounding the sum may change it, either way: after DPO it has the rejected replies' too


class Merge(Stage):
    def plan(self) -> dict[str, Any]:
        if self.job.model_ref and not self.job.model_ref.base() and not upstream(self.spec):
            raise UserError(f"{self.job.model_ref.name} is not an adapter, so there is nothing to merge")
        adapter = self.job.model_ref and self.job.model_ref.read(ADAPTER_CONFIG)
        if adapter and "num_virtual_tokens" in adapter:
            raise UserError(
                f"a {adapter['peft_type']} adapter adds tokens and changes no weight, so it cannot be merged"
            )
        head: Any = head_of(self.job.model_ref) if self.job.model_ref else getattr(self.job.pending, "head", "bare")
        model = skeleton(self.config, head, (), self.job.trust_remote_code)
        parameters, number = model.num_parameters(), DTYPES[self._precision(self.spec.precision)].itemsize
        held = parameters
        if self._precision(self.spec.precision) == self._precision():  # and so the base is only mapped into memory
            largest = max((sum(map(Tensor.numel, block.parameters())) for block in blocks(model).values()), default=0)
            held = min(parameters, sum(map(Tensor.numel, outside_blocks(model))) + 3 * largest)
        memory = int(1.25 * held * number) + 2**30
        return {"parameters": parameters, "memory_bytes": memory, "disk_bytes": parameters * number}

    def _precision(self, chosen: str = "auto") -> str:
        stored = [name for name, dtype in DTYPES.items() if dtype == self.config.dtype]
        return (stored or ["fp32"])[0] if chosen == "auto" else chosen

    def run(self, paths: Paths) -> dict[str, Any]:
        _, stage, examples = next(earlier_stages(self.job, _SCORED_TOKENS), (None, None, None))
        return processes.once(lambda: as_os_error(lambda: self._merge(paths.model, stage, examples)))

    def _merge(self, folder: Path, stage: Any, examples: Examples | None) -> dict[str, Any]:
        """The adapter, the sum and the saved result go through memory one after another, a block at a time.

        They are scored on `examples`, which are test examples of the `stage` that trained the adapter.
        """
        adapter = self.job.model_ref
        assert adapter
        head = head_of(adapter)
        probe = [probe_example(np.array(tokenize(self.tokenizer, [_PROBE], special_tokens=True)[0][:16]), head)]

        def loaded(model_ref: ModelRef, stored: str) -> tuple[Any, Layout, str, Scores]:
            """With the precision that it computes in: half weights are widened where the device would emulate them."""
            current_device().release_memory()
            precision = stored if examples is None or current_device().computes_in(stored) else "fp32"
            model = load_for_one_pass(model_ref, head, widen=precision != stored)
            layout = Layout.of(model, head)
            if examples is None:
                return model, layout, precision, Scores()
            with torch.no_grad(), current_device().autocast(precision):
                log_probs = _log_probs(model, layout, list(stage.held_out(examples)))
            return model, layout, precision, token_loss(examples.rows, log_probs, perplexity=False)

        model, layout, precision, before = loaded(adapter, self._precision())
        logits = fingerprint_logits(model, layout, probe, precision)
        for saved in dict.fromkeys([self._precision(self.spec.precision), *["fp32"] * (self.spec.precision == "auto")]):
            model = None
            current_device().release_memory()
            shutil.rmtree(folder, ignore_errors=True)
            save_merged(adapter, folder, DTYPES[saved])
            self.job.require_unchanged_model()
            model, _, precision, after = loaded(ModelRef(str(folder), None, adapter.trust_remote_code), saved)
            coarsest = self._precision() if saved == "fp32" else saved  # which says how much rounding explains
            require_same_logits(model, layout, probe, logits | {"precision": coarsest}, folder, precision)
            if (change := abs(after.values.get("loss", 0) - before.values.get("loss", 0))) <= _MOST_LOSS:
                break
            say(f"  in {saved} the merged model's held-out loss is {change:.3f} from the adapter's")
        report = before_and_after(before, after) | {"precision": saved, "warnings": [], "findings": []}
        if change > _MOST_LOSS:
            advice = " Try `precision: fp32`." * (saved != "fp32")
            report["findings"] = [f"Merging changed the held-out loss by {change:.3f}.{advice}"]
        return report


def _log_probs(model: Any, layout: Layout, examples: list[Example]) -> list[np.ndarray]:
    """As a `Scorer` gives them, but in this process alone, and keeping no copy of a weight."""
    device, sizes = current_device().torch_device, [example.num_tokens for example in examples]
    found: dict[int, Tensor] = {}
    for indices in group_padded(sorted(range(len(sizes)), key=lambda at: -sizes[at]), sizes, _BATCH_TOKENS):
        batch = [examples[index] for index in indices]
        values = selective_log_softmax(padded_logits(model, batch, layout, device), target_ids(batch, device))
        found |= dict(zip(indices, values.cpu().split([len(example.target_ids) for example in batch]), strict=True))
    return [found[index].numpy() for index in range(len(examples))]
