"""Pretrain, fine-tune and align Hugging Face models from one recipe file. Each command is a function here."""

from typing import TYPE_CHECKING, Any

from tuneline.errors import UserError
from tuneline.imports import import_quickly
lazy from tuneline.calls import public
lazy from tuneline.devices.allocator import prepare_torch

if TYPE_CHECKING:
    from tuneline.inference.chat import chat
    from tuneline.inference.embed import embed
    from tuneline.inference.generate import generate
    from tuneline.inference.inspect import inspect
    from tuneline.inference.loaded import unload
    from tuneline.inference.predict import predict
    from tuneline.publish.push import push
    from tuneline.recipe.bundled import recipes
    from tuneline.runner.compare import compare
    from tuneline.runner.doctor import doctor
    from tuneline.runner.evaluate import evaluate
    from tuneline.runner.plan import plan
    from tuneline.runner.reproduce import reproduce
    from tuneline.runner.run import run

__all__ = [
    "UserError",
    "chat",
    "compare",
    "doctor",
    "embed",
    "evaluate",
    "generate",
    "inspect",
    "plan",
    "predict",
    "push",
    "recipes",
    "reproduce",
    "run",
    "unload",
]

# Imported on first use, because torch alone takes longer than `tuneline --help` may.
_HOMES = {
    **{name: f"runner.{name}" for name in ("run", "plan", "reproduce", "compare", "evaluate", "doctor")},
    **{name: f"inference.{name}" for name in ("predict", "embed", "generate", "chat", "inspect")},
    "unload": "inference.loaded",
    "push": "publish.push",
    "recipes": "recipe.bundled",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tuneline' has no attribute '{name}'")
    prepare_torch()
    function = getattr(import_quickly(f"tuneline.{_HOMES[name]}"), name)
    globals()[name] = public(function, trains=name in ("run", "reproduce"))
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
