"""A recipe and its kinds of stage."""

import re
from datetime import date
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    JsonValue,
    PositiveFloat,
    PositiveInt,
    Tag,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from tuneline.errors import unknown
from tuneline.recipe.defaults import Weights, train_defaults
from tuneline.recipe.sections import Affects, Data, FromScratch, Lora, Section, Seed, Train, as_list
from tuneline.recipe.sweep import combinations, flattened, in_words, with_settings

Precision = Literal["auto", "fp32", "bf16", "fp16"]
Quantization = Literal["4bit", "8bit"]
ClassWeights = Literal["auto", "balanced"] | dict[str, PositiveFloat]
Sources = Annotated[
    list[Data], BeforeValidator(as_list, json_schema_input_type=str | Data | list[str | Data]), Field(min_length=1)
]
Model = Annotated[
    Annotated[str, Tag("(name)")] | Annotated[FromScratch, Tag("(fresh)")],
    Discriminator(lambda model: "(fresh)" if isinstance(model, dict | FromScratch) else "(name)"),
]
LossType = Literal["sigmoid", "ipo", "sft"]
Sweep = Annotated[
    dict[str, Annotated[list[JsonValue], Field(min_length=1)]],
    BeforeValidator(lambda sweep: flattened(sweep) if isinstance(sweep, dict) else sweep),  # as `--set` nests its keys
]
STAGE_PREFIX = "stage:"
TEMPLATE_KEYWORDS = ("auto", "chatml", "none")


class Trained(Section):
    """What every stage that trains a model has."""

    reads_documents: ClassVar[bool] = False  # whether a text file is one row, and not a row on each line

    kind: str
    model: Annotated[Model, Affects.TRAINING]  # its tokenizer counts by its contents, as the data do
    """A Hub id, a folder, `stage:NAME` or fresh weights."""
    revision: Annotated[str | None, Affects.NOTHING] = None
    """The branch, tag or commit of a Hub `model`, or of fresh weights' Hub tokenizer."""
    data: Annotated[Sources, Affects.TRAINING]
    max_length: Annotated[int, Field(ge=4)] | None = None
    """The most tokens in an example. Default: what the model takes, up to 1,024."""
    added_tokens: list[Annotated[str, Field(pattern=r"\S")]] = []
    """Texts that each become one token, which the model learns, with LoRA too."""
    lora: Annotated[Lora | None, Affects.TRAINING] = None
    train: Annotated[Train, Affects.TRAINING, Field(validate_default=True)] = Train()
    sweep: Annotated[Sweep, Affects.TRAINING] = {}
    """Dotted key: values. Every combination is tried, and the best on the validation rows is the stage's result."""
    quantization: Annotated[Quantization | None, Affects.TRAINING] = None
    precision: Annotated[Precision, Affects.TRAINING] = "auto"
    engine: Annotated[str, Affects.TRAINING] = "auto"
    global_batch_size: Annotated[PositiveInt | None, Affects.TRAINING] = None
    """Examples in a step, on any number of devices. Default: batch size x accumulation x processes."""
    micro_batch_tokens: Annotated[PositiveInt | None, Affects.TRAINING] = None
    """The most tokens in one micro-batch of the packed engine. Default: what fits in memory."""

    @field_validator("lora")
    @classmethod
    def _lora_defaults(cls, lora: Lora | None) -> Lora | None:
        by_layer = lora and lora.layers_to_transform is not None  # peft refuses that beside `all-linear`
        return lora.with_defaults({"target_modules": None}) if lora and by_layer else lora

    @field_validator("train")
    @classmethod
    def _train_defaults(cls, train: Train, earlier: ValidationInfo) -> Train:
        is_fresh = isinstance(earlier.data.get("model"), FromScratch)
        weights: Weights = "fresh" if is_fresh else "lora" if earlier.data.get("lora") else "full"
        return train.with_defaults(train_defaults(earlier.data.get("kind", ""), weights))

    @property
    def trials(self) -> list[dict[str, Any]]:
        """The settings of each trial of the sweep."""
        return combinations(self.sweep, self) if self.sweep else []

    def with_settings(self, settings: dict[str, Any]) -> Self:
        """One of those trials."""
        return self.model_validate(with_settings(self.given(), settings))

    @property
    def keys_that_need_validation(self) -> list[str]:
        steering = ("eval_steps", "metric_for_best_model", "early_stopping_patience")
        return ["sweep"] * bool(self.sweep) + [f"train.{key}" for key in steering if getattr(self.train, key)]

    @model_validator(mode="after")
    def _sound_trials(self) -> Self:
        for settings in self.trials:
            try:
                self.with_settings(settings)
            except ValidationError as error:
                problem = error.errors()[0]["msg"].removeprefix("Value error, ")
                raise ValueError(f"sweep: with {in_words(settings)}: {problem}") from None
        return self

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.quantization and not self.lora:
            raise ValueError("quantized weights cannot be trained: add `lora`")
        if self.lora and isinstance(self.model, FromScratch):
            raise ValueError("`lora` would leave fresh weights frozen at random: remove it")
        if self.engine == "packed" and self.train.neftune_noise_alpha:
            raise ValueError("`neftune_noise_alpha` depends on the padded length, so it needs a stock engine")
        if self.engine not in ("auto", "packed") and self.micro_batch_tokens:
            raise ValueError(f"engine {self.engine} would ignore `micro_batch_tokens`")
        return self


