"""The one error that users are meant to see."""

import difflib
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager


class UserError(Exception):
    """Something that the user can put right. The command line prints it without a traceback and exits with 2."""


def unknown(what: str, name: object, valid: Iterable[str]) -> str:
    """Words for a name that does not exist: the nearest valid one, or else all of them."""
    names = list(valid)
    folded = {valid_name.casefold(): valid_name for valid_name in names}
    if nearest := difflib.get_close_matches(str(name).casefold(), folded, n=1):
        return f"unknown {what} '{name}'; did you mean '{folded[nearest[0]]}'?"
    return f"unknown {what} '{name}'; choose from: {', '.join(names) or '(none)'}"


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


@contextmanager
def blame(subject: str, *causes: type[Exception]) -> Iterator[None]:
    """Put `subject` in front of any UserError raised inside, and turn a library's `causes` into one."""
    caught: tuple[type[Exception], ...] = (UserError, *causes)
    try:
        yield
    except caught as error:
        raise UserError(f"{subject}: {error}") from error


class Diverged(UserError):
    """Training gave numbers that are not finite."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped training, after a checkpoint was saved."""

    def __init__(self, signal: int, message: str) -> None:
        super().__init__(message)
        self.signal = signal


def releasing_frames[T](work: Callable[[], T]) -> T:
    """A notebook keeps the last traceback, whose frames would keep the model on the GPU."""
    try:
        return work()
    except BaseException as error:
        link: BaseException | None = error
        while link:
            traceback.clear_frames(link.__traceback__)
            if isinstance(error, KeyboardInterrupt | UserError):  # a cleared frame still holds its function's closure
                link.__traceback__ = None
            link = link.__cause__ or link.__context__
        raise
