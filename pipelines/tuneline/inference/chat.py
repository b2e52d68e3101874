"""A conversation with a model, in the template that it was trained on."""

from collections.abc import Callable
from pathlib import Path

from tuneline.data.encoding.chat import without_oldest_turn
from tuneline.data.encoding.text import tokenize
from tuneline.data.formats.cells import Dropped, Message
from tuneline.engine.generation.sampling import SamplingParams
from tuneline.errors import blame
from tuneline.inference.completion import TextGenerator
from tuneline.models.describe import context_length


class Conversation:
    """`messages` holds what the model still remembers."""

    def __init__(self, generator: TextGenerator, system: str | None) -> None:
        self.generator = generator
        self._opening = [{"role": "system", "content": system}] if system else []
        self.messages: list[Message] = list(self._opening)

    def reset(self) -> None:
        self.messages = list(self._opening)

    def say(self, text: str, on_text: Callable[[str], None] | None = None) -> str:
        """The model's reply, which `on_text` also gets as it comes. The oldest turns are forgotten to make room."""
        generator, messages = self.generator, [*self.messages, {"role": "user", "content": text}]
        needed = min(generator.params.max_new_tokens, (context_length(generator.model.config) or 2**30) // 2)
        while True:
            with blame("the conversation", Dropped):
                (prompt,) = tokenize(generator.tokenizer, [generator.chat.prompt(messages)])
            if generator.room(prompt) >= needed or not (shorter := without_oldest_turn(messages)):
                break
            messages = shorter
        (reply,) = generator.complete([prompt], replying=True, on_text=on_text)
        self.messages = [*messages, {"role": "assistant", "content": reply}]
        return reply


def chat(
    model: str | Path,
    system: str | None = None,
    persona: str | None = None,
    *,
    max_new_tokens: int = 256,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    quantization: str | None = None,
    precision: str = "auto",
    trust_remote_code: bool = False,
) -> Conversation:
    """Start a conversation. `persona` says who the assistant is, in words that a base model follows too."""
    introduction = persona and f"This is a conversation between a human and an assistant. The assistant is {persona}."
    params = SamplingParams(max_new_tokens, temperature, top_k, top_p)
    generator = TextGenerator(model, params, seed, (), quantization, precision, trust_remote_code)
    return Conversation(generator, "\n".join(filter(None, [introduction, system])))
