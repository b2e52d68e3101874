"""An adapter added into its base, giving a model that needs no peft."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from tuneline.data.encoding.text import tokenize
from tuneline.devices import processes
from tuneline.devices.device import DTYPES, current_device
from tuneline.devices.streaming import blocks, outside_blocks
from tuneline.engine.layout import Layout
from tuneline.engine.reload_check import fingerprint_logits, probe_example, require_same_logits
from tuneline.engine.training.checkpoints import as_os_error
from tuneline.errors import UserError
from tuneline.models.describe import head_of
from tuneline.models.load import skeleton
from tuneline.models.locate import ADAPTER_CONFIG, ModelRef
from tuneline.models.merge import load_for_one_pass, save_merged
from tuneline.recipe.schema import upstream
from tuneline.stages.base import Paths, Stage

_PROBE = "The merged model has to say what the adapter said, 1 2 3."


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
        processes.once(lambda: as_os_error(lambda: self._merge(paths.model)))
        return {}

    def _merge(self, folder: Path) -> None:
        """The adapter, the sum and the saved result go through memory one after another, a block at a time."""
        adapter = self.job.model_ref
        assert adapter
        head, saved = head_of(adapter), self._precision(self.spec.precision)
        probe = [probe_example(np.array(tokenize(self.tokenizer, [_PROBE], special_tokens=True)[0][:16]), head)]

        model = load_for_one_pass(adapter, head)
        layout = Layout.of(model, head)
        expected = fingerprint_logits(model, layout, probe, self._precision())
        del model
        current_device().release_memory()

        shutil.rmtree(folder, ignore_errors=True)
        save_merged(adapter, folder, DTYPES[saved])
        self.job.require_unchanged_model()
        current_device().release_memory()
        model = load_for_one_pass(ModelRef(str(folder), None, adapter.trust_remote_code), head)
        require_same_logits(model, layout, probe, expected, folder, saved)
