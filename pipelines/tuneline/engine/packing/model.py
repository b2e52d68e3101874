"""A stock model's own forward pass on a packed row, with its head seeing only the positions in the loss.

Everything happens inside that pass, so DDP's gradient sync, FSDP's gathers and autocast all apply. What depends on the
row either travels with the call as `packing`, or is put on the model for that call alone, outside any block that
activation checkpointing could run again.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from copy import copy
from typing import Any

from torch import Tensor, nn

from tuneline.engine.layout import Layout
from tuneline.engine.packing import recurrent
from tuneline.engine.packing.attention import Unpackable, attention_patches
from tuneline.engine.packing.batch import Batch, PackedRow
from tuneline.engine.packing.head import FusedHead, selective_log_softmax
from tuneline.engine.packing.recognition import require_recognised
from tuneline.engine.packing.rope import long_rope_limit, rope_by_example
from tuneline.engine.packing.shortcuts import LastFeedForward, faster_layers
from tuneline.engine.router import RouterLoss
from tuneline.models.describe import Head
from tuneline.models.load import without_adapter
from tuneline.objectives.base import Needs
from tuneline.patching import Patch, patch_attrs


class PackedModel:
    def __init__(self, model: Any, head: Head) -> None:
        self.model = self.wrapped = model
        self.inner = without_adapter(model)
        if any(config.is_prompt_learning for config in getattr(model, "peft_config", {}).values()):
            raise Unpackable("its adapter puts tokens of its own before each example")
        require_recognised(self.inner, head)
        self.layout = Layout.of(self.inner, head)
        self.router_loss = RouterLoss.of(self.inner, head)
        self.fused_head = FusedHead.of(self.inner) if head in ("causal", "masked", "seq2seq") else None
        self.is_recurrent = bool(recurrent.recurrent_layers(self.inner))
        self.decodes = head == "causal" and not self.is_recurrent  # whether our KV cache holds all of its state
        self._long_rope_limit = long_rope_limit(self.inner)
        self._last_feed_forward = None if self.router_loss else LastFeedForward.of(self.inner)
        self._patches = [*attention_patches(self.inner), *faster_layers(self.inner)]
        self.run_recurrent_layers(recurrent.on_padded_paths)

    def run_recurrent_layers(self, run: Callable[..., Tensor]) -> None:
        self._recurrent_patches = recurrent.recurrent_patches(self.inner, run)

    @property
    def reads_only_tensors(self) -> bool:
        """Whether a forward pass knows its batch only through `Batch.tensors`, as a CUDA graph's must."""
        return not (self.is_recurrent or self.router_loss or self._long_rope_limit)

    def called_through(self, wrapped: Any) -> PackedModel:
        """The same, for the model as DDP, FSDP or DeepSpeed has wrapped it."""
        other = copy(self)
        other.wrapped = wrapped
        return other

    def active(self) -> AbstractContextManager[None]:
        """Put the packed forms of the model's layers in place. The backward pass needs them too."""
        return patch_attrs([*self._patches, *self._recurrent_patches])

    def logits(self, row: PackedRow, output_layer: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """[S, V]; for a model without a head, its vectors [S, D]. `output_layer` stands in for the model's own."""
        patches = [(self.inner.get_output_embeddings(), "forward", output_layer)] if output_layer else []
        return self._forward(row, patches)[0]

    def log_probs(self, batch: Batch, temperature: float = 1.0) -> Tensor:
        """[S], in fp32."""
        return self._outputs(batch, Needs(temperature=temperature))[0]

    def training_outputs(self, batch: Batch, needs: Needs) -> tuple[Tensor, Tensor | None]:
        """What an objective needs, and the router's loss if there is one."""
        if self.router_loss is None:
            return self._outputs(batch, needs)[0], None
        values, output = self._outputs(batch, needs, output_router_logits=True)
        return values, self.router_loss(output, batch.row.packing.own.paths_through())

    def _outputs(self, batch: Batch, needs: Needs, **options: Any) -> tuple[Tensor, Any]:
        ids, smoothing = batch.targets.ids, needs.label_smoothing
        if self.fused_head and not needs.logits:
            with self.fused_head.at(needs.temperature).giving_log_probs(self.inner, ids, smoothing):
                log_probs, output = self._forward(batch.row, [], **options)
            return log_probs.flatten(), output
        logits, output = self._forward(batch.row, [], **options)
        return logits if needs.logits else selective_log_softmax(logits, ids, smoothing, needs.temperature), output

    def _forward(self, row: PackedRow, patches: list[Patch], **options: Any) -> tuple[Tensor, Any]:
        head, positions, segments = self.layout.head, row.output_positions, row.packing.own
        if head in ("causal", "seq2seq") or self.layout.pooled == "last":
            options["use_cache"] = False
        if self._last_feed_forward:
            patches = patches + self._last_feed_forward.only_at(positions, segments.queries.sum())
        if self._long_rope_limit:
            patches = patches + rope_by_example(self.inner, self._long_rope_limit, segments, row.example_ids)
        with self._selecting(positions), patch_attrs(patches):
            output = self.wrapped(**row.inputs, packing=row.packing, **options)
        if not row.packing.used:
            raise Unpackable("none of its layers is told where the examples begin")
        return (output.last_hidden_state if head == "bare" else output.logits).reshape(len(positions), -1), output

    def _selecting(self, positions: Tensor) -> Any:
        """A hook that hands the head just the vectors at `positions`, in the shape it expects."""
        pooled = self.layout.pooled if self.layout.head == "sequence" else None

        def tokens(backbone: nn.Module, args: Any, output: Any) -> None:
            hidden = output.last_hidden_state.squeeze(0).index_select(0, positions.flatten())
            output.last_hidden_state = hidden[:, None] if pooled else hidden[None]  # [N, 1, D] or [1, S, D]
            if pooled and getattr(output, "pooler_output", None) is not None:
                output.pooler_output = backbone.pooler(output.last_hidden_state)  # type: ignore[operator]

        def means(backbone: nn.Module, args: Any, output: Any) -> None:
            real = (positions >= 0)[..., None]
            sums = (output.last_hidden_state.squeeze(0)[positions] * real).sum(1, keepdim=True)
            output.last_hidden_state = sums / real.sum(1, keepdim=True)  # [N, 1, D], whose mean the head then takes

        def whole_texts(classifier: nn.Module, args: Any) -> tuple[Tensor, Tensor]:
            return args[0].squeeze(0)[positions], positions >= 0

        def last_tokens(score: nn.Module, args: Any, logits: Tensor) -> Tensor:
            # The model goes on to take one position of the row, so every position is given all the texts' logits.
            return logits[0, positions].flatten().expand(*logits.shape[:2], -1)

        if pooled == "all":
            return self.inner.classifier.register_forward_pre_hook(whole_texts)
        if pooled == "last":
            return self.inner.score.register_forward_hook(last_tokens)
        backbone = self.inner if self.layout.head == "seq2seq" else self.inner.base_model
        if self.layout.head in ("causal", "seq2seq"):
            backbone = backbone.get_decoder()
        return backbone.register_forward_hook(means if pooled == "mean" else tokens)
