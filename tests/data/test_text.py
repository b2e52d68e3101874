"""Tokenizers that we train, Vietnamese, and words aligned over tokens."""

import random
from unicodedata import normalize

import pytest
import transformers

from support import real_tokenizer_folder, sample, tokenizer_for
from tuneline.data.encoding import passages, text
from tuneline.data.encoding.vocabulary import learn_tokenizer
from tuneline.models.describe import load_config, load_tokenizer, resolve_max_length, scratch_config
from tuneline.models.locate import ModelRef
from tuneline.recipe import schema
from tuneline.recipe.sections import FromScratch

SENTENCE = "Giảng viên giải thích rất dễ hiểu nhưng phòng học quá nóng"
SEGMENTED = "Giảng_viên giải_thích rất dễ hiểu nhưng phòng học quá nóng"


def learn(**settings):
    spec = schema.Tokenizer(kind="tokenizer", data="-", vocab_size=400, **settings)
    return learn_tokenizer(lambda: (row["text"] for row in sample("reviews")), spec)


def test_the_default_tokenizer_gives_back_any_text(tmp_path):
    learn().save_pretrained(tmp_path)
    tokenizer, draw = transformers.AutoTokenizer.from_pretrained(tmp_path), random.Random(0)
    awkward = ["".join(draw.choices(" \n\t.,'a1é中🙂ữ", k=12)) for _ in range(50)]
    for written in ["Tôi thích", SENTENCE, "don 't , ok .", *awkward]:
        assert tokenizer.decode(tokenizer(written).input_ids, skip_special_tokens=True) == written


@pytest.mark.parametrize("algorithm", ["bpe", "wordpiece", "wordlevel"])
def test_a_written_mask_takes_exactly_the_place_of_a_word(tmp_path, algorithm):
    learn(algorithm=algorithm).save_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    word = tokenizer("it the", add_special_tokens=False).input_ids[-1]
    expected = [tokenizer.mask_token_id if token == word else token for token in tokenizer("it the food").input_ids]
    assert tokenizer("it <mask> food").input_ids == expected


def test_a_fresh_model_names_its_own_tokenizers_special_tokens():
    config = scratch_config(FromScratch(type="modernbert", tokenizer="-"), learn(), "masked")
    assert (config.pad_token_id, config.cls_token_id, config.sep_token_id) == (0, 1, 2)


@pytest.mark.parametrize("algorithm", ["bpe", "wordpiece", "wordlevel"])
def test_learning_is_repeatable_and_unknown_words_are_not_padding(algorithm):
    tokenizer = learn(algorithm=algorithm)
    assert tokenizer.get_vocab() == learn(algorithm=algorithm).get_vocab()
    assert tokenizer.decode(tokenizer("the food was").input_ids, skip_special_tokens=True) == "the food was"
    ids = tokenizer("中", add_special_tokens=False).input_ids
    assert ids and tokenizer.pad_token_id not in ids


def test_a_tokenizer_that_destroys_the_text_is_reported():
    vocab = {token: number for number, token in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "ma"])}
    uncased = transformers.BertTokenizer(vocab)
    assert "strips accents" in text.losses(uncased, ["ma má mà mả mã mạ"])[0]
    assert "does not know 50%" in text.losses(uncased, ["ma 中"])[0]
    assert text.losses(learn(), ["ma má mà mả mã mạ"]) == []


@pytest.mark.parametrize("written", [SENTENCE, normalize("NFD", SENTENCE), SEGMENTED])
def test_segmentation_is_saved_with_the_tokenizer_and_leaves_segmented_text_alone(tmp_path, written):
    tokenizer = tokenizer_for("roberta")
    tokenizer.init_kwargs["segment_words"] = True
    tokenizer.save_pretrained(tmp_path)
    reloaded = load_tokenizer(ModelRef(str(tmp_path)))
    assert text.prepare(written, reloaded) == SEGMENTED
    assert text.prepare("sinh viên user_name <mask> lắm", reloaded) == "sinh_viên user_name <mask> lắm"


def test_phobert_gets_segmented_words_and_256_tokens():
    model_ref = ModelRef(real_tokenizer_folder("phobert-base"))
    tokenizer = load_tokenizer(model_ref)
    length = resolve_max_length(None, load_config(model_ref), tokenizer)
    short, long = passages.encode_texts(
        [{"text": normalize("NFD", SENTENCE)}, {"text": f"{SENTENCE} " * 40}], tokenizer, length
    )
    assert " ".join(tokenizer.convert_ids_to_tokens(short.examples[0].input_ids)) == f"<s> {SEGMENTED} </s>"
    assert len(long.examples[0].input_ids) == 256 and long.truncated


def test_both_places_of_a_tone_mark_are_one_spelling():
    tokenizer = tokenizer_for("bert")
    written = "Hòa khỏe, THỦY quý hoàn thúy_kiều tòa. Quả của tuýp mùa"
    assert text.prepare(written, tokenizer) == written
    tokenizer.init_kwargs["unify_tone_marks"] = True
    expected = "Hoà khoẻ, THUỶ quý hoàn thuý_kiều toà. Quả của tuýp mùa"
    assert text.prepare(written, tokenizer) == text.prepare(expected, tokenizer) == expected


def test_phobert_knows_a_word_in_either_spelling():
    tokenizer = load_tokenizer(ModelRef(real_tokenizer_folder("phobert-base")))
    for written in ("Sức khỏe và hòa bình", "Sức khoẻ và hoà bình"):
        assert tokenizer.tokenize(text.prepare(written, tokenizer)) == ["Sức_khoẻ", "và", "hoà_bình"]


def test_each_word_is_scored_once_on_its_first_token_however_long_the_row():
    tokenizer, words = tokenizer_for("bert"), ["Unbelievably", "long", "words", "in", "Reykjavik"] * 4
    row = {"tokens": words, "tags": list(map(str, range(20)))}
    (whole,), (pieces,) = (
        passages.encode_words([row], tokenizer, length, {str(n): n for n in range(20)}) for length in (999, 16)
    )
    stock = tokenizer(" ".join(words))
    assert whole.examples[0].input_ids.tolist() == stock.input_ids
    assert whole.examples[0].weights.nonzero()[0].tolist() == [stock.word_ids().index(n) for n in range(20)]
    assert [label for example in pieces.examples for label in example.target_ids] == list(range(20))
    assert max(len(example.input_ids) for example in pieces.examples) <= 16
