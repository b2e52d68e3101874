"""The check that what was saved gives the logits of what was trained."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tuneline.data.example import SOURCE_IDS, Example
from tuneline.devices import launch
from tuneline.devices.device import current_device
from tuneline.devices.sharding import gathered_head
from tuneline.engine.layout import Layout
from tuneline.engine.padded import padded_logits
from tuneline.errors import UserError
from tuneline.models.describe import Head

_LOGITS_KEPT = 20_000


def disagreement(actual: Tensor, expected: Tensor, exact: bool) -> str | None:
    """Whether two sets of scores differ by more than rounding explains, measured against their own spread.

    The median gap counts: rounding can send a few tokens to other experts, while lost training shows at all of them.
    """
    actual, expected = actual.float().flatten(), expected.float().flatten()
    gap = (actual - expected).abs().median().item()
    spread = expected.std(correction=0).item()
    allowed = 1e-3 * spread + 1e-5 if exact else 0.1 * spread + 5e-3
    return None if gap <= allowed else f"they differ by {gap:.2g}, where rounding explains {allowed:.2g}"


def checking_precision(model: Any, precision: str) -> str:
    """fp32 if the weights allow it, since a check is sharpest there."""
    return "fp32" if all(weight.dtype == torch.float32 for weight in model.parameters()) else precision


def probe_example(ids: np.ndarray, head: Head) -> Example:
    """An example of just these tokens, with logits at all that the head has any for."""
    first = np.arange(len(ids)) == 0
    return Example.path(
        ids, first if head == "sequence" else ~first, **({SOURCE_IDS: ids} if head == "seq2seq" else {})
    )


def fingerprint_logits(model: Any, layout: Layout, sample: Sequence[Example], precision: str) -> dict[str, Any]:
    """An even spread of the model's logits, small enough to keep while the model makes room for its reloaded self."""
    precision = precision if launch.is_sharded() else checking_precision(model, precision)
    model.eval()  # DeepSpeed's returns nothing
    with torch.no_grad(), gathered_head(model), current_device().autocast(precision):
        logits = padded_logits(model, sample, layout, current_device().torch_device).float()
    if logits.shape[-1] == 1:  # a lone output, as a reward is, counts by its distance from 0
        logits = torch.cat([logits, -logits], -1)
    spread = (logits - logits.mean(-1, keepdim=True)).flatten()[:: 1 + logits.numel() // _LOGITS_KEPT]
    return {"precision": precision, "values": spread.tolist()}


def require_same_logits(
    model: Any, layout: Layout, sample: Sequence[Example], expected: dict[str, Any], folder: Path, precision: str
) -> None:
    actual = fingerprint_logits(model, layout, sample, precision)
    exact = actual["precision"] == expected["precision"] == "fp32"
    if problem := disagreement(torch.tensor(actual["values"]), torch.tensor(expected["values"]), exact):
        raise UserError(f"the model saved in {folder} does not give the logits that it gave before saving: {problem}")
