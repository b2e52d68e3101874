"""The stock engines: the collators and losses of TRL's trainers and of the plain `Trainer`, in our loop."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import trl
from datasets import Dataset
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor
from transformers import PrinterCallback, Trainer
from transformers.integrations.neftune import activate_neftune, deactivate_neftune
from trl.trainer import dpo_trainer
from trl.trainer.utils import add_fused_lm_head

from tuneline.data.example import Example
from tuneline.devices.device import current_device
from tuneline.engine.layout import Layout
from tuneline.engine.packing.head import selective_log_softmax
from tuneline.engine.padded import pad
from tuneline.engine.probing import MODEL_ERRORS, probe_tokens
from tuneline.engine.reload_check import disagreement
from tuneline.engine.router import RouterLoss
from tuneline.engine.training.engine import Engine
from tuneline.errors import UserError
from tuneline.models.load import without_adapter
from tuneline.objectives.base import IGNORE, Objective, StockLoss
from tuneline.patching import Patch, patch_attr, patch_attrs


def stock_problem(model: Any, layout: Layout, objective: Objective, precision: str) -> str | None:
    """Why no stock trainer would compute this objective on this model's own scores."""
    if objective.stock_loss() is None:
        return "no stock trainer has this stage's loss"
    if layout.head != "causal":
        return None
    # TRL goes round the model's head, with its own idea of what that does.
    inner, device = without_adapter(model.eval()), current_device()
    if isinstance(inner.get_output_embeddings(), BaseTunerLayer):
        return "TRL would leave the adapter on the output layer out"
    ids = device.tensor(probe_tokens(inner, (1, 8)))
    sharpening = inner.get_decoder().register_forward_hook(_sharpen)
    with torch.no_grad(), device.autocast(precision), patch_attr(inner, "forward", inner.forward), sharpening:
        expected = selective_log_softmax(inner(input_ids=ids, use_cache=False).logits[0, :-1], ids[0, 1:])
        try:
            add_fused_lm_head(inner)
            actual = inner(input_ids=ids, labels=ids, fused_lm_head=True).log_probs[0]
        except MODEL_ERRORS as error:
            return f"TRL fails on it ({error})"
    exact = precision == "fp32" and inner.dtype == torch.float32
    return disagreement(actual, expected, exact) and "TRL does not get the model's own scores from it"


def _sharpen(decoder: Any, args: Any, output: Any) -> None:
    """Makes the logits so large that a soft cap shows, whatever the precision."""
    if hasattr(output, "last_hidden_state"):
        output.last_hidden_state = output.last_hidden_state * 64


class StockEngine(Engine):
    """`sample` shows TRL what kind of rows there will be."""

    def __init__(
        self,
        model: Any,
        layout: Layout,
        objective: Objective,
        arguments: Callable[..., Any],
        tokenizer: Any,
        sample: Example,
    ) -> None:
        stock = objective.stock_loss()
        assert stock
        self.layout, self.stock, self.name = layout, stock, "trl" if layout.head == "causal" else "trainer"
        if layout.head == "causal":
            trainer = _trl_trainer(model, stock, arguments, tokenizer, sample)
        else:
            trainer = Trainer(model, arguments(), compute_loss_func=stock.compute_loss_func)
        trainer.remove_callback(PrinterCallback)
        super().__init__(model, objective, trainer, RouterLoss.of(model, layout.head))

    @contextmanager
    def active(self) -> Iterator[None]:
        with super().active(), ExitStack() as stack:
            if alpha := self.trainer.args.neftune_noise_alpha:
                stack.callback(deactivate_neftune, self.model, activate_neftune(self.model, alpha))
            yield

    def sums(self, wrapped: Any, examples: Sequence[Example]) -> Tensor:
        """The stock means, made sums again."""
        # TRL would gather its metrics, which fails where the processes have unequal numbers of rows.
        alone = [(self.trainer.accelerator, name, lambda values: values) for name in ("gather", "gather_for_metrics")]
        own = [(self.trainer, name, value) for name, value in self.stock.trl_attributes(examples).items()]
        with patch_attrs([*alone, *own]):
            loss = self.trainer.compute_loss(wrapped, self._collate(examples))
        logs: dict[str, float] = {}
        self.trainer.log(logs)  # TRL adds its metrics to them
        self.trainer.state.log_history.clear()
        means = torch.cat([loss[None], loss.new_tensor([logs[name] for name in self.names[1:]])])
        return means * sum(map(self.objective.weight, examples))

    def completion_log_probs(self, wrapped: Any, examples: Sequence[Example]) -> Tensor:
        batch = self._collate(examples)
        labels = batch["input_ids"].masked_fill(batch["completion_mask"] == 0, IGNORE)
        output = wrapped(
            input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], labels=labels, fused_lm_head=True
        )
        return output.log_probs.sum(1).view(-1, len(examples)).T.flatten()  # TRL puts all first completions first

    def _collate(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        if any(((example.weights != 0) & (example.weights != 1)).any() for example in examples):
            raise UserError("the stock trainers cannot weigh tokens, so this stage needs the packed engine")
        if self.layout.head == "causal":
            batch = self.trainer.data_collator([row for example in examples for row in self.stock.trl_rows(example)])
        else:
            batch = pad(examples, self.layout)
        return {name: tensor.to(self.trainer.args.device) for name, tensor in batch.items()}


class _OnlyTheLoss:
    """Turns off what else a TRL trainer does when it is made."""

    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        """The examples are ids already, cut to length with every row counted."""
        return dataset

    def _precompute_ref_logps(self, dataset: Any, *_: Any) -> Any:
        """We score the reference: TRL would reload it by name, or switch an earlier adapter off."""
        return dataset

    def _send_telemetry(self) -> None:
        """A recipe sends nothing anywhere."""


def _trl_trainer(model: Any, stock: StockLoss, arguments: Callable[..., Any], tokenizer: Any, sample: Example) -> Any:
    trainer_class, config_class = (getattr(trl, stock.trl_trainer + part) for part in ("Trainer", "Config"))
    patches: list[Patch] = [
        (dpo_trainer, "is_adapter_zero_initialized", lambda model: True),  # or it would copy the adapter as a reference
        (dpo_trainer, "hash_module", lambda model: ""),  # for its cache of reference scores; shards cannot be hashed
        *((model, f"is_loaded_in_{bits}bit", False) for bits in (4, 8)),  # or it would round the adapter to bf16
    ]
    with patch_attrs(patches):
        return type(trainer_class.__name__, (_OnlyTheLoss, trainer_class), {})(
            model,
            args=arguments(config_class, max_length=None, **stock.trl_config),
            train_dataset=Dataset.from_list(stock.trl_rows(sample)),
            processing_class=tokenizer,
        )
