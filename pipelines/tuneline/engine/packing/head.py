"""Log-probabilities of the targets, straight from the vectors, without ever holding [S, V] in fp32."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, log_softmax

from tuneline.devices.device import current_device
from tuneline.objectives.base import IGNORE

_TILE = 2**27  # logits that are held at once; more than that are computed again in the backward pass


def selective_log_softmax(logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
    """[S, V], [S] -> [S]: each target's log-probability, 0 for IGNORE. The plain form of `fused_log_probs`."""
    return -torch.nn.functional.cross_entropy(logits.float(), targets, reduction="none", label_smoothing=smoothing)


def fused_log_probs(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, smoothing: float = 0.0
) -> Tensor:
    """[S, D], [V, D], [V], [S] -> [S], equal to `selective_log_softmax` of `linear(hidden, weight, bias)`."""
    hidden = hidden.to(product_dtype(weight))
    with torch.autocast(hidden.device.type, enabled=False):
        return _Head.apply(hidden, weight, bias, targets, smoothing, torch.is_grad_enabled())


def product_dtype(weight: Tensor) -> torch.dtype:
    device = weight.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, smoothing: float, training: bool
    ) -> Tensor:
        ctx.vocab, ctx.smoothing = len(weight), smoothing
        weight, bias = for_product(weight, bias, hidden.dtype)
        ctx.rows = max(1, _TILE // len(weight))
        keep = training and len(hidden) <= ctx.rows
        log_probs = []
        for vectors, wanted in zip(hidden.split(ctx.rows), targets.split(ctx.rows), strict=True):
            logits = linear(vectors, weight, bias)
            log_probs.append(_softmax_in_place(logits, wanted, ctx.vocab, smoothing, grad_logits=keep))
        ctx.save_for_backward(hidden, weight, bias, targets, logits if keep else None)
        return torch.cat(log_probs).masked_fill_(targets == IGNORE, 0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, kept = ctx.saved_tensors
        # Scaling the two small matrices spares a sweep over [S, V].
        scales = -gradient.masked_fill(targets == IGNORE, 0)[:, None]
        for_hidden, for_weight, for_bias = [], None, None
        for vectors, wanted, scale in zip(*(part.split(ctx.rows) for part in (hidden, targets, scales)), strict=True):
            grad_logits = kept
            if grad_logits is None:
                grad_logits = linear(vectors, weight, bias)
                _softmax_in_place(grad_logits, wanted, ctx.vocab, ctx.smoothing, grad_logits=True)
            for_hidden.append((grad_logits @ weight * scale).to(hidden.dtype))
            if ctx.needs_input_grad[1]:
                for_weight = _sum(for_weight, (grad_logits.T @ (vectors * scale).to(grad_logits.dtype))[: ctx.vocab])
            if ctx.needs_input_grad[2]:
                for_bias = _sum(for_bias, (scale.T.to(grad_logits.dtype) @ grad_logits)[0, : ctx.vocab])
        return torch.cat(for_hidden), for_weight, for_bias, None, None, None


def _sum(total: Tensor | None, term: Tensor) -> Tensor:
    return term if total is None else total.float().add_(term)


def for_product(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """The output layer in the dtype of the product, with as many rows as the device's kernels like."""
    vocab = len(weight)
    extra = -vocab % current_device().vocab_multiple
    if weight.dtype == dtype and not extra:
        return weight, None if bias is None else bias.to(dtype)
    product = weight.new_empty((vocab + extra, weight.shape[1]), dtype=dtype)
    # Softmax ignores what all rows have in common. GPT-2's rows share so much that its logits lie near -100, where
    # bf16 counts in halves. Without it they lie near 0.
    common = weight[::64].mean(0) * (weight.dtype != dtype)
    rows = max(1, current_device().softmax_chunk // weight.shape[1])
    for part, rounded in zip(weight.split(rows), product[:vocab].split(rows), strict=True):
        torch.sub(part, common, out=rounded)
    product[vocab:] = 0
    if extra:
        bias = torch.nn.functional.pad(weight.new_zeros(vocab) if bias is None else bias, (0, extra), value=-torch.inf)
    return product, None if bias is None else bias.to(dtype)


def _softmax_in_place(logits: Tensor, targets: Tensor, vocab: int, smoothing: float, grad_logits: bool) -> Tensor:
    """The targets' log-probabilities. With `grad_logits`, the logits become the gradient of their negatives."""
    rows = max(1, current_device().softmax_chunk // logits.shape[1])
    picked = []
    for strip, wanted in zip(logits.split(rows), targets.clamp(min=0)[:, None].split(rows), strict=True):
        log_probs = log_softmax(strip, -1, dtype=torch.float32)
        own = log_probs.gather(1, wanted)
        picked.append(torch.lerp(own, log_probs[:, :vocab].mean(1, keepdim=True), smoothing) if smoothing else own)
        if grad_logits:
            probs = log_probs.exp_().scatter_(1, wanted, own.expm1() + smoothing)
            strip.copy_(probs.sub_(smoothing / vocab) if smoothing else probs)
    return torch.cat(picked)[:, 0]