class Chat(Trained):
    """A stage that trains a causal language model on replies."""

    engine: Annotated[Literal["auto", "packed", "trl"], Affects.TRAINING] = "auto"
    prompts: Annotated[list[str], Affects.NOTHING] = []
    """Questions to answer before and after training."""
    chat_template: str = "auto"
    """`auto` is the model's own. Or `chatml`, a Hub id, a folder, a `.jinja` file, or `none` to keep strings plain."""
    chat_template_kwargs: dict[str, JsonValue] = {}
    """Variables of the template, such as `enable_thinking`. They are saved with the model."""
    chat_template_date: date | None = None
    """For a template that writes the date. Default: the day on which the stage begins."""
    learn_template_tokens: Annotated[bool, Affects.TRAINING] = True
    """Whether to initialise and train, with LoRA too, a template's tokens that the base was never trained on."""


class Clm(Trained):
    """Pretraining, or continued pretraining, on documents."""

    reads_documents = True

    kind: Literal["clm"]
    engine: Annotated[Literal["auto", "packed", "trl"], Affects.TRAINING] = "auto"


class Sft(Chat):
    """Supervised fine-tuning on replies, completions or whole texts."""

    kind: Literal["sft"]


class Dpo(Chat):
    """Direct preference optimization on chosen and rejected replies."""

    refused = {"label_smoothing": "none of these losses uses it"}

    kind: Literal["dpo"]
    beta: Annotated[PositiveFloat, Affects.TRAINING] = 0.1
    """How strongly the model is held to its starting point."""
    loss_type: Annotated[LossType | list[LossType], Affects.TRAINING] = ["sigmoid", "sft"]
    """One, or a list to add up. `sft` is the chosen reply's cross-entropy."""
    loss_weights: Annotated[list[PositiveFloat] | None, Affects.TRAINING] = None
    """One for each `loss_type`. Default: all 1."""

    @property
    def losses(self) -> dict[str, float]:
        """Each with its weight."""
        types = as_list(self.loss_type)
        return dict(zip(types, self.loss_weights or [1.0] * len(types), strict=True))

    @model_validator(mode="after")
    def _one_loss(self) -> Self:
        types = as_list(self.loss_type)
        if not types or len(set(types)) < len(types):
            raise ValueError("`loss_type` must name at least one loss, and none twice")
        if self.loss_weights is not None and len(self.loss_weights) != len(types):
            raise ValueError(f"`loss_weights` must have a weight for each of {', '.join(types)}")
        if self.train.label_smoothing_factor:
            raise ValueError("DPO would ignore `train.label_smoothing_factor`")
        return self


class Supervised(Trained):
    """A stage whose stock engine is the plain `Trainer`."""

    engine: Annotated[Literal["auto", "packed", "trainer"], Affects.TRAINING] = "auto"
    segment_words: bool | None = None
    """Join the syllables of Vietnamese words with pyvi. Default: as the model expects."""
    unify_tone_marks: bool | None = None
    """Write Vietnamese `hòa` as `hoà`, the spelling that PhoBERT knows. Default: on for PhoBERT."""


class Mlm(Supervised):
    """Masked language modelling."""

    kind: Literal["mlm"]
    mlm_probability: Annotated[float, Field(gt=0, le=1), Affects.TRAINING] = 0.15
    """The share of tokens to predict."""


class Classification(Supervised):
    """One label for a text or a pair of texts."""

    kind: Literal["classification"]
    class_weights: Annotated[ClassWeights | None, Affects.TRAINING] = Field("auto", union_mode="left_to_right")
    """`balanced`, label: weight, or null for none. `auto` weighs the classes only if their sizes are far apart."""

    @model_validator(mode="after")
    def _one_reweighting(self) -> Self:
        if self.class_weights not in (None, "auto", {}) and self.train.label_smoothing_factor:
            raise ValueError("use `class_weights` or `train.label_smoothing_factor`, not both")
        return self


