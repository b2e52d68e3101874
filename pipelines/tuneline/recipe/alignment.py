"""The kinds of stage that follow SFT: learning from preferences, from rewards and from a teacher."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from tuneline.recipe.rewards import Rewards
from tuneline.recipe.sections import Affects, as_list
from tuneline.recipe.trained import Chat, Templated, Trained

PairLoss = Literal[
    "sigmoid", "sigmoid_norm", "hinge", "ipo", "robust", "udpo", "exo_pair", "nca_pair", "bco_pair", "sppo_hard",
    "apo_zero", "apo_down", "discopop", "sft", "simpo", "orpo",
]  # fmt: skip
OwnEngine = Annotated[Literal["auto", "packed"], Affects.TRAINING]
_LOSSES_THAT_USE = {
    "label_smoothing": ("robust", "udpo", "exo_pair", "simpo"),
    "simpo_gamma": ("simpo",),
    "discopop_tau": ("discopop",),
}


def _refuse_changed(stage: Trained, keys: list[str], reason: str) -> None:
    """By their values, since a lock file writes every key out."""
    for key in keys:
        *block, name = key.split(".")
        section = stage.train if block else stage
        if getattr(section, name) != type(section).model_fields[name].default:
            raise ValueError(f"`{key}` would be ignored: {reason}")


def _refuse_stock_settings(stage: Trained) -> Trained:
    _refuse_changed(stage, ["train.label_smoothing_factor", "train.neftune_noise_alpha"], f"{stage.kind} has none")
    return stage


class Dpo(Chat):
    """Direct preference optimization on chosen and rejected replies."""

    kind: Literal["dpo"]
    beta: Annotated[PositiveFloat, Affects.TRAINING] = 0.1
    """How strongly the model is held to its starting point."""
    loss_type: Annotated[PairLoss | list[PairLoss], Affects.TRAINING] = ["sigmoid", "sft"]
    """One, or a list to add up. `sft` is the chosen reply's cross-entropy."""
    loss_weights: Annotated[list[PositiveFloat] | None, Affects.TRAINING] = None
    """One for each `loss_type`. Default: all 1."""
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5), Affects.TRAINING] = 0.0
    """The chance that a pair is the wrong way round, for `robust`, `udpo`, `exo_pair` and `simpo`."""
    simpo_gamma: Annotated[float, Field(ge=0), Affects.TRAINING] = 0.5
    """The margin that `simpo` aims at."""
    discopop_tau: Annotated[PositiveFloat, Affects.TRAINING] = 0.05
    """How gradually `discopop` passes from one of its parts to the other."""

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
        if "orpo" in types and len(types) > 1:
            raise ValueError("`orpo` is a mix of its own, and cannot be added to other losses")
        if {"simpo", "orpo"} & set(types) and (self.engine == "trl" or self.train.neftune_noise_alpha):
            raise ValueError("TRL's DPO trainer has neither `simpo` nor `orpo`; use `engine: auto`, without NEFTune")
        if self.sweep:  # each trial is checked as a stage of its own
            return self
        if "exo_pair" in types and not self.label_smoothing:
            raise ValueError("`exo_pair` needs a `label_smoothing` above 0, such as 0.001")
        for key, users in _LOSSES_THAT_USE.items():
            _refuse_changed(self, [key] * set(types).isdisjoint(users), f"it is for {', '.join(users)}")
        return self


class Kto(Chat):
    """KTO, on replies that are each marked good or bad."""

    kind: Literal["kto"]
    engine: OwnEngine = "auto"
    beta: Annotated[PositiveFloat, Affects.TRAINING] = 0.1
    """How strongly the model is held to its starting point."""
    loss_type: Annotated[Literal["kto", "apo_zero_unpaired"], Affects.TRAINING] = "kto"
    """The second has no KL term."""
    desirable_weight: Annotated[PositiveFloat | None, Affects.TRAINING] = None
    """Default: 1, or if good replies are the fewer, what evens the two out."""
    undesirable_weight: Annotated[PositiveFloat | None, Affects.TRAINING] = None
    """Likewise for bad replies."""

    _nothing_ignored = model_validator(mode="after")(_refuse_stock_settings)


