"""An adapter added into its base, giving a model that needs no peft."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np

from tuneline import hardware, processes
from tuneline.data.examples import IGNORE, Example
from tuneline.data.text import tokenize
from tuneline.engine.batch import Layout
from tuneline.engine.checkpoints import as_os_error
from tuneline.engine.verify import fingerprint_logits, require_same_logits
from tuneline.errors import UserError
from tuneline.models.describe import head_of
from tuneline.models.load import load_for_inference, skeleton
from tuneline.models.locate import Location
from tuneline.models.merge import save_merged
from tuneline.models.quantize import stop_rounding_inputs
from tuneline.recipe.schema import upstream
from tuneline.stages.base import Stage

_PROBE = "The merged model has to say what the adapter said, 1 2 3."


class Merge(Stage):
    def plan(self) -> dict[str, Any]:
        if self.job.location and not self.job.location.base() and not upstream(self.spec):
            raise UserError(f"{self.job.location.name} is not an adapter, so there is nothing to merge")
        head: Any = head_of(self.job.location) if self.job.location else getattr(self.job.pending, "head", "bare")
        parameters = skeleton(self.config, head, (), self.job.trust_remote_code).num_parameters()
        size = parameters * hardware.DTYPES[self._precision(self.spec.precision)].itemsize
        return {"parameters": parameters, "memory_bytes": int(1.25 * size) + 2**30, "disk_bytes": size}

    def _precision(self, chosen: str = "auto") -> str:
        stored = [name for name, dtype in hardware.DTYPES.items() if dtype == self.config.dtype]
        return (stored or ["fp32"])[0] if chosen == "auto" else chosen

    def run(self, model_folder: Path, checkpoints: Path) -> dict[str, Any]:
        processes.once(lambda: as_os_error(lambda: self._merge(model_folder)))
        return {}

    def _merge(self, folder: Path) -> None:
        """The adapter, the sum and the saved result are in memory one after another, never together."""
        adapter = self.job.location
        assert adapter
        head, saved = head_of(adapter), self._precision(self.spec.precision)
        ids = np.array(tokenize(self.tokenizer, [_PROBE], special_tokens=True)[0][:16])
        probe = [Example(ids, [0] if head == "sequence" else np.append(IGNORE if head == "causal" else 0, ids[1:]))]

        model = load_for_inference(adapter, head, self._precision())
        stop_rounding_inputs(model)
        layout = Layout.of(model, head)
        expected = fingerprint_logits(model, layout, probe, self._precision())
        del model
        hardware.release_memory()

        shutil.rmtree(folder, ignore_errors=True)
        save_merged(adapter, folder, hardware.DTYPES[saved])
        hardware.release_memory()
        model = load_for_inference(Location(str(folder), None, adapter.trust_remote_code), head, saved)
        require_same_logits(model, layout, probe, expected, folder, saved)
