"""The keys that the kinds of stage share."""

from datetime import date
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    JsonValue,
    PositiveInt,
    Tag,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from tuneline.recipe.defaults import Weights, train_defaults
from tuneline.recipe.rewards import ModelReward, Rewards, RewardSpec
from tuneline.recipe.sections import Affects, Data, FromScratch, Lora, Section, Train, as_list
from tuneline.recipe.sweep import combinations, flattened, in_words, with_settings

Precision = Literal["auto", "fp32", "bf16", "fp16"]
Quantization = Literal["4bit", "8bit"]
Sources = Annotated[
    list[Data], BeforeValidator(as_list, json_schema_input_type=str | Data | list[str | Data]), Field(min_length=1)
]
Model = Annotated[
    Annotated[str, Tag("(name)")] | Annotated[FromScratch, Tag("(fresh)")],
    Discriminator(lambda model: "(fresh)" if isinstance(model, dict | FromScratch) else "(name)"),
]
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
    def all_rewards(self) -> list[RewardSpec]:
        """Those that it is trained or scored by."""
        return [*getattr(self, "rewards", ()), *getattr(self, "metrics", ())]

    @property
    def helpers(self) -> list[str]:
        """The other models that it needs: a teacher, and those that give rewards."""
        return [reward.model for reward in self.all_rewards if isinstance(reward, ModelReward)]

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


class Templated(Trained):
    """A stage whose rows are written in a chat template."""

    chat_template: str = "auto"
    """`auto` is the model's own. Or `chatml`, a Hub id, a folder, a `.jinja` file, or `none` to keep strings plain."""
    chat_template_kwargs: dict[str, JsonValue] = {}
    """Variables of the template, such as `enable_thinking`. They are saved with the model."""
    chat_template_date: date | None = None
    """For a template that writes the date. Default: the day on which the stage begins."""
    learn_template_tokens: Annotated[bool, Affects.TRAINING] = True
    """Whether to initialise and train, with LoRA too, a template's tokens that the base was never trained on."""


class Chat(Templated):
    """A stage that trains a causal language model on replies."""

    engine: Annotated[Literal["auto", "packed", "trl"], Affects.TRAINING] = "auto"
    prompts: Annotated[list[str], Affects.NOTHING] = []
    """Questions to answer before and after training."""
    metrics: Annotated[Rewards, Affects.TRAINING] = []
    """Rewards, to report for the greedy replies to the test rows."""
