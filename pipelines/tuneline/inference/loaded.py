"""The models that were used last stay in memory, so that a call need not load its model again."""

from collections.abc import Callable
from typing import Any

from tuneline import storage
from tuneline.calls import one_at_a_time
from tuneline.models.locate import ModelRef
lazy from tuneline.devices.device import current_device

_MOST_KEPT, _SMALL_WEIGHTS = 4, 2**28  # a model with more weights leaves before another one comes
_KEPT: dict[Any, tuple[Any, int]] = {}  # the last that was used is last


def kept[T](model_ref: ModelRef, use: tuple[Any, ...], load: Callable[[], tuple[T, Any]]) -> T:
    """What `load` gives beside its model, for this `use` of it. A model whose files have changed is loaded anew."""
    folders = [ref.folder for ref in (model_ref, model_ref.base()) if ref and ref.folder]
    files = [storage.file_state(path) for folder in folders for path in sorted(folder.iterdir())]
    key = (model_ref, storage.digest(files), id(current_device()), *use)
    if key not in _KEPT:
        staying = [other for other, (_, size) in _KEPT.items() if size <= _SMALL_WEIGHTS][1 - _MOST_KEPT :]
        _drop([other for other in _KEPT if other not in staying])
        loaded, model = load()
        _KEPT[key] = loaded, sum(weight.numel() for weight in model.parameters())
    _KEPT[key] = _KEPT.pop(key)
    return _KEPT[key][0]


@one_at_a_time()
def unload() -> None:
    """Free the memory of the models that `predict`, `embed`, `generate` and `chat` have kept."""
    _drop(list(_KEPT))


def _drop(keys: list[Any]) -> None:
    for key in keys:
        _KEPT.pop(key, None)
    if keys:
        current_device().release_memory()
