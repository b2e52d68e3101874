"""What a stage takes from elsewhere, besides its model and its data: a teacher, and rewards. Imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tuneline import storage
from tuneline.data.sources.refs import require
from tuneline.errors import UserError, blame
from tuneline.models.locate import ModelRef, pin_model
from tuneline.recipe.load import map_places, places_in
from tuneline.recipe.rewards import FROM_PYTHON, IN_FILE
from tuneline.recipe.sections import as_list
from tuneline.recipe.trained import STAGE_PREFIX

_KEYS = ("teacher", "rewards", "metrics")


@dataclass(frozen=True)
class Helpers:
    """Under the names that the recipe gives them. The model of a stage that has yet to run is missing."""

    models: dict[str, ModelRef] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)  # of the models, and of the files with reward functions

    @classmethod
    def of(cls, spec: Any, finished: Mapping[str, Path], trust_remote_code: bool) -> Helpers:
        """`finished` has the model folders of the earlier stages."""
        models = {}
        for name in getattr(spec, "helpers", ()):
            if not name.startswith(STAGE_PREFIX):
                place, _, commit = (name, "", "") if Path(name).is_absolute() else name.partition("@")
                models[name] = pin_model(place, commit or None, trust_remote_code)
            elif folder := finished.get(name.removeprefix(STAGE_PREFIX)):
                models[name] = ModelRef(str(folder), None, trust_remote_code)
        digests = {name: model.digest() for name, model in models.items()}
        for reward in getattr(spec, "all_rewards", ()):
            if isinstance(reward, str) and (found := IN_FILE.fullmatch(reward)):
                require(path := Path(found["file"]))
                with blame(str(path), OSError):
                    digests[found["file"]] = f"sha256:{storage.digest_file(path)}"
        return cls(models, digests)

    def by_contents(self, settings: dict[str, Any]) -> dict[str, Any]:
        """A stage's settings, with digests in place of these names."""
        return _mapped(settings, lambda name: self.digests.get(name, "(not trained yet)"))

    def pinned(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Likewise with the commit of each Hub model."""
        commits = {name: f"{model.name}@{model.revision}" for name, model in self.models.items() if model.revision}
        return _mapped(settings, lambda name: commits.get(name, name))

    def from_outside(self) -> list[str]:
        """The digests of those that no stage makes."""
        return [digest for name, digest in self.digests.items() if not name.startswith(STAGE_PREFIX)]

    def unchanged_model(self, name: str) -> ModelRef:
        if self.models[name].digest() != self.digests[name]:
            raise UserError(f"{name} was changed after the run began; run it again")
        return self.models[name]


def without_local_helpers(settings: dict[str, Any]) -> dict[str, Any]:
    """For what is published with a model: a key is left out if it names a file of this machine, or a function."""

    def is_local(key: str) -> bool:
        names = [*places_in({key: settings[key]}), *map(str, as_list(settings[key]))]
        if key == "metrics" and any(name.startswith(STAGE_PREFIX) for name in names):  # it can do without those
            return True
        return any(Path(name).is_absolute() or FROM_PYTHON.fullmatch(name) for name in names)

    local = {key for key in _KEYS if key in settings and is_local(key)}
    local |= {"reward_weights"} if "rewards" in local else set()
    return {key: value for key, value in settings.items() if key not in local}


def _mapped(settings: dict[str, Any], change: Any) -> dict[str, Any]:
    return settings | map_places({key: settings[key] for key in _KEYS if key in settings}, change)
