"""Kinds of stage from other packages. One is imported only when a recipe names it."""

from importlib.metadata import EntryPoint, entry_points
from typing import Any

from tuneline.errors import UserError, blame
from tuneline.recipe.trained import Trained

GROUP = "tuneline.stages"


def plugin_kinds() -> dict[str, EntryPoint]:
    return {point.name: point for point in entry_points(group=GROUP)}


def plugin_stage(kind: str) -> Any:
    """The class of the stage. Its `settings` is the class of its block in a recipe."""
    point = plugin_kinds()[kind]
    with blame(f"the kind {kind}, from {point.value}", Exception):
        stage = point.load()
        if not issubclass(getattr(stage, "settings", object), Trained):
            raise UserError("its `settings` must be a subclass of tuneline.recipe.trained.Trained")
    return stage