class Reward(Templated):
    """A reward model, from chosen and rejected replies."""

    kind: Literal["reward"]
    engine: OwnEngine = "auto"
    center_rewards_coefficient: Annotated[PositiveFloat | None, Affects.TRAINING] = None
    """The weight of a term that draws a pair's mean reward to 0."""

    _nothing_ignored = model_validator(mode="after")(_refuse_stock_settings)


class Sampling(Chat):
    """A stage that can train on the model's own samples. `max_length` is then that of a prompt."""

    engine: OwnEngine = "auto"
    max_completion_length: Annotated[PositiveInt, Affects.TOKENS] = 512
    """The most tokens in a sample."""
    temperature: Annotated[PositiveFloat, Affects.TRAINING] = 1.0
    """For sampling, and in the loss."""
    max_prompt_words: PositiveInt | None = None
    """Use only the opening of each plain prompt, so that any text can serve as one."""

    _nothing_ignored = model_validator(mode="after")(_refuse_stock_settings)


class Grpo(Sampling):
    """Reinforcement learning: samples that are rewarded more than their group's others become more likely."""

    refused = {
        **dict.fromkeys(("epsilon", "epsilon_high", "num_iterations"), "samples serve one update, so none is clipped"),
        "reward_funcs": "it is called `rewards`",
        "use_vllm": "samples come from the model that is being trained, with no server",
    }

    kind: Literal["grpo"]
    rewards: Annotated[Rewards, Field(min_length=1), Affects.TRAINING]
    """Names, `{regex: ...}`, `{model: ..., label: ...}` or `FILE.py:FUNCTION`. They are added up."""
    reward_weights: Annotated[list[float] | None, Affects.TRAINING] = None
    """One for each reward. Default: all 1."""
    num_generations: Annotated[int, Field(ge=2), Affects.TRAINING] = 8
    """Samples for each prompt. The batch size counts samples."""
    beta: Annotated[float, Field(ge=0), Affects.TRAINING] = 0.0
    """The weight of the KL from the starting model."""
    loss_type: Annotated[Literal["dapo", "grpo", "dr_grpo"], Affects.TRAINING] = "dapo"
    """What a token's loss is divided by: the step's tokens, its completion's, or a constant."""
    scale_rewards: Annotated[Literal["group", "batch", "none"], Affects.TRAINING] = "group"
    """Whose standard deviation the advantages are divided by."""

    @model_validator(mode="after")
    def _weighed(self) -> Self:
        if self.reward_weights is not None and len(self.reward_weights) != len(self.rewards):
            raise ValueError(f"`reward_weights` must have a weight for each of the {len(self.rewards)} rewards")
        return self


class Distill(Sampling):
    """A student learns a teacher's distribution over each next token."""

    kind: Literal["distill"]
    teacher: Annotated[str, Affects.TRAINING]
    """A Hub id, a folder or `stage:NAME`, with the student's vocabulary."""
    on_policy: bool = False
    """Train on the student's own samples, and not on the rows' replies."""
    beta: Annotated[float | None, Field(ge=0, le=1), Affects.TRAINING] = None
    """0 is the forward KL, 1 the reverse KL, and between them lies Jensen-Shannon. Default: 1 on policy, else 0."""

    @property
    def helpers(self) -> list[str]:
        return [self.teacher, *super().helpers]

    @model_validator(mode="after")
    def _one_divergence(self) -> Self:
        if not self.on_policy:
            _refuse_changed(self, ["max_completion_length", "max_prompt_words"], "it needs `on_policy: true`")
        if "beta" in self.sweep:
            raise ValueError("sweep: with another `beta` the loss is another measure, so trials cannot be compared")
        return self
