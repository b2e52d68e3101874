"""The two checks against silent error: packed equals plain, and what was saved equals what was trained."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tuneline.data.example import Example
from tuneline.devices import launch
from tuneline.devices.device import current_device
from tuneline.engine.layout import Layout
from tuneline.engine.packing.attention import Unpackable
from tuneline.engine.packing.batch import pack
from tuneline.engine.packing.head import selective_log_softmax
from tuneline.engine.packing.model import PackedModel
from tuneline.engine.padded import padded_logits, target_ids
from tuneline.errors import UserError

_LOGITS_KEPT = 20_000


def disagreement(actual: Tensor, expected: Tensor, exact: bool) -> str | None:
    """Whether two sets of scores differ by more than rounding explains, measured against their own spread."""
    actual, expected = actual.float().flatten(), expected.float().flatten()
    gap = (actual - expected).square().mean().sqrt().item()
    spread = expected.std(correction=0).item()
    allowed = 1e-3 * spread + 1e-5 if exact else 0.1 * spread + 5e-3
    return None if gap <= allowed else f"they differ by {gap:.2g}, where rounding explains {allowed:.2g}"


def checking_precision(model: Any, precision: str) -> str:
    """fp32 if the weights allow it, since a check is sharpest there."""
    return "fp32" if all(weight.dtype == torch.float32 for weight in model.parameters()) else precision


def verified(packed: PackedModel, precision: str, sample: Sequence[Example]) -> PackedModel:
    """The start-up check: a packed row against each of its examples alone."""
    model, layout, device = packed.model.eval(), packed.layout, current_device()
    # With flash attention, half precision has a kernel of its own, and that is the one to check.
    precision = precision if device.has_flash_attention else checking_precision(model, precision)
    fused = packed.output_layer is not None

    def alone(example: Example) -> Tensor:
        logits = padded_logits(model, [example], layout, device.torch_device)
        return selective_log_softmax(logits, target_ids([example], logits.device)) if fused else logits

    with torch.no_grad(), device.autocast(precision):
        expected, batch = torch.cat(list(map(alone, sample))), pack(sample, layout, device)
        try:
            with packed.active():
                actual = packed.log_probs(batch) if fused else packed.logits(batch.row)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError, ValueError, IndexError, AttributeError) as error:
            raise Unpackable(f"it fails on a packed row ({error})") from error
    if not expected.isfinite().all():
        raise UserError(f"the model's scores are not finite in {precision}: its weights are damaged or overflow")
    exact = precision == "fp32" and not getattr(model, "is_loaded_in_8bit", False)
    if problem := disagreement(actual, expected, exact):
        raise Unpackable(f"its packed and plain scores are not the same: {problem}")
    return packed


def fingerprint_logits(model: Any, layout: Layout, sample: Sequence[Example], precision: str) -> dict[str, Any]:
    """An even spread of the model's logits, small enough to keep while the model makes room for its reloaded self."""
    precision = precision if launch.is_sharded() else checking_precision(model, precision)
    with torch.no_grad(), current_device().autocast(precision):
        logits = padded_logits(model.eval(), sample, layout, next(model.parameters()).device).float()
    spread = (logits - logits.mean(-1, keepdim=True)).flatten()[:: 1 + logits.numel() // _LOGITS_KEPT]
    return {"precision": precision, "values": spread.tolist()}


def require_same_logits(
    model: Any, layout: Layout, sample: Sequence[Example], expected: dict[str, Any], folder: Path, precision: str
) -> None:
    actual = fingerprint_logits(model, layout, sample, precision)
    exact = actual["precision"] == expected["precision"] == "fp32"
    if problem := disagreement(torch.tensor(actual["values"]), torch.tensor(expected["values"]), exact):
        raise UserError(f"the model saved in {folder} does not give the logits that it gave before saving: {problem}")
