"""The user's own functions: rewards, which are called as TRL calls them, and metrics, as scikit-learn does."""

import asyncio
import inspect
import math
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from threading import Thread
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from tuneline import storage
from tuneline.data.formats.cells import column_key
from tuneline.data.formats.rows import Row, prompt_of
from tuneline.errors import UserError, unknown
from tuneline.evaluation.intervals import Scores, bootstrap
from tuneline.recipe.rewards import GIVEN_FUNCTIONS, IN_FILE
from tuneline.stages.base import Job

_NOT_COLUMNS = ("prompt", "completion", "prompts", "completions", "completion_ids")


class Sample(NamedTuple):
    """What the model wrote for a question."""

    question: Row
    text: str
    token_ids: list[int]
    message: dict[str, Any] | None = None  # where the prompt is a conversation
    answer: str = ""  # the text after its thought; nothing, if it was cut off while thinking

    @property
    def place(self) -> str:
        return f"{self.question['origin']} ({prompt_of(self.question, None)[-60:]!r})"


def load_function(name: str, job: Job) -> Callable[..., Any]:
    if not (found := IN_FILE.fullmatch(name)):
        if name not in GIVEN_FUNCTIONS:
            raise UserError("it was a function given from Python; give it again, or name it as FILE.py:FUNCTION")
        return GIVEN_FUNCTIONS[name]
    path, digest = Path(found["file"]), job.helpers.digests[found["file"]]
    if not job.trust_remote_code:
        raise UserError(f"{path} is code. If you have read and trust it, pass --trust-remote-code.")
    if f"sha256:{storage.digest_file(path)}" != digest:
        raise UserError(f"{path} was changed after the run began; run it again")
    functions = {key: value for key, value in vars(_run_file(path, digest)).items() if callable(value)}
    if found["name"] not in functions:
        raise UserError(f"{path}: {unknown('function', found['name'], functions)}")
    return functions[found["name"]]


@cache
def _run_file(path: Path, digest: str) -> Any:
    """From its text, since cached bytecode can be stale. Meanwhile it can import the files beside it."""
    spec = spec_from_file_location(f"tuneline_rewards_{digest[-12:]}", path)
    assert spec
    module = sys.modules[spec.name] = module_from_spec(spec)
    sys.path.append(str(path.parent))
    try:
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except Exception as error:
        raise UserError(f"{path} could not be imported: {_in_words(error)}") from error
    finally:
        sys.path.remove(str(path.parent))
    return module


def call_function(function: Callable[..., Any], samples: Sequence[Sample], extras: dict[str, Any]) -> list[float]:
    """One number for each sample, with NaN where the function gives None."""
    try:
        result = _call(function, samples, extras)
    except Exception as error:
        culprit = next((sample for sample in samples if _fails(function, sample, extras)), None)
        where = culprit.place if culprit else f"the {len(samples)} samples from {samples[0].place} on"
        raise UserError(f"it raised {_in_words(error)}, for {where}") from error
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple) or len(values) != len(samples):
        given = f"{len(values)} values" if isinstance(values, list | tuple) else repr(values)[:40]
        raise UserError(f"it returned {given} for the {len(samples)} samples from {samples[0].place} on")
    for value, sample in zip(values, samples, strict=True):
        if value is not None and not (hasattr(value, "__float__") and math.isfinite(value)):
            raise UserError(f"it returned {repr(value)[:40]} for {sample.place}; give a finite number, or None")
    return [math.nan if value is None else float(value) for value in values]


def metric_scores(name: str, function: Callable[..., Any], true: Sequence[Any], predicted: Sequence[Any]) -> Scores:
    """A resample that the function cannot score, as when it lacks a class, counts as the whole."""

    def value(counts: np.ndarray) -> float:
        rows = np.repeat(np.arange(len(true)), counts.astype(int)).tolist()
        return float(function([true[at] for at in rows], [predicted[at] for at in rows]))

    try:
        if not math.isfinite(whole := value(np.ones(len(true)))):
            raise ValueError(f"it gave {whole}")
    except Exception as error:
        raise UserError(f"the metric {name} failed with {_in_words(error)}") from error

    def formula(counts: np.ndarray) -> dict[str, float]:
        with suppress(Exception):
            return {name: found if math.isfinite(found := value(counts)) else whole}
        return {name: whole}

    with warnings.catch_warnings(action="ignore"):
        return bootstrap(sparse.eye_array(len(true), format="csr"), formula)


def _call(function: Callable[..., Any], samples: Sequence[Sample], extras: dict[str, Any]) -> Any:
    tables = [sample.question["columns"] for sample in samples]
    names = dict.fromkeys(name for table in tables for name in table if name not in _NOT_COLUMNS)
    # A table's columns have lost their capitals and spaces, which the function's parameters may have.
    spelled = {column_key(name): name for name in inspect.signature(function).parameters}
    arguments = {spelled.get(name, name): [table.get(name) for table in tables] for name in names}
    arguments["prompts"] = [sample.question["prompt"] for sample in samples]
    arguments["completions"] = [[sample.message] if sample.message else sample.text for sample in samples]
    arguments["completion_ids"] = [sample.token_ids for sample in samples]
    result = function(**deepcopy(arguments) | extras)
    if not inspect.iscoroutine(result):
        return result
    return asyncio.run_coroutine_threadsafe(result, _event_loop()).result()


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, since a client or a semaphore is bound to the first. A notebook's own thread has its own."""
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _fails(function: Callable[..., Any], sample: Sample, extras: dict[str, Any]) -> bool:
    try:
        _call(function, [sample], extras)
    except Exception:
        return True
    return False


def _in_words(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = "" if frame.filename == __file__ else f" at {Path(frame.filename).name}, line {frame.lineno}"
    return f"{type(error).__name__}: {error}{place}"
