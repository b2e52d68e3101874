"""A conversation with a model, in the template that it was trained on."""

from collections.abc import Callable
from pathlib import Path

from tuneline.calls import one_at_a_time
from tuneline.data.encoding.chat import from_question, question_starts
from tuneline.data.encoding.template import Options
from tuneline.data.encoding.text import tokenize
from tuneline.data.formats.cells import Dropped
from tuneline.data.formats.messages import Message
from tuneline.engine.generation.sampling import SamplingParams
from tuneline.errors import blame
from tuneline.inference.completion import TextGenerator, Tools, template_options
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
        return self._reply({"role": "user", "content": text}, on_text)

    def give_result(self, text: str, on_text: Callable[[str], None] | None = None) -> str:
        """The same, after the result of the tool that the model has called. tuneline runs no tool itself."""
        return self._reply({"role": "tool", "content": text}, on_text)

    @one_at_a_time()
    def _reply(self, message: Message, on_text: Callable[[str], None] | None) -> str:
        generator, messages = self.generator, [*self.messages, message]
        needed = min(generator.params.max_new_tokens, (context_length(generator.model.config) or 2**30) // 2)
        while True:
            with blame("the conversation", Dropped):
                (prompt,) = tokenize(generator.tokenizer, [generator.prompt_for(messages)])
            if generator.room(prompt) >= needed or len(starts := question_starts(messages)) < 2:
                break
            messages = from_question(messages, starts, 1)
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
    tools: Tools = None,
    chat_template_kwargs: Options | None = None,
    quantization: str | None = None,
    precision: str = "auto",
    trust_remote_code: bool = False,
) -> Conversation:
    """Start a conversation. `persona` says who the assistant is, in words that a base model follows too."""
    introduction = persona and f"This is a conversation between a human and an assistant. The assistant is {persona}."
    params = SamplingParams(max_new_tokens, temperature, top_k, top_p)
    options = template_options(tools, chat_template_kwargs)
    generator = TextGenerator(model, params, seed, (), quantization, precision, trust_remote_code, options)
    return Conversation(generator, "\n".join(filter(None, [introduction, system])))
