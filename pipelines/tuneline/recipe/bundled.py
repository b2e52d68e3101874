"""The recipes and launch configs that ship with the package."""

from pathlib import Path

from tuneline.errors import UserError, unknown

_PACKAGE = Path(__file__).parents[1]


def bundled(folder: str) -> dict[str, Path]:
    """The YAML files of `recipes` or `accelerate_configs`, by name."""
    in_wheel = _PACKAGE / "bundled"
    root = in_wheel if in_wheel.is_dir() else _PACKAGE.parents[1]
    return {path.stem: path for path in sorted((root / folder).glob("*.yaml"))}


def recipes(name: str | None = None) -> dict[str, str]:
    """The text of every bundled recipe and launch config by name, or of the one called `name`."""
    files = bundled("recipes") | bundled("accelerate_configs")
    if name is not None and name not in files:
        raise UserError(unknown("recipe or launch config", name, files))
    return {key: path.read_text(encoding="utf-8") for key, path in files.items() if name in (None, key)}
