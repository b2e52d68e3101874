"""`predict`, `embed` and `inspect`."""

import json
import math

import numpy as np
import pytest
import torch
import transformers

import tuneline
from support import cli, quick, real_tokenizer_folder, sample, write_recipe, write_rows
from tuneline import UserError
from tuneline.data.encoding import store

TEXTS = [row["text"] for row in sample("reviews", 9)]


def test_a_file_is_streamed_in_order_with_a_line_for_each_row(tmp_path, tour, monkeypatch):
    monkeypatch.setattr(store, "_CHUNK_ROWS", 4)
    texts = [*TEXTS[:3], "", "NA", *TEXTS[3:], "word " * 500]
    (tmp_path / "in.csv").write_text(
        "id;Review\n" + "".join(f'{number};"{text}"\n' for number, text in enumerate(texts))
    )
    answers = list(
        tuneline.predict(tour.model("classify"), input=tmp_path / "in.csv", column="review", precision="fp32")
    )
    assert [answer.pop("id") for answer in answers] == list(map(str, range(len(texts))))
    assert answers == [next(tuneline.predict(tour.model("classify"), text, precision="fp32")) for text in texts]
    assert answers[3] == {"text": "", "prediction": None} and answers[-1]["truncated"]
    with pytest.raises(UserError, match="found the columns id, review, but not text"):
        list(tuneline.predict(tour.model("classify"), input=tmp_path / "in.csv"))


def test_a_model_finds_the_columns_that_it_was_trained_on(tmp_path, tiny):
    rows = sample("reviews", 8)
    own = write_rows(
        tmp_path / "own.jsonl", [{"text": "a title", "Body": row["text"], "Mood": row["label"]} for row in rows]
    )
    usual = write_rows(tmp_path / "usual.jsonl", rows)
    data = {"source": own, "eval_source": own, "columns": {"text": "Body", "label": "Mood"}}
    run = tuneline.run(write_recipe(tmp_path, only=quick("classification", tiny("bert"), data)), tmp_path / "run")
    for file in (own, usual):
        assert [row["text"] for row in tuneline.predict(run.model("only"), input=file)] == TEXTS[:8]
        assert (
            tuneline.evaluate(run.model("only"), "classification", file, include_trained=True)
            == run.metrics["only"]["after"]
        )
    assert next(tuneline.predict(run.model("only"), input=own, column="text"))["text"] == "a title"
    with pytest.raises(UserError, match="there is no column 'Bdy'"):
        tuneline.evaluate(run.model("only"), "classification", own, ["data.columns.text=Bdy"])


def test_a_table_pasted_with_its_code_fence_gives_no_extra_row(tmp_path, tour):
    (tmp_path / "in.csv").write_text("```csv\ntext,label\ngood,a\nbad,b\n```\n")
    assert [row["text"] for row in tuneline.predict(tour.model("classify"), input=tmp_path / "in.csv")] == [
        "good",
        "bad",
    ]


def test_filled_masks_equal_the_stock_pipelines(tiny):
    expected = transformers.pipeline("fill-mask", tiny("roberta"))("The food was <mask> today.")
    one, two = tuneline.predict(tiny("roberta"), ["The food was [MASK] today.", "<mask> and <mask>"], precision="fp32")
    assert one["candidates"] == [[row["token_str"].strip(), pytest.approx(row["score"], abs=1e-4)] for row in expected]
    assert one["prediction"] == one["candidates"][0][0] and len(two["prediction"]) == 2
    with pytest.raises(UserError, match=r"expected a \[MASK\]"):
        list(tuneline.predict(tiny("roberta"), "No mask."))


