"""The blocks that stages share: `data`, `train`, `lora` and a model to train from scratch."""

from enum import IntEnum
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from tuneline.errors import unknown

Fraction = Annotated[float, Field(ge=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Columns = dict[str, str | list[str] | None]


def as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


class Affects(IntEnum):
    """The earliest thing that a setting can change, as a mark in its annotation. Unmarked, that is the tokens."""

    NOTHING = 0  # of the model and its scores
    TRAINING = 1
    TOKENS = 2


class Section(BaseModel):
    """A mapping in a recipe. It refuses the keys it does not know, so that no setting is ever ignored."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)
    refused: ClassVar[dict[str, str]] = {}

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, fields: Any) -> Any:
        for key in fields if isinstance(fields, dict) else ():
            if key in cls.refused:
                raise ValueError(f"'{key}' cannot be set: {cls.refused[key]}")
            if key not in cls.model_fields:
                raise ValueError(unknown("key", key, cls.model_fields))
        return fields

    def settings(self, affecting: Affects) -> dict[str, Any]:
        """The value in force of each field that can change the tokens, or the training too. Defaults are among them."""
        settings = {}
        for name, value in self.model_dump(mode="json").items():
            marks = [mark for mark in type(self).model_fields[name].metadata if isinstance(mark, Affects)]
            if min(marks, default=Affects.TOKENS) >= affecting:
                inner = getattr(self, name)
                settings[name] = inner.settings(affecting) if isinstance(inner, Section) else value
        return settings

    def given(self) -> dict[str, Any]:
        """The fields that the recipe sets."""
        return self.model_dump(mode="json", exclude_unset=True)

    def with_defaults(self, defaults: dict[str, Any]) -> Self:
        """With these values in the fields that the recipe leaves unset, which go on counting as unset."""
        unset = {
            name: defaults[name] for name in defaults.keys() & type(self).model_fields.keys() - self.model_fields_set
        }
        return self.model_construct(self.model_fields_set, **dict(self) | unset)


class Data(Section):
    """Where a stage's rows come from."""

    source: Annotated[list[str], BeforeValidator(as_list, json_schema_input_type=str | list[str]), Field(min_length=1)]
    """A Hub id, a folder, a file or `sample:NAME`; a list mixes them."""
    eval_source: str | None = None
    """Where the test rows come from, if not from `source`."""
    validation_source: str | None = None
    """Where the validation rows come from, if not from `source`."""
    name: str | None = None
    """The configuration of a Hub data set, a subfolder of a folder, or a sheet of a workbook."""
    revision: str | dict[str, str] | None = None
    """The branch, tag or commit of a Hub `source`; or Hub id: revision, which also reaches the other sources."""
    split: str = "train"
    """The split to train on."""
    eval_split: str | None = None
    """The split to score. Default: `test`, else `validation`, else a part cut from `split`."""
    validation_split: str | None = None
    """The split to score during training. Default: `validation` unless it is `eval_split`, else a part of `split`."""
    columns: Columns = {}
    """Role: column. A dotted name reaches into a nested value, a list joins texts, and null turns the role off."""
    limit: PositiveInt | None = None
    """Train on a seeded random sample of this many rows."""
    eval_limit: PositiveInt | None = None
    """Score a seeded random sample of this many rows."""
    validation_limit: NonNegativeInt | None = None
    """Validate on a seeded random sample of this many rows; 0 for none. Default: what takes under 5% of the time."""
    streaming: Literal["auto"] | bool = "auto"
    """With `limit`, whether to read only a part of a Hub source. Default: if it is larger than 512 MiB."""

    @model_validator(mode="before")
    @classmethod
    def _bare_source(cls, fields: Any) -> Any:
        return {"source": fields} if isinstance(fields, str) else fields

    @model_validator(mode="after")
    def _nothing_ignored(self) -> Self:
        if self.validation_limit == 0 and self.asks_for_validation:
            raise ValueError("`validation_limit: 0` would leave the validation rows that are named here unused")
        return self

    @property
    def asks_for_validation(self) -> bool:
        return bool(self.validation_source or self.validation_split or self.validation_limit)


class FromScratch(Section):
    """A model with newly drawn weights."""

    type: str
    """A transformers model type such as `bert`, or `tuneline`."""
    tokenizer: str
    """A Hub id, a folder or `stage:NAME`."""
    config: dict[str, Any] = {}
    """Fields of that type's configuration class."""


class Lora(Section):
    """Fields of `peft.LoraConfig`: those that leave the base model as it is and import no code."""

    refused = {"task_type": "it follows from the stage's kind"}

    r: PositiveInt = 16
    lora_alpha: PositiveInt | PositiveFloat = 32
    lora_dropout: Fraction = 0.0
    target_modules: str | list[str] | None = "all-linear"
    """Null is peft's own choice for the architecture, and the default beside `layers_to_transform`."""
    target_parameters: list[str] | None = None
    exclude_modules: str | list[str] | None = None
    modules_to_save: list[str] | None = None
    layers_to_transform: int | list[int] | None = None
    layers_pattern: str | list[str] | None = None
    rank_pattern: dict[str, PositiveInt] = {}
    alpha_pattern: dict[str, PositiveFloat] = {}
    bias: Literal["none", "all", "lora_only"] = "none"
    init_lora_weights: bool | Literal["gaussian", "orthogonal"] = True
    use_rslora: bool = False
    use_dora: bool = False


def _because(reason: str, keys: str) -> dict[str, str]:
    return dict.fromkeys(keys.split(), reason)


class Train(Section):
    """Fields of `transformers.TrainingArguments`: those that every engine honours safely."""

    refused = {
        "warmup_ratio": "give `warmup_steps` a fraction below 1",
        "gradient_checkpointing": "it is now called `activation_checkpointing`",
        "group_by_length": "packed batches have no padding for it to save",
        **_because("use the stage's `precision`", "bf16 fp16 bf16_full_eval fp16_full_eval"),
        **_because("use `--out`", "output_dir overwrite_output_dir logging_dir"),
        **_because("use `tuneline push`", "push_to_hub hub_token hub_model_id hub_private_repo hub_strategy"),
        **_because("a recipe sends nothing anywhere; use `--report-to`", "report_to trackio_space_id"),
        **_because("use a launch config; `tuneline recipes` lists them", "deepspeed fsdp fsdp_config use_cpu"),
        **_because("the same command resumes by itself", "resume_from_checkpoint save_only_model ignore_data_skip"),
        **_because("checkpoints are saved by time, and every `save_steps` steps", "save_strategy"),
        **_because("batches are sized to fit", "auto_find_batch_size per_device_eval_batch_size"),
        **_because("batches are built in the training process", "dataloader_num_workers dataloader_pin_memory"),
        **_because("set `eval_steps`, or `data.validation_limit: 0` for none", "eval_strategy evaluation_strategy"),
        "greater_is_better": "it follows from `metric_for_best_model`",
    }

    per_device_train_batch_size: PositiveInt = 8
    gradient_accumulation_steps: PositiveInt = 1
    num_train_epochs: PositiveFloat = 3.0
    """Default: by the kind."""
    max_steps: PositiveInt | Literal[-1] = -1
    learning_rate: NonNegativeFloat = 5e-5
    """Default: by the kind, and by whether LoRA, all weights or fresh ones are trained."""
    lr_scheduler_type: str = "linear"
    lr_scheduler_kwargs: dict[str, Any] | None = None
    warmup_steps: NonNegativeFloat = 0
    """Below 1, a share of the run. Default: likewise."""
    optim: str = "adamw_torch_fused"
    optim_args: str | None = None
    weight_decay: NonNegativeFloat = 0.0
    adam_beta1: Fraction = 0.9
    adam_beta2: Fraction = 0.999
    adam_epsilon: PositiveFloat = 1e-8
    max_grad_norm: NonNegativeFloat = 1.0
    label_smoothing_factor: Fraction = 0.0
    neftune_noise_alpha: PositiveFloat | None = None
    activation_checkpointing: bool | None = None
    torch_compile: bool | None = None
    tf32: bool | None = None
    full_determinism: bool = False
    seed: Annotated[Seed | None, Affects.NOTHING] = None  # counted as the stage's seed
    data_seed: Seed | None = None
    train_sampling_strategy: Literal["random", "sequential"] = "random"
    dataloader_drop_last: bool = False
    eval_steps: PositiveFloat | None = None
    """Between validations; below 1, a share of the run. Default: so that they take under 5% of the time."""
    load_best_model_at_end: bool = True
    """Keep an earlier step if it was better than the last beyond noise."""
    metric_for_best_model: str | None = None
    """Default: `macro_f1` for a classifier, `entity_f1` or `accuracy` for a tagger, GRPO's `reward`, else `loss`."""
    early_stopping_patience: PositiveInt | None = None
    """Stop after so many validations with no new best."""
    ddp_find_unused_parameters: Annotated[bool | None, Affects.NOTHING] = None
    ddp_bucket_cap_mb: Annotated[NonNegativeInt | None, Affects.NOTHING] = None
    logging_steps: Annotated[PositiveFloat | None, Affects.NOTHING] = None
    save_steps: Annotated[PositiveFloat | None, Affects.NOTHING] = None
    save_total_limit: Annotated[PositiveInt, Affects.NOTHING] = 1

    @property
    def per_process_batch_size(self) -> int:
        return self.per_device_train_batch_size * self.gradient_accumulation_steps
