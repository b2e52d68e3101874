"""A stock model's own forward pass on a packed row, with its head seeing only the positions in the loss.

Everything happens inside that pass, so DDP's gradient sync, FSDP's gathers and autocast all apply. What depends on the
row either travels with the call as `packing`, or is put on the model for that call alone, outside any block that
activation checkpointing could run again.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from copy import copy
from typing import Any

from torch import Tensor, nn

from tuneline.engine.layout import Layout
from tuneline.engine.packing.attention import Unpackable, attention_patches
from tuneline.engine.packing.batch import Batch, PackedRow
from tuneline.engine.packing.head import fused_log_probs, selective_log_softmax
from tuneline.engine.packing.shortcuts import LastFeedForward, faster_layers
from tuneline.models.describe import Head
from tuneline.patching import patch_attr, patch_attrs

_LOGIT_ADJUSTMENTS = (
    "final_logit_softcapping",
    "logit_scale",
    "logits_scaling",
    "output_multiplier",
    "lm_head_multiplier",
)


class PackedModel:
    def __init__(self, model: Any, head: Head) -> None:
        self.model = self.wrapped = model
        self.inner = model.get_base_model() if hasattr(model, "peft_config") else model
        self.layout = Layout.of(self.inner, head)
        config = self.inner.config
        if head == "seq2seq" and config.model_type != "tuneline":
            raise Unpackable("of the encoder-decoders, only tuneline's own is packed")
        if getattr(config, "router_aux_loss_coef", 0):
            raise Unpackable("its experts have a loss of their own")
        output = self.inner.get_output_embeddings() if head in ("causal", "masked", "seq2seq") else None
        adjusted = any(getattr(config, name, None) not in (None, 1) for name in _LOGIT_ADJUSTMENTS)
        self.output_layer = output if type(output) is nn.Linear and not adjusted else None
        self._patches = [*attention_patches(self.inner), *faster_layers(self.inner)]
        self._last_feed_forward = LastFeedForward.of(self.inner)

    def called_through(self, wrapped: Any) -> "PackedModel":
        """The same, for the model as DDP, FSDP or DeepSpeed has wrapped it."""
        other = copy(self)
        other.wrapped = wrapped
        return other

    def active(self) -> AbstractContextManager[None]:
        """Use packed attention and faster equivalents of a few small layers. The backward pass needs them too."""
        return patch_attrs(self._patches)

    def log_probs(self, batch: Batch, label_smoothing: float = 0.0) -> Tensor:
        """[S], in fp32."""
        ids = batch.targets.ids
        if (layer := self.output_layer) is None:
            return selective_log_softmax(self.logits(batch.row), ids, label_smoothing)

        def fused(hidden: Tensor) -> Tensor:
            return fused_log_probs(hidden.squeeze(0), layer.weight, layer.bias, ids, label_smoothing)[None, :, None]

        return self.logits(batch.row, fused).flatten()

    def logits(self, row: PackedRow, output_layer: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """[S, V]; for a model without a head, its vectors [S, D]. `output_layer` stands in for the model's own."""
        head, positions = self.layout.head, row.output_positions
        options = {"use_cache": False} if head in ("causal", "seq2seq") or self.layout.pooled == "last" else {}
        with self._selecting(positions), ExitStack() as stack:
            if output_layer:
                stack.enter_context(patch_attr(self.output_layer, "forward", output_layer))
            if self._last_feed_forward:
                stack.enter_context(self._last_feed_forward.only_at(positions, row.packing.own.queries.sum()))
            output = self.wrapped(**row.inputs, packing=row.packing, **options)
        if not row.packing.used:
            raise Unpackable("it has no attention layers")
        return (output.last_hidden_state if head == "bare" else output.logits).reshape(len(positions), -1)

    def _selecting(self, positions: Tensor) -> Any:
        """A hook that hands the head just the vectors at `positions`, in the shape it expects."""
        pooled = self.layout.pooled if self.layout.head == "sequence" else None

        def tokens(backbone: nn.Module, args: Any, output: Any) -> None:
            hidden = output.last_hidden_state.squeeze(0).index_select(0, positions.flatten())
            output.last_hidden_state = hidden[:, None] if pooled else hidden[None]  # [N, 1, D] or [1, S, D]
            if pooled and getattr(output, "pooler_output", None) is not None:
                output.pooler_output = backbone.pooler(output.last_hidden_state)  # type: ignore[operator]

        def whole_texts(classifier: nn.Module, args: Any) -> tuple[Tensor, Tensor]:
            return args[0].squeeze(0)[positions], positions >= 0

        def last_tokens(score: nn.Module, args: Any, logits: Tensor) -> Tensor:
            # The model goes on to take one position of the row, so every position is given all the texts' logits.
            return logits[0, positions].flatten().expand(*logits.shape[:2], -1)

        if pooled == "all":
            return self.inner.classifier.register_forward_pre_hook(whole_texts)
        if pooled == "last":
            return self.inner.score.register_forward_hook(last_tokens)
        backbone = self.inner.get_decoder() if self.layout.head == "seq2seq" else self.inner.base_model
        return backbone.register_forward_hook(tokens)
