"""A chat template that a recipe takes from a file or from another model. Imports no torch."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tuneline import storage
from tuneline.data.sources.refs import require
from tuneline.errors import UserError, blame
from tuneline.models.locate import ModelRef, pin_model
from tuneline.recipe.trained import TEMPLATE_KEYWORDS

_LOOKS_SPECIAL = re.compile(r"<\|[^<>\s]+?>|<[^<>\s|]+\|>|<｜[^<>]+?｜>|<(?:start|end)_of_turn>")


@dataclass(frozen=True)
class TemplateRef:
    name: str  # for a Hub id, with `@` and its commit
    text: str | dict[str, str]  # some models have several, by name
    tokens: dict[str, bool]  # those that it needs, and whether each is special

    @property
    def digest(self) -> str:
        return f"sha256:{storage.digest([self.text, self.tokens])}"

    @classmethod
    def of(cls, spec: Any) -> TemplateRef | None:
        """None unless the stage names one."""
        if (name := getattr(spec, "chat_template", "auto")) in TEMPLATE_KEYWORDS:
            return None
        with blame("chat_template", OSError, UnicodeDecodeError):
            if (path := Path(name)).is_absolute() and not path.is_dir():
                require(path)
                text = path.read_text("utf-8-sig")
                return cls(name, text, dict.fromkeys(_LOOKS_SPECIAL.findall(text), True))
            place, _, commit = (name, "", "") if path.is_absolute() else name.partition("@")
            return cls._of_model(pin_model(place, commit or None, False))

    @classmethod
    def _of_model(cls, model: ModelRef) -> TemplateRef:
        settings, file = model.read("tokenizer_config.json") or {}, model.file("chat_template.jinja")
        text = (
            file.read_text("utf-8-sig") if file else (model.read("chat_template.json") or settings).get("chat_template")
        )
        if not text:
            raise UserError(f"{model.name} has no chat template")
        text = {each["name"]: each["template"] for each in text} if isinstance(text, list) else text
        added = settings.get("added_tokens_decoder", {}).values() or (model.read("tokenizer.json") or {}).get(
            "added_tokens"
        )
        tokens = {each["content"]: each["special"] for each in added or () if each["content"].strip()}
        name = f"{model.name}@{model.revision}" if model.revision else model.name
        return cls(name, text, {token: special for token, special in tokens.items() if token in str(text)})
