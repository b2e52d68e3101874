"""A reward model, or a classifier, as a reward."""

from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
from torch import Tensor

from tuneline.data.encoding.chat import UNTRAINED
from tuneline.data.encoding.passages import encode_texts
from tuneline.data.encoding.replies import Strings, encode_alternatives
from tuneline.data.encoding.whole import WholeChatFormat, scored_as_wholes
from tuneline.data.formats.cells import Dropped, spelling
from tuneline.data.formats.rows import Row, texts_in
from tuneline.devices.device import current_device
from tuneline.engine.scorer import Scorer
from tuneline.errors import UserError, unknown
from tuneline.models.describe import load_config, load_tokenizer, model_labels, trained_max_length
from tuneline.models.load import load_for_inference
from tuneline.models.locate import ModelRef

_UNCUT = 10**7


def output_for(label: str | int | None, head: str, labels: Sequence[str]) -> int | None:
    """The number of the class whose probability is the reward; None if the model's one output is."""
    if head != "sequence":
        raise UserError("it is neither a classifier nor a reward model")
    if len(labels) == 1:
        if label is not None:
            raise UserError("it gives one number, so it takes no `label`")
        return None
    if label is None:
        raise UserError(f"say which `label` is rewarded: {', '.join(labels[:20])}")
    wanted, spelled = spelling(label).casefold(), [spelling(name).casefold() for name in labels]
    fitting = [at for at, name in enumerate(spelled) if name == wanted]
    fitting = fitting or [at for at, name in enumerate(spelled) if wanted.isalpha() and name.startswith(wanted)]
    if len(fitting) != 1:
        raise UserError(unknown("label", label, labels))
    return fitting[0]


class RewardModel:
    """It reads the prompt and the completion. Where they are too long, their start is left out."""

    def __init__(self, model_ref: ModelRef, label: str | int | None, precision: str) -> None:
        self.model_ref, self.tokenizer, self.config = model_ref, load_tokenizer(model_ref), load_config(model_ref)
        self.precision = current_device().resolve_precision(precision, self.config)
        self.output = output_for(label, "sequence", model_labels(self.config))
        self.max_length = trained_max_length(model_ref, self.config, self.tokenizer)
        model = load_for_inference(model_ref, "sequence", self.precision)
        self.scorer = Scorer.checked(model, "sequence", self.precision)

    def __call__(self, rows: list[Row]) -> np.ndarray:
        """Each row has a `prompt` and a `completion`."""
        sequences = [ids[:1] + ids[1:][1 - self.max_length :] for ids in self._token_ids(rows)]
        is_causal = self.output is None and self.scorer.layout.pooled == "last"
        groups = groupby(range(len(rows)), lambda at: rows[at]["prompt"] if is_causal else at)
        examples = [scored_as_wholes([sequences[at] for at in group], is_causal) for _, group in groups]
        return np.concatenate(self.scorer.outputs(examples, self._reward))

    def _reward(self, logits: Tensor, _: Tensor) -> Tensor:
        if self.output is None:
            return logits[:, 0]
        independent = self.config.problem_type == "multi_label_classification"
        return (logits.sigmoid() if independent else logits.softmax(-1))[:, self.output]

    def _token_ids(self, rows: list[Row]) -> list[list[int]]:
        encoded: list[Any]
        if self.output is None and self.tokenizer.chat_template:
            encoded = encode_alternatives(rows, ["completion"], self._chat, _UNCUT, self._strings)
        else:
            encoded = encode_texts([{"text": _as_text(row)} for row in rows], self.tokenizer, _UNCUT)
        sequences = []
        for row, each in zip(rows, encoded, strict=True):
            if isinstance(each, Dropped):
                raise UserError(f"it cannot read {row['origin']}: {each}")
            sequences.append(each.examples[0].input_ids.tolist())
        return sequences

    @cached_property
    def _chat(self) -> WholeChatFormat:
        return WholeChatFormat(self.tokenizer)

    @property
    def _strings(self) -> Strings:
        """As it was trained."""
        were_plain = self.model_ref.metadata.get("scoring", {}).get("reward", {}).get("chat_template") == "none"
        return "with system" if were_plain or self.tokenizer.init_kwargs.get(UNTRAINED) else "turns"


def _as_text(row: Row) -> str:
    if isinstance(row["prompt"], str):
        return row["prompt"] + row["completion"]
    return "\n\n".join([*texts_in({"prompt": row["prompt"]}), row["completion"]])