class Tagging(Supervised):
    """One label for each word."""

    kind: Literal["tagging"]


class Translation(Supervised):
    """A target text for a source text."""

    kind: Literal["translation"]
    prefix: str | None = None
    """Words to put before each source, such as T5's `translate English to German: `. Saved with the model."""
    source_language: str | None = None
    """For NLLB, mBART and M2M100: the tokenizer's code for it, such as `eng_Latn`, `en_XX` or `en`."""
    target_language: str | None = None
    """Likewise. Both are saved with the model."""


class Tokenizer(Section):
    """A new tokenizer."""

    kind: Literal["tokenizer"]
    data: Sources
    algorithm: Literal["bpe", "wordpiece", "wordlevel"] = "bpe"
    vocab_size: Annotated[int, Field(gt=0, le=2_000_000)] = 16_000
    """The most tokens to learn."""
    lowercase: bool = False
    special_tokens: bool = True
    """Whether to have padding, start, end, mask and unknown tokens."""


class Merge(Section):
    """A LoRA adapter added into its base model."""

    kind: Literal["merge"]
    model: str
    revision: Annotated[str | None, Affects.NOTHING] = None
    precision: Annotated[Precision, Affects.TRAINING] = "auto"
    """The dtype to save in. Default: the base model's, or fp32 if that would change the held-out loss by over 0.01."""


Stage = Tokenizer | Mlm | Classification | Tagging | Translation | Clm | Sft | Dpo | Merge
KINDS = tuple(get_args(stage.model_fields["kind"].annotation)[0] for stage in get_args(Stage))


def _known_kind(stage: Any) -> Any:
    if isinstance(stage, dict) and stage.get("kind") not in KINDS:
        raise ValueError(unknown("kind", stage["kind"], KINDS) if "kind" in stage else "`kind` is missing")
    return stage


def starts_from(stage: Stage | Trained) -> str | None:
    """The model that a stage starts from; with fresh weights, the one whose tokenizer it takes."""
    if isinstance(stage, Tokenizer):
        return None
    return stage.model.tokenizer if isinstance(stage.model, FromScratch) else stage.model


def upstream(stage: Stage | Trained) -> str | None:
    """The name of the earlier stage that this one builds on."""
    start = starts_from(stage) or ""
    return start.removeprefix(STAGE_PREFIX) if start.startswith(STAGE_PREFIX) else None


class Recipe(Section):
    """Stages, run in order."""

    name: Annotated[str, Field(pattern=r"^\w[\w. -]{0,99}$")]
    """Names the default run folder. Default: the file's name."""
    description: str = ""
    language: Annotated[
        list[Annotated[str, Field(pattern=r"^[a-z]{2,3}$")]],
        BeforeValidator(as_list, json_schema_input_type=str | list[str]),
    ] = []
    """ISO 639 codes, for the model cards."""
    seed: Seed = 42
    stages: dict[str, Annotated[Stage, Field(discriminator="kind"), BeforeValidator(_known_kind)]] = Field(min_length=1)

    @classmethod
    def json_schema_for_editors(cls) -> dict[str, Any]:
        """A file need not give `name`, which the loader takes from the file's own."""
        return cls.model_json_schema() | {"required": ["stages"]}

    @model_validator(mode="after")
    def _chained(self) -> Self:
        earlier: list[str] = []
        for name, stage in self.stages.items():
            # A stage's name becomes a folder's, also on file systems that ignore case.
            if not re.fullmatch(r"\w[\w-]{0,99}", name) or name.casefold() in map(str.casefold, earlier):
                raise ValueError(f"stage name '{name}' must be unique and made of letters, digits, - and _")
            if (source := upstream(stage)) is not None:
                if source in self.stages and source not in earlier:
                    raise ValueError(f"{name}: stage '{source}' must come before the stage that uses it")
                if source not in earlier:
                    raise ValueError(f"{name}: {unknown('stage', source, earlier)}")
                if problem := _mismatch(stage, self.stages[source]):
                    raise ValueError(f"{name}: stage '{source}' {problem}")
            earlier.append(name)
        return self


def _mismatch(stage: Stage, source: Stage) -> str | None:
    if isinstance(stage, Trained) and isinstance(stage.model, FromScratch):
        return None
    if isinstance(source, Tokenizer):
        return "has no weights; write `model: {type: ..., tokenizer: stage:NAME}`"
    if isinstance(stage, Merge) and not getattr(source, "lora", None):
        return "has no `lora`, so there is nothing to merge"
    return None
