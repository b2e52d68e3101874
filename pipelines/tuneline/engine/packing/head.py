"""Log-probabilities of the targets, straight from the vectors, without ever holding [S, V] in fp32."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, log_softmax

from tuneline.devices.device import current_device
from tuneline.models.tokens import without_token_adapter
from tuneline.objectives.base import IGNORE
from tuneline.patching import patch_attrs

_TILE = 2**27  # logits that are held at once; more than that are computed again in the backward pass
_TINY, _HUGE = 2**-20, 2**60  # inputs on which a soft cap is the identity, and a constant


def selective_log_softmax(logits: Tensor, targets: Tensor, smoothing: float = 0.0, temperature: float = 1.0) -> Tensor:
    """[S, V], [S] -> [S]: each target's log-probability, 0 for IGNORE. The plain form of `FusedHead.log_probs`."""
    scaled = logits.float() if temperature == 1 else logits.float() / temperature
    return -torch.nn.functional.cross_entropy(scaled, targets, reduction="none", label_smoothing=smoothing)


@dataclass(frozen=True)
class FusedHead:
    """A linear output layer, and what the model does after it: logits = softcap * tanh(scale * x / softcap)."""

    layer: nn.Linear
    scale: float = 1.0
    softcap: float | None = None

    @classmethod
    def of(cls, model: Any) -> FusedHead | None:
        """Measured, by having the layer give known values: each family has its own settings for this, some nested.

        None if the model does anything else to them.
        """
        layer = model.get_output_embeddings()
        if type(without_token_adapter(layer)) is not nn.Linear or layer.out_features < 3:
            return None
        given = torch.linspace(-60, 60, layer.out_features, device=layer.weight.device)
        given[:2] = given.new_tensor([_TINY, _HUGE])
        ids = torch.ones((1, 1), dtype=torch.long, device=layer.weight.device)
        inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})
        uncached = {"use_cache": False} if model.can_generate() else {}
        skipped = [(module, "training", False) for module in model.modules()]
        half = {weight.dtype for weight in model.parameters()} & {torch.bfloat16, torch.float16}  # frozen layers
        autocast = torch.autocast(ids.device.type, next(iter(half), None), enabled=bool(half))
        patches = [(layer, "forward", lambda _: given[None, None].clone()), *skipped]
        with torch.no_grad(), autocast, patch_attrs(patches):
            logits = model(**inputs, **uncached).logits.flatten().float()
        if logits.shape != given.shape:
            return None
        scale, limit = logits[0].item() / _TINY, logits[1].item()
        head = cls(layer, scale, limit if limit < _HUGE**0.5 else None)
        return head if scale > 0 and torch.allclose(head.transform(given), logits, rtol=1e-5, atol=1e-6) else None

    def at(self, temperature: float) -> FusedHead:
        """The head whose logits are these, divided by `temperature`."""
        return FusedHead(self.layer, self.scale / temperature, self.softcap and self.softcap / temperature)

    def transform(self, outputs: Tensor) -> Tensor:
        scaled = outputs if self.scale == 1 else outputs.float() * self.scale
        return (scaled.float() / self.softcap).tanh() * self.softcap if self.softcap else scaled

    def log_probs(self, hidden: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        """[S, D], [S] -> [S], equal to `selective_log_softmax` of the model's logits."""
        weight, bias = self.layer.weight, self.layer.bias
        hidden = hidden.to(product_dtype(weight))
        with torch.autocast(hidden.device.type, enabled=False):
            return _Head.apply(hidden, weight, bias, targets, self, smoothing, torch.is_grad_enabled())

    @contextmanager
    def giving_log_probs(self, model: Any, targets: Tensor, smoothing: float) -> Iterator[None]:
        """For one call, after which the model's `logits` are those log-probabilities.

        They leave the layer as its output, so that ZeRO-3's hooks gather its weight again for the backward pass.
        """
        model_forward, results = model.forward, []

        def layer_forward(hidden: Tensor) -> Tensor:
            return self.log_probs(hidden.squeeze(0), targets, smoothing)

        def put_aside(layer: nn.Module, args: Any, log_probs: Tensor) -> Tensor:
            results.append(log_probs)
            return args[0].new_zeros((1, 1, 1))  # for the model to scale and cap

        def forward(*args: Any, **kwargs: Any) -> Any:
            output = model_forward(*args, **kwargs)
            output.logits = results.pop()
            return output

        patches = [(self.layer, "forward", layer_forward), (model, "forward", forward)]
        with patch_attrs(patches), self.layer.register_forward_hook(put_aside):
            yield

    def for_product(self, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        """The layer's weight and bias in the dtype of the product, with as many rows as the device's kernels like."""
        weight, bias, device = self.layer.weight, self.layer.bias, current_device()
        vocab = len(weight)
        extra = 0 if self.softcap else -vocab % device.vocab_multiple  # a cap would lift the extra rows from -inf
        if weight.dtype == dtype and not extra:
            return weight, None if bias is None else bias.to(dtype)
        product = weight.new_empty((vocab + extra, weight.shape[1]), dtype=dtype)
        # Softmax ignores what all rows have in common, unless a cap comes first. GPT-2's rows share so much that its
        # logits lie near -100, where bf16 counts in halves. Without it they lie near 0.
        common = weight[::64].mean(0) * (weight.dtype != dtype and not self.softcap)
        rows = max(1, device.softmax_chunk // weight.shape[1])
        for part, rounded in zip(weight.split(rows), product[:vocab].split(rows), strict=True):
            torch.sub(part, common, out=rounded)
        product[vocab:] = 0
        if extra:
            own = weight.new_zeros(vocab) if bias is None else bias
            return product, nn.functional.pad(own, (0, extra), value=-torch.inf).to(dtype)
        return product, None if bias is None else bias.to(dtype)


def product_dtype(weight: Tensor) -> torch.dtype:
    device = weight.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        head: FusedHead,
        smoothing: float,
        training: bool,
    ) -> Tensor:
        ctx.head, ctx.smoothing = head, smoothing
        weight, bias = head.for_product(hidden.dtype)
        ctx.rows = max(1, _TILE // len(weight))
        keep = training and len(hidden) <= ctx.rows
        log_probs = []
        for vectors, wanted in zip(hidden.split(ctx.rows), targets.split(ctx.rows), strict=True):
            logits = linear(vectors, weight, bias)
            log_probs.append(_softmax_in_place(logits, wanted, head, smoothing, to_gradient=keep))
        ctx.save_for_backward(hidden, weight, bias, targets, logits if keep else None)
        return torch.cat(log_probs).masked_fill_(targets == IGNORE, 0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, kept = ctx.saved_tensors
        # Scaling the two small matrices spares a sweep over [S, V].
        scales = -ctx.head.scale * gradient.masked_fill(targets == IGNORE, 0)[:, None]
        for_hidden, for_weight, for_bias, vocab = [], None, None, ctx.head.layer.out_features
        for vectors, wanted, scale in zip(*(part.split(ctx.rows) for part in (hidden, targets, scales)), strict=True):
            grad_logits = kept
            if grad_logits is None:
                grad_logits = linear(vectors, weight, bias)
                _softmax_in_place(grad_logits, wanted, ctx.head, ctx.smoothing, to_gradient=True)
            for_hidden.append((grad_logits @ weight * scale).to(hidden.dtype))
            if ctx.needs_input_grad[1]:
                for_weight = _sum(for_weight, (grad_logits.T @ (vectors * scale).to(grad_logits.dtype))[:vocab])
            if ctx.needs_input_grad[2]:
                for_bias = _sum(for_bias, (scale.T.to(grad_logits.dtype) @ grad_logits)[0, :vocab])
        return torch.cat(for_hidden), for_weight, for_bias, None, None, None, None


def _sum(total: Tensor | None, term: Tensor) -> Tensor:
    return term if total is None else total.float().add_(term)


def _softmax_in_place(outputs: Tensor, targets: Tensor, head: FusedHead, smoothing: float, to_gradient: bool) -> Tensor:
    """The targets' log-probabilities. With `to_gradient`, the outputs become their negatives' gradient / scale."""
    rows, vocab = max(1, current_device().softmax_chunk // outputs.shape[1]), head.layer.out_features
    picked = []
    for strip, wanted in zip(outputs.split(rows), targets.clamp(min=0)[:, None].split(rows), strict=True):
        logits = head.transform(strip)
        log_probs = log_softmax(logits, -1, dtype=torch.float32)
        own = log_probs.gather(1, wanted)
        picked.append(torch.lerp(own, log_probs[:, :vocab].mean(1, keepdim=True), smoothing) if smoothing else own)
        if to_gradient:
            gradient = log_probs.exp_().scatter_(1, wanted, own.expm1() + smoothing)
            if smoothing:
                gradient.sub_(smoothing / vocab)
            if head.softcap:
                gradient.mul_(1 - (logits / head.softcap).square_())
            strip.copy_(gradient)
    return torch.cat(picked)[:, 0]
