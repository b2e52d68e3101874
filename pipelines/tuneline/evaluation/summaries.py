"""ROUGE, as F1 and without stemming. On English it equals the `rouge-score` package, which drops all other letters."""

import re
from collections import Counter
from collections.abc import Sequence

from tuneline.evaluation.intervals import Scores, means

_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, kana and Han, in which a character counts as a word
_WORD = re.compile(rf"[{_UNSPACED}]|(?:(?![{_UNSPACED}_])[\w\u0300-\u036f\u0900-\u0963\u0966-\u0dff])+")
_SENTENCE_END = re.compile(r"(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b[a-z]\.[a-z]\.)(?<!\b[DM]r\.)\s+(?![a-z])|(?<=[。！？])|\n")


def rouge(summaries: Sequence[str], references: Sequence[str]) -> Scores:
    pairs = [[_WORD.findall(text.lower()) for text in pair] for pair in zip(summaries, references, strict=True)]
    return means(
        rouge_1=[_ngram_f1(ours, theirs, 1) for ours, theirs in pairs],
        rouge_2=[_ngram_f1(ours, theirs, 2) for ours, theirs in pairs],
        rouge_l=[2 * _longest_common(ours, theirs) / max(1, len(ours) + len(theirs)) for ours, theirs in pairs],
    )


def _ngram_f1(ours: list[str], theirs: list[str], n: int) -> float:
    first, second = (Counter(zip(*(words[at:] for at in range(n)), strict=False)) for words in (ours, theirs))
    return 2 * (first & second).total() / max(1, first.total() + second.total())


def _longest_common(ours: list[str], theirs: list[str]) -> int:
    """The length of their longest common subsequence."""
    lengths = [0] * (len(theirs) + 1)
    for word in ours:
        above, lengths = lengths, [0]
        for at, other in enumerate(theirs):
            lengths.append(above[at] + 1 if word == other else max(above[at + 1], lengths[at]))
    return lengths[-1]


def first_sentence(text: str) -> str:
    return _SENTENCE_END.split(text.strip(), maxsplit=1)[0]