@pytest.mark.parametrize(
    ("family", "pooling", "own"),
    [("bert", None, "cls"), ("bert", "mean", "mean"), ("roberta", "max", "max"), ("llama", None, "last")],
)
def test_vectors_equal_the_stock_models(tiny, family, pooling, own):
    tokenizer, model = (
        auto.from_pretrained(tiny(family)) for auto in (transformers.AutoTokenizer, transformers.AutoModel)
    )
    pool = {"cls": lambda h: h[0], "mean": lambda h: h.mean(0), "max": lambda h: h.amax(0), "last": lambda h: h[-1]}[
        own
    ]
    expected = torch.stack(
        [pool(model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0]) for text in TEXTS]
    ).detach()
    np.testing.assert_allclose(
        [row["embedding"] for row in tuneline.embed(tiny(family), TEXTS, pooling=pooling)], expected, atol=1e-5
    )
    cosines = torch.cosine_similarity(expected[None], expected[:, None], dim=-1)
    np.testing.assert_allclose(
        tuneline.embed(tiny(family), TEXTS, pooling=pooling, similarity=True), cosines, atol=6e-5
    )


@pytest.mark.parametrize("dense", [False, True])
def test_a_sentence_transformer_keeps_its_own_pooling(tmp_path, tiny, dense):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    parts = [
        modules.Transformer(tiny("bert")),
        modules.Pooling(32, "max"),
        *[modules.Dense(32, 8)] * dense,
        modules.Normalize(),
    ]
    model = SentenceTransformer(modules=parts)
    model.save(str(tmp_path))
    np.testing.assert_allclose(
        [row["embedding"] for row in tuneline.embed(tmp_path, TEXTS)], model.encode(TEXTS), atol=1e-5
    )


def test_counts_come_from_the_configuration_alone(tmp_path):
    transformers.MistralConfig(vocab_size=32768, architectures=["MistralForCausalLM"]).save_pretrained(
        tmp_path / "mistral"
    )
    transformers.RobertaConfig(vocab_size=64001, max_position_embeddings=258, type_vocab_size=1).save_pretrained(
        tmp_path / "phobert"
    )
    assert tuneline.inspect(tmp_path / "mistral")["parameters"] == 7_248_023_552
    phobert = tuneline.inspect(tmp_path / "phobert", length=256)
    assert (phobert["parameters"], phobert["parts"]) == (
        134_998_272,
        {"embeddings": 49_353_216, "blocks": 85_054_464, "pooler": 768 * 769},
    )
    assert phobert["in_blocks"] == {
        "attention": 12 * 4 * 768 * 769,
        "norms": 12 * 4 * 768,
        "feed_forward": 12 * (2 * 768 * 3072 + 3072 + 768),
    }
    assert phobert["attention_scores"]["fp32_bytes_a_layer"] == 12 * 256 * 256 * 4


@pytest.mark.parametrize(("name", "count"), [("phobert-base", 134_998_272), ("mistral-7b-v0.3", 7_248_023_552)])
def test_counts_of_released_models(name, count):
    assert tuneline.inspect(real_tokenizer_folder(name))["parameters"] == count


def test_even_attention_has_the_entropy_of_its_length_and_is_drawn(tmp_path, tiny):
    found = tuneline.inspect(tiny("tuneline", initializer_range=1e-6), "It costs $\\frac$ 5", pictures=tmp_path)
    length = len(found["tokens"])
    assert (
        found["layers"] == [pytest.approx({"entropy": math.log(length), "first_token_share": 1 / length}, rel=1e-4)] * 2
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["layer-1.png", "layer-2.png", "positions.png"]


@pytest.mark.slow
def test_the_commands_print_json_lines_when_piped(tour):
    lines = cli("predict", tour.folder / "tag", "Ana is in Paris", "Hello \x1b[2J").stdout.splitlines()
    assert [len(json.loads(line)["prediction"]) for line in lines] == [4, 4] and "\x1b" not in lines[1]
    assert cli("embed", tour.folder / "classify", "a", "a", "--similarity").stdout.split() == ["1.0000"] * 4
    assert "feed_forward" in cli("inspect", tour.folder / "translate", "Hello").stdout
