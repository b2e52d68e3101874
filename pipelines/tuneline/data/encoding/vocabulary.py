"""Learning a tokenizer from text, with the same result every time."""

from collections.abc import Callable, Iterator
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from tuneline.errors import UserError
from tuneline.recipe import schema

_MASK = AddedToken("<mask>", lstrip=True, special=True)  # it stands for a word with its space, as byte-level tokens do
_SPECIALS = {"pad": "<pad>", "bos": "<s>", "eos": "</s>", "unk": "<unk>", "mask": _MASK}


def learn_tokenizer(texts: Callable[[], Iterator[str]], spec: schema.Tokenizer) -> Any:
    specials = _SPECIALS if spec.special_tokens else {}
    options: dict[str, Any] = {
        "vocab_size": spec.vocab_size,
        "special_tokens": [*specials.values()],
        "show_progress": False,
    }
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), *([normalizers.Lowercase()] * spec.lowercase)])
    {"bpe": _bpe, "wordpiece": _wordpiece, "wordlevel": _wordlevel}[spec.algorithm](tokenizer, texts, options)
    if tokenizer.get_vocab_size() > spec.vocab_size:
        raise UserError(f"vocab_size must be at least {tokenizer.get_vocab_size()} to hold the alphabet")
    named: dict[str, Any] = {f"{role}_token": token for role, token in specials.items()}
    if specials:
        ids = [(token, tokenizer.token_to_id(token)) for token in ("<s>", "</s>")]
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", "<s> $A </s> $B </s>", ids)
        named |= {"cls_token": "<s>", "sep_token": "</s>"}
    inputs = ["input_ids", "attention_mask"]
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, model_input_names=inputs, clean_up_tokenization_spaces=False, **named
    )


def _bpe(tokenizer: Tokenizer, texts: Callable[[], Iterator[str]], options: dict[str, Any]) -> None:
    """Over bytes, so that any text at all comes back as it went in."""
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.train_from_iterator(
        texts(), trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **options)
    )


def _wordpiece(tokenizer: Tokenizer, texts: Callable[[], Iterator[str]], options: dict[str, Any]) -> None:
    # The trainer numbers the pieces `##x` in hash order and breaks ties by number. Naming them first fixes both.
    alphabet = {
        letter for text in texts() for letter in tokenizer.normalizer.normalize_str(text) if not letter.isspace()
    }
    fixed = options["special_tokens"] + [f"##{letter}" for letter in sorted(alphabet)]
    learner = Tokenizer(models.WordPiece(unk_token="<unk>"))
    learner.normalizer = tokenizer.normalizer
    learner.pre_tokenizer = tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    learner.train_from_iterator(texts(), trainers.WordPieceTrainer(**options | {"special_tokens": fixed}))
    tokenizer.model = models.WordPiece(learner.get_vocab(), unk_token="<unk>")
    tokenizer.decoder = decoders.WordPiece()


def _wordlevel(tokenizer: Tokenizer, texts: Callable[[], Iterator[str]], options: dict[str, Any]) -> None:
    tokenizer.model = models.WordLevel(unk_token="<unk>")
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.train_from_iterator(texts(), trainers.WordLevelTrainer(**options))
