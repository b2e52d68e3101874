"""From a file and `--set` overrides to a checked `Recipe` whose local paths are absolute."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from tuneline.errors import UserError, blame, unknown
from tuneline.recipe import documents
from tuneline.recipe.bundled import bundled
from tuneline.recipe.rewards import IN_FILE, register
from tuneline.recipe.schema import KINDS, Recipe
from tuneline.recipe.sections import as_list
from tuneline.recipe.tables import with_stored_tables
from tuneline.recipe.trained import TEMPLATE_KEYWORDS

# The keys that may lead to a path.
_PLACES = ("model", "tokenizer", "data", "source", "eval_source", "validation_source", "chat_template", "teacher")
_REWARDS = ("rewards", "metrics")
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@[0-9a-f]{40})?")
_FILE_NAME = re.compile(r".*\.(csv|tsv|jsonl?|ndjson|te?xt|parquet|gz|xlsx?|md|conllu?|jinja|py)", re.IGNORECASE)


def load_recipe(recipe: str | Path | dict[str, Any], overrides: Sequence[str] = ()) -> Recipe:
    """Read the recipe at a path, or the bundled one of that name. A dict's paths start at the working directory."""
    if isinstance(recipe, dict):
        if isinstance(stages := recipe.get("stages"), dict):
            recipe = recipe | {"stages": {name: _with_stored_data(stage) for name, stage in stages.items()}}
        return build_recipe({"name": "recipe"} | recipe, Path.cwd(), overrides)
    path = Path(recipe)
    if not path.is_file():
        names = bundled("recipes")
        if str(recipe) not in names:
            raise UserError(f"there is no file {path.absolute()}, and {unknown('bundled recipe', recipe, names)}")
        path = names[str(recipe)]
    document = {"name": re.sub(r"^\W|[^\w.-]", "_", path.stem)} | documents.read(path)
    with blame(str(recipe)):
        return build_recipe(document, path.parent, overrides)


def _with_stored_data(stage: Any) -> Any:
    return stage | {"data": with_stored_tables(stage["data"])} if isinstance(stage, dict) and "data" in stage else stage


def build_recipe(document: dict[str, Any], folder: Path, overrides: Sequence[str] = ()) -> Recipe:
    if isinstance(stages := document.get("stages"), dict):
        document = document | {"stages": {name: _anchored(stage, folder) for name, stage in stages.items()}}
    for override in overrides:
        with blame(f"--set {override.partition('=')[0]}"):
            document = _overridden(document, override)
    return validated(Recipe, document)


def validated[SectionT: BaseModel](section: type[SectionT], fields: dict[str, Any]) -> SectionT:
    """Build a section, reporting every mistake with the key that `--set` would use for it."""
    try:
        return section.model_validate(fields)
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            path = [str(part) for part in problem["loc"]]
            if path[:1] == ["stages"] and len(path) > 1:
                path = [path[1], *path[2 + (len(path) > 2 and path[2] in KINDS) :]]
            key = ".".join(part for part in path if re.fullmatch(r"[\w-]+", part)).replace("data.0", "data")
            problems.append(": ".join(filter(None, [key, problem["msg"].removeprefix("Value error, ")])))
        raise UserError("\n".join(problems)) from None


def anchor(place: str | Path, folder: Path) -> str:
    """A local path made absolute, starting at `folder`. Hub ids, `stage:` and `sample:` names stay as they are."""
    name = str(place)
    if "://" in name:
        raise UserError("a URL is not a model or a data source; use a Hub id, or download it and give the path")
    if name.startswith(("stage:", "sample:")):
        return name
    path = folder / Path(name).expanduser()
    on_hub = _HUB_ID.fullmatch(name) and not _FILE_NAME.fullmatch(name) and not path.exists()
    return name if on_hub else str(path.resolve())


def map_places(value: Any, change: Callable[[str], str]) -> Any:
    """A stage, or a part of one, with `change` applied to each name of a model or a source."""
    if isinstance(value, dict):
        return {key: _map_field(key, item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_places(item, change) for item in value]
    return change(str(value)) if isinstance(value, str | Path) and value != "" else value


def places_in(value: Any) -> list[str]:
    """Those names."""
    found: list[str] = []

    def note(place: str) -> str:
        found.append(place)
        return place

    map_places(value, note)
    return found


def _map_field(key: str, value: Any, change: Callable[[str], str]) -> Any:
    if key in _REWARDS:
        return [_map_reward(reward, change) for reward in as_list(value)]
    return map_places(value, change) if _is_place(key, value) else value


def _map_reward(reward: Any, change: Callable[[str], str]) -> Any:
    """A function that is given from Python becomes a name."""
    if isinstance(reward, str):
        found = IN_FILE.fullmatch(reward)
        return f"{change(found['file'])}:{found['name']}" if found else reward
    return register(reward) if callable(reward) else map_places(reward, change)


def _is_place(key: str, value: Any) -> bool:
    return key in _PLACES and not (key == "chat_template" and value in TEMPLATE_KEYWORDS)


def _anchored(value: Any, folder: Path) -> Any:
    return map_places(value, lambda place: anchor(place, folder))


def _overridden(document: dict[str, Any], override: str) -> dict[str, Any]:
    key, equals, text = override.partition("=")
    if not equals:
        raise UserError("expected STAGE.KEY=VALUE")
    path = key.strip().split(".")
    value = documents.parse(text)
    if len(path) == 1 and path[0] in Recipe.model_fields:
        return document | {path[0]: value}
    stages = document.get("stages")
    if path[0] == "stages" and isinstance(stages, dict) and "stages" not in stages:
        path = path[1:]
    if not isinstance(stages, dict) or not path or path[0] not in stages:
        raise UserError(unknown("stage", path[0] if path else "", stages if isinstance(stages, dict) else ()))
    keys = [part for part in path[1:] if not part.isdigit()]
    if keys and keys[-1] in _REWARDS and len(keys) == 1:
        anchored = _anchored({keys[-1]: value}, Path.cwd())[keys[-1]]
        value = anchored[0] if path[-1].isdigit() else anchored
    elif all(_is_place(key, value) or key in _REWARDS for key in keys):
        value = _anchored(value, Path.cwd())
    return document | {"stages": _replaced(stages, path, value)}


def _replaced(node: Any, path: list[str], value: Any) -> Any:
    """A copy of `node` with `value` at `path`. Copying keeps an override out of stages that share a YAML anchor."""
    if not path:
        return value
    key, rest = path[0], path[1:]
    if isinstance(node, list):
        if len(node) == 1 and not key.isdigit():
            return [_replaced(node[0], path, value)]
        if not key.isdigit() or int(key) >= len(node):
            raise UserError(f"'{key}' follows a list: choose an item by its number, 0 to {len(node) - 1}")
        return [_replaced(item, rest, value) if index == int(key) else item for index, item in enumerate(node)]
    if node is not None and not isinstance(node, dict):
        raise UserError(f"'{key}' follows a plain value, which has no keys")
    child = (node or {}).get(key)
    if key == "data" and isinstance(child, str):
        child = {"source": child}
    return (node or {}) | {key: _replaced(child, rest, value)}
