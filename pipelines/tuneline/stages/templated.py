"""What the stages share whose rows are written in a chat template."""

from datetime import date
from typing import Any

from tuneline.data.encoding.builtin_templates import CHATML, CHATML_TOKENS
from tuneline.data.encoding.chat import OPTIONS, UNTRAINED, ChatFormat, with_bos
from tuneline.data.encoding.replies import Strings
from tuneline.engine.training.checkpoints import Checkpoints
from tuneline.stages.base import Job, Paths
from tuneline.stages.trained import TrainedStage


class TemplatedStage(TrainedStage):
    chat_format = ChatFormat

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        settings, self.today = self.tokenizer.init_kwargs, self.spec.chat_template_date or date.today()
        if job.template or self.spec.chat_template == "chatml":
            self.tokenizer.chat_template = job.template.text if job.template else with_bos(CHATML, self.tokenizer)
            settings.pop(UNTRAINED, None)
            settings.pop(OPTIONS, None)
        if self.spec.chat_template_kwargs:
            settings[OPTIONS] = settings.get(OPTIONS, {}) | self.spec.chat_template_kwargs
        self.chat = self.chat_format(self.tokenizer, lambda: self.today)
        self.strings: Strings = "with system" if self.chat.is_untrained else "turns"
        if self.spec.chat_template == "none":
            self.strings = "unchanged"
        if self.rows.facts["train"]["conversations"]:
            settings.pop(UNTRAINED, None)

    def tokens_to_add(self) -> dict[str, bool]:
        """Marks that the model's own template has as plain text stay so."""
        own = str(self.tokenizer.chat_template)
        if self.job.template:
            source, needed = str(self.job.template.text), self.job.template.tokens
        elif self.spec.chat_template == "chatml":
            source, needed = CHATML, dict.fromkeys(CHATML_TOKENS, True)
        else:
            source, needed = own, {}
        named = {token: token in source for token in self.spec.added_tokens}
        return named | {token: special for token, special in needed.items() if token not in own}

    def encoding_key(self) -> Any:
        return [self.strings, self._date]

    @property
    def _date(self) -> dict[str, str]:
        return {"chat_template_date": self.today.isoformat()} if self.chat.template.has_date else {}

    def scoring_settings(self) -> dict[str, Any]:
        """The saved tokenizer has the template, which this stage may have been the first to train on."""
        were_plain = self.strings == "with system" and self.rows.facts["eval"]["plain_prompts"]
        template = "none" if were_plain or self.strings == "unchanged" else "auto"
        return super().scoring_settings() | self._date | {"chat_template": template}

    def run(self, paths: Paths) -> dict[str, Any]:
        """A stage that is resumed on another day keeps the date that it began with."""
        self.today = date.fromisoformat(Checkpoints(paths.checkpoints).remember("date", self.today.isoformat))
        return super().run(paths) | self._date
