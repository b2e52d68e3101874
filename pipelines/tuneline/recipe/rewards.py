"""How a recipe names a reward. Nothing here runs one."""

import inspect
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from pickle import PicklingError
from typing import Annotated, Any
from uuid import uuid4

from pydantic import AfterValidator, BeforeValidator, Discriminator, Tag, field_validator
lazy from datasets.fingerprint import Hasher

from tuneline import storage
from tuneline.console import warn
from tuneline.errors import unknown
from tuneline.recipe.sections import Section, as_list

BUILT_IN = ("exact_match", "final_number", "valid_json", "tool_call")
IN_FILE = re.compile(r"(?P<file>.+\.py):(?P<name>\w+)")
FROM_PYTHON = re.compile(r"python:(?P<name>\w+)@[0-9a-f]+")
GIVEN_FUNCTIONS: dict[str, Callable[..., Any]] = {}  # by such a name, since a recipe holds only text


class RegexReward(Section):
    """1 if the pattern is found anywhere in the completion, else 0."""

    regex: str

    @field_validator("regex")
    @classmethod
    def _compiles(cls, pattern: str) -> str:
        try:
            re.compile(pattern)
        except re.PatternError as error:
            raise ValueError(f"it is not a regular expression: {error}") from None
        return pattern


class ModelReward(Section):
    """A reward model's output, or a classifier's probability of a label."""

    model: str
    """A Hub id, a folder or `stage:NAME`."""
    label: str | int | None = None


def _known(name: str) -> str:
    if name not in BUILT_IN and not IN_FILE.fullmatch(name) and not FROM_PYTHON.fullmatch(name):
        raise ValueError(unknown("reward", name, [*BUILT_IN, "FILE.py:FUNCTION", "{regex: ...}", "{model: ...}"]))
    return name


def _form(reward: Any) -> str:
    if isinstance(reward, dict | Section):
        return "(regex)" if "regex" in dict(reward) else "(model)"
    return "(name)"


RewardSpec = str | RegexReward | ModelReward
_OneReward = Annotated[
    Annotated[str, AfterValidator(_known), Tag("(name)")]
    | Annotated[RegexReward, Tag("(regex)")]
    | Annotated[ModelReward, Tag("(model)")],
    Discriminator(_form),
]
Rewards = Annotated[list[_OneReward], BeforeValidator(as_list, json_schema_input_type=_OneReward | list[_OneReward])]


def _is_function(name: str) -> str:
    if not IN_FILE.fullmatch(name) and not FROM_PYTHON.fullmatch(name):
        raise ValueError(f"'{name}' is not FILE.py:FUNCTION")
    return name


Functions = Annotated[
    list[Annotated[str, AfterValidator(_is_function)]], BeforeValidator(as_list, json_schema_input_type=str | list[str])
]


def register(function: Any) -> str:
    """The name that stands for a function. It changes with the function's file and with the values that it holds."""
    try:
        contents = [Hasher.hash(function)]  # which knows a function that can be imported only by its name
    except (TypeError, PicklingError) as error:
        warn(f"a function holds something that cannot be hashed, so its stage will not be resumed or reused: {error}")
        contents = [uuid4().hex]
    inner = getattr(function, "func", function)
    with suppress(TypeError, OSError):  # one from a notebook has no file
        module = inspect.getmodule(inner)
        contents += [inspect.getsource(module)] if module and module.__name__ != "__main__" else []
    plain = re.sub(r"\W", "", getattr(inner, "__name__", type(inner).__name__))
    GIVEN_FUNCTIONS[name := f"python:{plain}@{storage.digest(contents)[:16]}"] = function
    return name


def names_of(rewards: Sequence[RewardSpec]) -> list[str]:
    """What results call each. A name that comes again is numbered."""
    names = list(map(_name_of, rewards))
    return [f"{name}_{names[: at + 1].count(name)}" if name in names[:at] else name for at, name in enumerate(names)]


def _name_of(reward: RewardSpec) -> str:
    if isinstance(reward, RegexReward):
        return "regex"
    if isinstance(reward, ModelReward):
        return (
            Path(reward.model.removeprefix("stage:").partition("@")[0]).name
            if reward.label is None
            else str(reward.label)
        )
    found = IN_FILE.fullmatch(reward) or FROM_PYTHON.fullmatch(reward)
    return found["name"] if found else reward


def is_users_code(reward: RewardSpec) -> bool:
    return isinstance(reward, str) and reward not in BUILT_IN
