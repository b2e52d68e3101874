"""Giving an object another attribute for a while."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

Patch = tuple[Any, str, Any]  # an object, an attribute's name and its value
_UNSET = sentinel("_UNSET")


@contextmanager
def patch_attrs(patches: Sequence[Patch]) -> Iterator[None]:
    """Only the objects change, never their classes."""
    originals = [(owner.__dict__, name, owner.__dict__.get(name, _UNSET)) for owner, name, _ in patches]
    for owner, name, value in patches:
        owner.__dict__[name] = value
    try:
        yield
    finally:
        for attributes, name, original in originals:
            if original is _UNSET:
                attributes.pop(name, None)
            else:
                attributes[name] = original


def patch_attr(owner: Any, name: str, value: Any) -> AbstractContextManager[None]:
    return patch_attrs([(owner, name, value)])
