"""Continuing a prompt, or many."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tuneline.data.encoding.store import chunks
from tuneline.data.encoding.template import Options
from tuneline.data.encoding.text import tokenize
from tuneline.data.formats.cells import Dropped
from tuneline.engine.generation.sampling import SamplingParams
from tuneline.errors import UserError, blame
from tuneline.inference.completion import TextGenerator, Tools, template_options
from tuneline.inference.inputs import Texts, read_inputs


def generate(
    model: str | Path,
    prompt: Texts = (),
    input: Any = None,
    column: str | None = None,
    *,
    max_new_tokens: int = 50,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    beams: int = 1,
    seed: int | None = None,
    stop: str | Sequence[str] = (),
    as_chat: bool = False,
    tools: Tools = None,
    chat_template_kwargs: Options | None = None,
    quantization: str | None = None,
    precision: str = "auto",
    on_text: Callable[[str], None] | None = None,
    trust_remote_code: bool = False,
) -> Any:
    """The continuation of one prompt, which `on_text` also gets as it comes. Greedy unless told how to sample.

    For a list of prompts, or the file `input`, an iterator of `{"prompt", "completion"}` in their order.
    `as_chat` puts each prompt into the chat template as the user's turn, and so do `tools` and `chat_template_kwargs`.
    """
    params = SamplingParams(max_new_tokens, temperature, top_k, top_p, beams)
    stop = [stop] if isinstance(stop, str) else stop
    rows = read_inputs(prompt, input, column, ("prompt", "text", "instruction"))
    options = template_options(tools, chat_template_kwargs)
    as_chat = as_chat or bool(options)
    generator = TextGenerator(model, params, seed, stop, quantization, precision, trust_remote_code, options)

    def complete(texts: list[str], on_text: Callable[[str], None] | None = None) -> list[str]:
        with blame("the prompt", Dropped):
            written = [
                generator.prompt_for([{"role": "user", "content": text}]) if as_chat else generator.chat.prompt(text)
                for text in texts
            ]
        # With nothing to go on from, a model starts as it would after the end of another text.
        prompts = [ids or [generator.tokenizer.eos_token_id] for ids in tokenize(generator.tokenizer, written)]
        return generator.complete(prompts, as_chat, on_text)

    def stream() -> Iterator[dict[str, str]]:
        for texts in chunks((each.row["text"] for each in rows), len):
            yield from ({"prompt": text, "completion": new} for text, new in zip(texts, complete(texts), strict=True))

    if isinstance(prompt, str):
        return complete([prompt], on_text)[0]
    if on_text:
        raise UserError("only a single prompt can be streamed")
    return stream()
