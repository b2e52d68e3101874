"""What stands between the user's program and each of tuneline's functions.

Arguments of a wrong type are refused, threads take turns, and what tuneline sets in other libraries is put back.
"""

import inspect
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, wraps
from threading import Lock, RLock
from typing import Any

lazy from pydantic import ConfigDict, TypeAdapter, ValidationError

from tuneline.errors import UserError

_TURN, _COUNTING = RLock(), Lock()
_UNDO = ExitStack()
_calls_under_way, _is_quiet = 0, False


def public(function: Callable[..., Any], trains: bool) -> Callable[..., Any]:
    """A function that `trains` takes no turn, since other threads would wait for hours."""
    around = _training if trains else one_at_a_time

    @wraps(function)
    def call(*arguments: Any, **named: Any) -> Any:
        bound = (signature := inspect.signature(function)).bind(*arguments, **named)
        for name, value in bound.arguments.items():
            parameter = signature.parameters[name]
            several = parameter.kind == parameter.VAR_POSITIONAL
            checked = [_checked(name, parameter.annotation, each) for each in (value if several else [value])]
            bound.arguments[name] = tuple(checked) if several else checked[0]
        with around():
            result = function(*bound.args, **bound.kwargs)
        return _in_turns(result) if isinstance(result, Iterator) else result

    call.__module__ = "tuneline"  # where pickle must look for it
    return call


def _checked(name: str, annotation: Any, value: Any) -> Any:
    try:
        return _adapter(annotation).validate_python(value)
    except ValidationError as error:
        wanted = error.errors()[0]["msg"].removeprefix("Input ")
        raise UserError(f"`{name}` cannot be this {type(value).__name__}: {wanted}") from None


@cache
def _adapter(annotation: Any) -> Any:
    return TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True))


def _in_turns[T](results: Iterator[T]) -> Iterator[T]:
    """Their work is done as they are asked for."""
    while True:
        with one_at_a_time():
            try:
                result = next(results)
            except StopIteration:
                return
        yield result


@contextmanager
def one_at_a_time() -> Iterator[None]:
    """A model and its tokenizer are changed while they are used. One call takes all the cores anyway."""
    with _TURN, _quiet():
        yield


@contextmanager
def _training() -> Iterator[None]:
    """A stage seeds every generator, and the user's own random numbers should not start again from there."""
    with ExitStack() as stack, _quiet():
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
        yield


@contextmanager
def _quiet() -> Iterator[None]:
    global _calls_under_way, _is_quiet
    with _COUNTING:
        _calls_under_way += 1
    quieten_transformers()
    try:
        yield
    finally:
        with _COUNTING:
            _calls_under_way -= 1
            if not _calls_under_way:
                _UNDO.close()
                _is_quiet = False


def quieten_transformers() -> None:
    """For the calls under way, once it is imported. tuneline reports missing weights and progress in its own words."""
    global _is_quiet
    with _COUNTING:
        if _calls_under_way and not _is_quiet and (logging := sys.modules.get("transformers.utils.logging")):
            _is_quiet = True
            _UNDO.callback(logging.set_verbosity, logging.get_verbosity())
            logging.set_verbosity_error()
            _UNDO.callback(logging.set_tqdm_hook, logging.set_tqdm_hook(_hidden_bar))


def _hidden_bar(make: Callable[..., Any], arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    return make(*arguments, **named | {"disable": True})
