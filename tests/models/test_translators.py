"""Marian, and the translators that are told their languages."""

import json

import pytest
import sentencepiece
import torch
import transformers

import tuneline
from support import both_sides, quick, tokenizer_for, write_recipe
from tuneline import UserError

WORDS = "der hund die katze el perro la gata".split()  # noqa: SIM905
PIECES = [(name, 0.0) for name in ("<s>", "<pad>", "</s>", "<unk>")] + [("▁" + word, -1.0) for word in WORDS]
ROWS = [{"source_text": "der hund", "target_text": "el perro"}, {"source_text": "die katze", "target_text": "la gata"}]
SIZES = {"d_model": 16, "max_position_embeddings": 32, "pad_token_id": 1, "eos_token_id": 2, "dropout": 0.0}
SIZES |= {"init_std": 0.3} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 32}.items()
}


def m2m100_tokenizer(folder):
    with (folder / "pieces.model").open("wb") as file:
        lines = iter([" ".join(WORDS)] * 4)
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=lines, model_writer=file, model_type="word", vocab_size=11, minloglevel=2
        )
    (folder / "vocab.json").write_text(json.dumps({piece: index for index, (piece, _) in enumerate(PIECES)}))
    return transformers.M2M100Tokenizer(str(folder / "vocab.json"), str(folder / "pieces.model"))


def nllb_tokenizer(_):
    merges = list(dict.fromkeys((f"▁{word[:at]}", word[at]) for word in WORDS for at in range(len(word))))
    pieces = [piece for piece, _ in PIECES[:4]] + sorted(set("▁".join(WORDS))) + list(map("".join, merges))
    return transformers.NllbTokenizer(vocab={piece: index for index, piece in enumerate(pieces)}, merges=merges)


FAMILIES = {
    "nllb": ("m2m_100", nllb_tokenizer, "deu_Latn", "spa_Latn"),
    "m2m100": ("m2m_100", m2m100_tokenizer, "de", "es"),
    "mbart": ("mbart", lambda _: transformers.MBartTokenizer(vocab=PIECES), "de_DE", "es_XX"),
    "mbart50": ("mbart", lambda _: transformers.MBart50Tokenizer(vocab=PIECES), "de_DE", "es_XX"),
}


def stage_of(tmp_path, model_type, tokenizer, **settings):
    size = max(tokenizer.get_vocab().values()) + 120  # M2M100 numbers its languages after its vocabulary
    config = transformers.AutoConfig.for_model(model_type, vocab_size=size, decoder_start_token_id=2, **SIZES)
    torch.manual_seed(0)
    transformers.AutoModelForSeq2SeqLM.from_config(config).save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    return quick("translation", str(tmp_path / "base"), both_sides(tmp_path, ROWS), 80, **settings)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_languages_are_required_trained_on_and_saved(tmp_path, family):
    model_type, make, source, target = FAMILIES[family]
    stage = stage_of(tmp_path, model_type, make(tmp_path))
    with pytest.raises(UserError, match="must be told `source_language` and `target_language`"):
        tuneline.plan(write_recipe(tmp_path, only=stage), tmp_path / "run")
    with pytest.raises(UserError, match="klingon"):
        tuneline.plan(write_recipe(tmp_path, only=stage | {"source_language": "klingon"}), tmp_path / "run")

    stage |= {"source_language": source, "target_language": target}
    folder = tuneline.run(write_recipe(tmp_path, only=stage), tmp_path / "run").model("only")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer("die katze", return_tensors="pt")
    output = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder).generate(**inputs, max_new_tokens=12)[0]
    assert source in tokenizer.decode(inputs.input_ids[0]) and target in tokenizer.decode(output[:2])
    assert tokenizer.decode(output, skip_special_tokens=True).endswith("la gata")
    assert [row["prediction"] for row in tuneline.predict(folder, ["der hund"])] == ["el perro"]


def test_marian_is_saved_as_it_was_trained_and_takes_no_languages(tmp_path):
    stage = stage_of(tmp_path, "marian", tokenizer_for("t5"))
    run = tuneline.run(write_recipe(tmp_path, only=stage), tmp_path / "run")
    assert run.metrics["only"]["after"]["chrf"] == 100
    with pytest.raises(UserError, match="no language tokens"):
        tuneline.plan(write_recipe(tmp_path, only=stage | {"target_language": "es"}), tmp_path / "other")
