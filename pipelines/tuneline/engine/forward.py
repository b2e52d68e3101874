"""A stock model's own forward pass on a packed row, with its head seeing only the scored positions.

Everything happens in hooks inside that pass, so DDP's gradient sync, FSDP's gathers and autocast all apply.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from tuneline.engine.attention import PACKED, Unpackable
from tuneline.engine.batch import Batch, Layout
from tuneline.engine.head import pick, target_log_probs
from tuneline.engine.shortcuts import faster_layers, narrow_ending, shadowed
from tuneline.models.describe import Head

_LOGIT_ADJUSTMENTS = (
    "final_logit_softcapping",
    "logit_scale",
    "logits_scaling",
    "output_multiplier",
    "lm_head_multiplier",
)


class PackedModel:
    """`call` is the model as the Trainer has wrapped it, if it has."""

    scored: Tensor  # of the latest pass, whose backward pass may compute a block again

    def __init__(self, model: Any, head: Head) -> None:
        self.model = self.call = model
        self.inner = model.get_base_model() if hasattr(model, "peft_config") else model
        self.layout = Layout.of(self.inner, head)
        config = self.inner.config
        if head == "seq2seq" and config.model_type != "tuneline":
            raise Unpackable("of the encoder-decoders, only tuneline's own is packed")
        if getattr(config, "router_aux_loss_coef", 0):
            raise Unpackable("its experts have a loss of their own")
        output = self.inner.get_output_embeddings() if head in ("causal", "masked", "seq2seq") else None
        adjusted = any(getattr(config, name, None) not in (None, 1) for name in _LOGIT_ADJUSTMENTS)
        self.output = output if type(output) is nn.Linear and not adjusted else None

    @contextmanager
    def active(self) -> Iterator[None]:
        """Use packed attention and faster equivalents of a few small layers. The backward pass needs them too."""
        with ExitStack() as stack:
            stack.callback(self.inner.set_attn_implementation, self.inner.config._attn_implementation)
            self.inner.set_attn_implementation(PACKED)
            if self.inner.config._attn_implementation != PACKED:
                raise Unpackable("it does not use transformers' attention interface")
            with faster_layers(self.inner), narrow_ending(self.inner, lambda: self.scored):
                yield

    def log_probs(self, batch: Batch, smoothing: float = 0.0) -> Tensor:
        """[S], in fp32."""
        if (output := self.output) is None:
            return pick(self.logits(batch), batch.targets, smoothing)

        def fused(hidden: Tensor) -> Tensor:
            log_probs = target_log_probs(hidden.squeeze(0), output.weight, output.bias, batch.targets, smoothing)
            return log_probs[None, :, None]

        with shadowed(output, "forward", fused):
            return self.logits(batch).flatten()

    def logits(self, batch: Batch) -> Tensor:
        """[S, V]; for a model without a head, its vectors [S, D]."""
        head, self.scored = self.layout.head, batch.scored
        options = {"use_cache": False} if head in ("causal", "seq2seq") or self.layout.pooled == "last" else {}
        with self._narrowing(batch):
            output = self.call(**batch.inputs, packing=batch.packing, **options)
        if not batch.packing.used:
            raise Unpackable("it has no attention layers")
        return (output.last_hidden_state if head == "bare" else output.logits).reshape(len(batch.scored), -1)

    def _narrowing(self, batch: Batch) -> Any:
        """A hook that hands the head just the scored vectors, in the shape it expects."""
        scored, pooled = batch.scored, self.layout.pooled if self.layout.head == "sequence" else None

        def tokens(backbone: nn.Module, args: Any, output: Any) -> None:
            hidden = output.last_hidden_state.squeeze(0).index_select(0, scored.flatten())
            output.last_hidden_state = hidden[:, None] if pooled else hidden[None]  # [N, 1, D] or [1, S, D]
            if pooled and getattr(output, "pooler_output", None) is not None:
                output.pooler_output = backbone.pooler(output.last_hidden_state)  # type: ignore[operator]

        def whole_texts(classifier: nn.Module, args: Any) -> tuple[Tensor, Tensor]:
            return args[0].squeeze(0)[scored], scored >= 0

        def last_tokens(score: nn.Module, args: Any, logits: Tensor) -> Tensor:
            # The model goes on to take one position of the row, so every position is given all the texts' logits.
            return logits[0, scored].flatten().expand(*logits.shape[:2], -1)

        if pooled == "all":
            return self.inner.classifier.register_forward_pre_hook(whole_texts)
        if pooled == "last":
            return self.inner.score.register_forward_hook(last_tokens)
        backbone = self.inner.get_decoder() if self.layout.head == "seq2seq" else self.inner.base_model
        return backbone.register_forward_hook(tokens)
