"""The two checks against silent error: packed equals plain, and what was saved equals what was trained."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tuneline import hardware, launch
from tuneline.data.examples import Example
from tuneline.engine.attention import Unpackable
from tuneline.engine.batch import Layout, all_targets, pack
from tuneline.engine.forward import PackedModel
from tuneline.engine.head import pick
from tuneline.engine.padded import padded_logits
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
    model, layout, device = packed.model.eval(), packed.layout, hardware.device()
    # On a GPU half precision has a kernel of its own, and that is the one to check.
    precision = precision if device.type == "cuda" else checking_precision(model, precision)
    fused = packed.output is not None
    with torch.no_grad(), hardware.autocast(precision):
        alone = (
            (padded_logits(model, [example], layout, device), all_targets([example], device)) for example in sample
        )
        expected = torch.cat([pick(*scored) if fused else scored[0] for scored in alone])
        try:
            with packed.active():
                actual = (packed.log_probs if fused else packed.logits)(pack(sample, layout, device))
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
    with torch.no_grad(), hardware.autocast(precision):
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
