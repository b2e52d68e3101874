"""A recipe and its kinds of stage."""

import re
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BeforeValidator,
    Field,
    PositiveFloat,
    SerializeAsAny,
    WrapValidator,
    model_validator,
)

from tuneline.errors import unknown
from tuneline.recipe.alignment import Distill, Dpo, Grpo, Kto, Reward
from tuneline.recipe.plugins import plugin_kinds, plugin_stage
from tuneline.recipe.rewards import Functions
from tuneline.recipe.sections import Affects, FromScratch, Section, Seed, as_list
from tuneline.recipe.trained import STAGE_PREFIX, Chat, Precision, Sources, Trained

ClassWeights = Literal["auto", "balanced"] | dict[str, PositiveFloat]


class Clm(Trained):
    """Pretraining, or continued pretraining, on documents."""

    reads_documents = True

    kind: Literal["clm"]
    engine: Annotated[Literal["auto", "packed", "trl"], Affects.TRAINING] = "auto"


class Sft(Chat):
    """Supervised fine-tuning on replies, completions or whole texts."""

    kind: Literal["sft"]


class Supervised(Trained):
    """A stage whose stock engine is the plain `Trainer`."""

    engine: Annotated[Literal["auto", "packed", "trainer"], Affects.TRAINING] = "auto"
    segment_words: bool | None = None
    """Join the syllables of Vietnamese words with pyvi. Default: as the model expects."""
    unify_tone_marks: bool | None = None
    """Write Vietnamese `hòa` as `hoà`, the spelling that PhoBERT knows. Default: on for PhoBERT."""


class Predicting(Supervised):
    """A stage whose model gives an answer for each text."""

    metrics: Annotated[Functions, Affects.TRAINING] = []
    """Your own, as FILE.py:FUNCTION. Each takes the true answers and the predicted ones, and gives a number."""


class Mlm(Supervised):
    """Masked language modelling."""

    kind: Literal["mlm"]
    mlm_probability: Annotated[float, Field(gt=0, le=1), Affects.TRAINING] = 0.15
    """The share of tokens to predict."""


class Classification(Predicting):
    """One label, or any number of them, for a text or a pair of texts."""

    kind: Literal["classification"]
    problem_type: Literal["auto", "single_label_classification", "multi_label_classification"] = "auto"
    """`auto` is multi-label where rows have lists of labels, or cells such as `billing;bug`."""
    class_weights: Annotated[ClassWeights | None, Affects.TRAINING] = Field("auto", union_mode="left_to_right")
    """`balanced`, label: weight, or null for none. `auto` weighs the classes only if their sizes are far apart."""

    @model_validator(mode="after")
    def _one_reweighting(self) -> Self:
        if self.class_weights not in (None, "auto", {}) and self.train.label_smoothing_factor:
            raise ValueError("use `class_weights` or `train.label_smoothing_factor`, not both")
        return self


class Regression(Predicting):
    """A number for a text or a pair of texts."""

    kind: Literal["regression"]

    @model_validator(mode="after")
    def _nothing_ignored(self) -> Self:
        if self.train.label_smoothing_factor:
            raise ValueError("regression would ignore `train.label_smoothing_factor`")
        return self


class Tagging(Predicting):
    """One label for each word."""

    kind: Literal["tagging"]


class Translation(Predicting):
    """A target text for a source text."""

    kind: Literal["translation"]
    prefix: str | None = None
    """Words to put before each source, such as T5's `translate English to German: `. Saved with the model."""
    source_language: str | None = None
    """For NLLB, mBART and M2M100: the tokenizer's code for it, such as `eng_Latn`, `en_XX` or `en`."""
    target_language: str | None = None
    """Likewise. Both are saved with the model."""


class Summarization(Predicting):
    """A summary of a document, whose tokens `max_length` limits."""

    kind: Literal["summarization"]
    prefix: str | None = None
    """Words to put before each document. Default: `summarize: ` for T5. Saved with the model."""
    max_target_length: Annotated[int, Field(ge=2)] = 128
    """The most tokens in a summary. Saved with the model."""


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


_Supervised = Mlm | Classification | Regression | Tagging | Translation | Summarization
Stage = Tokenizer | _Supervised | Clm | Sft | Dpo | Kto | Reward | Grpo | Distill | Merge
KINDS = tuple(get_args(stage.model_fields["kind"].annotation)[0] for stage in get_args(Stage))


def _of_its_kind(stage: Any, as_our_own: Any) -> Any:
    if not isinstance(stage, dict) or stage.get("kind") in KINDS:
        return as_our_own(stage)
    if "kind" not in stage:
        raise ValueError("`kind` is missing")
    if str(stage["kind"]) not in plugin_kinds():
        raise ValueError(unknown("kind", stage["kind"], [*KINDS, *plugin_kinds()]))
    return plugin_stage(stage["kind"]).settings.model_validate(stage)


def starts_from(stage: Stage | Trained) -> str | None:
    """The model that a stage starts from; with fresh weights, the one whose tokenizer it takes."""
    if isinstance(stage, Tokenizer):
        return None
    return stage.model.tokenizer if isinstance(stage.model, FromScratch) else stage.model


def upstream(stage: Stage | Trained) -> str | None:
    """The name of the earlier stage that this one builds on."""
    start = starts_from(stage) or ""
    return start.removeprefix(STAGE_PREFIX) if start.startswith(STAGE_PREFIX) else None


def stages_needed(stage: Stage | Trained) -> list[str]:
    """That one, and those whose models teach this one or give its rewards."""
    named = [starts_from(stage) or "", *getattr(stage, "helpers", ())]
    return [name.removeprefix(STAGE_PREFIX) for name in named if name.startswith(STAGE_PREFIX)]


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
    stages: dict[str, Annotated[Stage, Field(discriminator="kind"), WrapValidator(_of_its_kind), SerializeAsAny()]] = (
        Field(min_length=1)
    )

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
            for source in stages_needed(stage):
                if source in self.stages and source not in earlier:
                    raise ValueError(f"{name}: stage '{source}' must come before the stage that uses it")
                if source not in earlier:
                    raise ValueError(f"{name}: {unknown('stage', source, earlier)}")
                if problem := _mismatch(stage, self.stages[source], source == upstream(stage)):
                    raise ValueError(f"{name}: stage '{source}' {problem}")
            earlier.append(name)
        return self


def _mismatch(stage: Stage, source: Stage, is_start: bool) -> str | None:
    if not is_start:
        return "has no weights" if isinstance(source, Tokenizer) else None
    if isinstance(stage, Trained) and isinstance(stage.model, FromScratch):
        return None
    if isinstance(source, Tokenizer):
        return "has no weights; write `model: {type: ..., tokenizer: stage:NAME}`"
    if isinstance(stage, Merge) and not getattr(source, "lora", None):
        return "has no `lora`, so there is nothing to merge"
    if isinstance(stage, Merge) and isinstance(source, Classification | Regression | Tagging | Reward):
        return "saves its adapter merged already"
    return None
