"""Translators that are told their languages by a token in each text: NLLB, mBART, M2M100 and their kin."""

from typing import Any

from tuneline.errors import UserError, unknown

_ROLES = ("source_language", "target_language")


def takes_languages(tokenizer: Any) -> bool:
    return hasattr(tokenizer, "set_tgt_lang_special_tokens")


def set_languages(tokenizer: Any, source: str | None, target: str | None) -> None:
    """None keeps what an earlier stage has set. The tokenizer's own default is not used: it is English for both."""
    if not takes_languages(tokenizer):
        if source or target:
            raise UserError(
                "this model has no language tokens, so it would ignore `source_language` and `target_language`"
            )
        return
    chosen = {
        role: given or tokenizer.init_kwargs.get(role) for role, given in zip(_ROLES, (source, target), strict=True)
    }
    codes = list(getattr(tokenizer, "lang_code_to_id", None) or tokenizer.extra_special_tokens)
    for role, code in chosen.items():
        if code is None:
            raise UserError(
                f"this model must be told `source_language` and `target_language`, as codes such as {codes[0]}"
            )
        if code not in codes:
            raise UserError(unknown(role, code, codes))
    tokenizer.src_lang, tokenizer.tgt_lang = chosen.values()
    tokenizer.init_kwargs |= chosen | {"src_lang": tokenizer.src_lang, "tgt_lang": tokenizer.tgt_lang}


def target_language_setting(tokenizer: Any) -> dict[str, int]:
    """How `generate` is told the target language. The first mBART starts its decoder from that token."""
    if not takes_languages(tokenizer):
        return {}
    first, last = tokenizer(text_target="")["input_ids"]
    return {"decoder_start_token_id": last} if first == tokenizer.eos_token_id else {"forced_bos_token_id": first}
