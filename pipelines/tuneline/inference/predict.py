"""`predict`: an answer for each text, in their order, beside the other columns of their table."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any

from tuneline.data.encoding.languages import takes_languages
from tuneline.data.encoding.store import chunks
from tuneline.data.formats.rows import Row, texts_in
from tuneline.devices.device import current_device
from tuneline.errors import UserError
from tuneline.inference.inputs import Input, Texts, read_inputs
from tuneline.inference.loaded import kept
from tuneline.inference.outputs import output_path, write_rows
from tuneline.inference.predictor import TASKS, Predictor, problem_type
from tuneline.inference.reward_models import RewardModel
from tuneline.inference.scorers import Scorers
from tuneline.models.describe import Head, head_of, load_config, load_tokenizer, trained_max_length
from tuneline.models.load import load_for_inference
from tuneline.models.locate import ModelRef, locate_model

_ANSWER_KEYS = ("prediction", "score", "probabilities", "entities", "candidates", "truncated")


def predict(
    model: str | Path,
    texts: Texts = (),
    input: Any = None,
    column: str | None = None,
    beams: int = 1,
    precision: str = "auto",
    trust_remote_code: bool = False,
    *,
    probabilities: bool = False,
    output: str | Path | None = None,
) -> Any:
    """An iterator with a dict for each text, whose answer is under `prediction`; None if the text is blank.

    `texts` are strings, `(text, text_pair)` tuples, dicts, a DataFrame or a Dataset; `input` is a file. A table's other
    columns are kept. `probabilities` adds each label's. With `output`, it writes that file and returns its path.
    """
    path = None if output is None else output_path(output, input)
    model_ref = locate_model(model, trust_remote_code=trust_remote_code)
    head = head_of(model_ref)
    if head not in TASKS:
        instead = "generate" if head == "causal" else "embed"
        raise UserError(f"{model} has no head that predicts; try `tuneline {instead}`")
    if beams != 1 and (head != "seq2seq" or beams < 1):
        raise UserError("--beams is for translation and summarization, and at least 1")
    if probabilities and (head != "sequence" or problem_type(load_config(model_ref)) == "regression"):
        raise UserError("--probabilities is for classifiers of texts")
    roles, answer = TASKS[head]
    inputs = read_inputs(texts, input, column, roles, model_ref.metadata.get("columns"))
    answers_to: Callable[[list[Row]], list[Row]]
    if "reward" in model_ref.metadata.get("scoring", ()):
        answers_to = kept(model_ref, ("predict", precision), lambda: _load_reward_model(model_ref, precision))
    else:
        loaded = kept(model_ref, ("predict", precision), lambda: _load(model_ref, head, precision))
        answers_to = partial(answer, replace(loaded, beams=beams, probabilities=probabilities))

    def stream() -> Iterator[Row]:
        for chunk in chunks(inputs, lambda each: sum(map(len, texts_in(each.row)))):
            filled = [any(map(str.strip, texts_in(each.row))) for each in chunk]
            answers = iter(answers_to([each.row for each in compress(chunk, filled)]) if any(filled) else ())
            for each, has_text in zip(chunk, filled, strict=True):
                yield _beside(each, next(answers) if has_text else {"prediction": None}, as_table=path is not None)

    if path is None:
        return stream()
    write_rows(stream(), path)
    return path


def _load(model_ref: ModelRef, head: Head, precision: str) -> tuple[Predictor, Any]:
    tokenizer, precision = (
        load_tokenizer(model_ref),
        current_device().resolve_precision(precision, load_config(model_ref)),
    )
    model = load_for_inference(model_ref, head, precision)
    if takes_languages(tokenizer) and not (model_ref.metadata or model.generation_config.forced_bos_token_id):
        raise UserError(
            f"{model_ref.name} does not say which languages to translate; a `translation` stage saves them with it"
        )
    max_length = trained_max_length(model_ref, model.config, tokenizer)
    return Predictor(
        Scorers(model, head, precision), tokenizer, max_length, model_ref.metadata.get("calibration", {})
    ), model


def _load_reward_model(model_ref: ModelRef, precision: str) -> tuple[Callable[[list[Row]], list[Row]], Any]:
    """It reads a prompt and a reply in its chat template, as it did in training."""
    model = RewardModel(model_ref, None, precision)

    def rewards(rows: list[Row]) -> list[Row]:
        if not all("text_pair" in row for row in rows):
            raise UserError("a reward model needs a prompt and a reply: give pairs, or the columns text and text_pair")
        exchanges = [
            {"prompt": row["text"], "completion": row["text_pair"], "origin": repr(row["text"][:60])} for row in rows
        ]
        return [{"prediction": float(f"{reward:.7g}")} for reward in model(exchanges)]

    return rewards, model.scorer.model


def _beside(given: Input, answer: Row, as_table: bool) -> Row:
    """In a file the texts keep their own columns; elsewhere they are `text`. No column is lost to one of our names."""
    ours = answer if as_table else given.row | answer
    columns = {}
    for name, value in given.columns.items():
        if name in given.used and (not as_table or name in answer):
            continue
        while name in _ANSWER_KEYS or name in ours or name in columns:
            name = f"input_{name}"
        columns[name] = value
    return columns | ours
