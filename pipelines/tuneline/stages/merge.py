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
from tuneline.models.locate import Location, write_notes
from tuneline.models.merge import load_merged
from tuneline.recipe.schema import upstream
from tuneline.stages.base import Stage

_PROBE = "The merged model has to say what the adapter said, 1 2 3."


class Merge(Stage):
    def plan(self) -> dict[str, Any]:
        if self.job.location and not self.job.location.base() and not upstream(self.spec):
            raise UserError(f"{self.job.location.name} is not an adapter, so there is nothing to merge")
        head = head_of(self.job.location) if self.job.location else getattr(self.job.pending, "head", "bare")
        parameters = skeleton(self.config, head, (), self.job.trust_remote_code).num_parameters()
        dtype = hardware.DTYPES.get(self.spec.precision) or self.config.dtype or hardware.DTYPES["fp32"]
        size = parameters * dtype.itemsize
        return {"parameters": parameters, "memory_bytes": int(1.25 * size) + 2**30, "disk_bytes": size}

    def run(self, model_folder: Path, checkpoints: Path) -> dict[str, Any]:
        processes.once(lambda: as_os_error(lambda: self._merge(model_folder)))
        return {}

    def _merge(self, folder: Path) -> None:
        """Only one copy of the model is in memory at a time."""
        adapter = self.job.location
        assert adapter
        head, stored = head_of(adapter), self.config.dtype
        dtype = hardware.DTYPES.get(self.spec.precision) or stored or hardware.DTYPES["fp32"]
        precision = next(name for name, known in hardware.DTYPES.items() if known == (stored or dtype))
        ids = np.array(tokenize(self.tokenizer, [_PROBE], special_tokens=True)[0][:16])
        probe = [Example(ids, [0] if head == "sequence" else np.append(IGNORE if head == "causal" else 0, ids[1:]))]

        model = load_for_inference(adapter, head, precision)
        layout = Layout.of(model, head)
        expected = fingerprint_logits(model, layout, probe, precision)
        del model
        hardware.release_memory()

        shutil.rmtree(folder, ignore_errors=True)
        # Loading in the wider of the two dtypes keeps the sum from being rounded twice.
        model = load_merged(adapter, head, dtype if stored is None or dtype.itemsize >= stored.itemsize else stored).to(
            dtype
        )
        model.save_pretrained(folder, max_shard_size="2GB")
        self.tokenizer.save_pretrained(folder)
        write_notes(folder, None, start=adapter.notes.get("start"), head=head, scoring=adapter.notes.get("scoring", {}))
        del model
        hardware.release_memory()

        saved = next(name for name, known in hardware.DTYPES.items() if known == dtype)
        model = load_for_inference(Location(str(folder), None, adapter.trust_remote_code), head, saved)
        require_same_logits(
            model, layout, probe, expected | {"precision": saved} if saved != "fp32" else expected, folder
        )
