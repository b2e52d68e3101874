"""Splits, limits, the held-out cut, labels and the counting of every row."""

from unicodedata import normalize

import datasets
import pytest

from support import make_stage, quick, tokenizer_for, write_rows
from tuneline import UserError
from tuneline.data.formats.labels import match_labels
from tuneline.data.formats.rows import ANY_TEXT, CONVERSATIONS, LABELLED_TEXTS, TAGGED_WORDS
from tuneline.data.sources.refs import DataRefs
from tuneline.data.sources.splits import load_rows
from tuneline.recipe.sections import Data


def load(kind="classification", seed=0, **data):
    formats = {"classification": LABELLED_TEXTS, "sft": CONVERSATIONS, "tagging": TAGGED_WORDS}.get(kind, ANY_TEXT)
    return load_rows(kind, formats, [DataRefs.of(Data(**data))], seed)


def labelled(count, prefix="text"):
    return [{"text": f"{prefix} {number}", "label": "ab"[2 * number // count]} for number in range(count)]


def texts(rows, split):
    return [row["text"] for row in rows.read(split)]


def test_scores_come_from_test_else_validation_else_a_cut(tmp_path):
    for split in ("train", "validation", "test"):
        write_rows(tmp_path / "all" / f"{split}.jsonl", labelled(20, split))
    assert texts(load(source=str(tmp_path / "all")), "eval")[0] == "test 0"
    assert texts(load(source=str(tmp_path / "all"), eval_split="validation"), "eval")[0] == "validation 0"
    (tmp_path / "all" / "test.jsonl").unlink()
    assert texts(load(source=str(tmp_path / "all")), "eval")[0] == "validation 0"
    (tmp_path / "all" / "validation.jsonl").unlink()
    cut = load(source=str(tmp_path / "all"))
    assert sorted(texts(cut, "train") + texts(cut, "eval")) == sorted(row["text"] for row in labelled(20, "train"))
    with pytest.raises(UserError, match="rows trained on"):
        load(source=str(tmp_path / "all"), eval_split="train")


def test_a_limit_is_a_seeded_random_sample_and_not_the_top_of_a_sorted_file(tmp_path):
    source = write_rows(tmp_path / "sorted.jsonl", labelled(1000))
    rows = load(source=source, limit=100, eval_limit=30)
    assert (rows.facts["train"]["rows"], rows.facts["eval"]["rows"]) == (100, 30)
    assert 35 < rows.facts["train"]["labels"]["a"] < 65
    assert texts(rows, "train") != texts(load(seed=1, source=source, limit=100, eval_limit=30), "train")


@pytest.mark.parametrize("seed", range(10))
def test_the_cut_keeps_equal_prompts_together_and_every_label_in_train(tmp_path, seed):
    rows = [{"text": f"text {number % 30}", "label": "common"} for number in range(90)]
    rows += [{"text": f"odd {number}", "label": f"rare {number}"} for number in range(15)]
    cut = load(seed=seed, source=write_rows(tmp_path / "rows.jsonl", rows))
    assert texts(cut, "eval") and not set(texts(cut, "eval")) & set(texts(cut, "train"))
    assert len(cut.facts["train"]["labels"]) == 16


def test_conversations_that_all_open_alike_can_be_held_out(tmp_path):
    rows = [{"instruction": f"And {number}?", "output": "Yes", "history": [["Hi", "Hello"]]} for number in range(20)]
    facts = load("sft", source=write_rows(tmp_path / "rows.jsonl", rows)).facts
    assert (facts["train"]["rows"], facts["eval"]["rows"]) == (18, 2)


def test_rows_that_the_users_splits_share_are_kept_and_counted(tmp_path):
    scored = write_rows(tmp_path / "b.jsonl", labelled(4) + labelled(6, "new"))
    facts = load(source=write_rows(tmp_path / "a.jsonl", labelled(10)), eval_source=scored).facts["eval"]
    assert (facts["rows"], facts["also_in_train"]) == (10, 4)


def test_each_source_is_recognised_on_its_own_and_every_row_is_counted(tmp_path, tiny):
    alpaca = [{"instruction": "Hi", "output": output} for output in ("Hello", "", "word " * 200)] + [
        {"instruction": "word " * 200, "output": "No"}
    ]
    data = {
        "source": [
            write_rows(tmp_path / "a.jsonl", alpaca),
            write_rows(tmp_path / "b.jsonl", [{"text": "Plain"}, {"text": " "}]),
        ],
        "eval_source": write_rows(tmp_path / "c.jsonl", [{"prompt": "A", "completion": " b"}]),
    }
    counts = make_stage(tmp_path, quick("sft", tiny("gpt2"), data)).train_examples.counts
    dropped = {"empty reply": 1, "empty text": 1, "prompt leaves no room for a reply within max_length": 1}
    tokenizer = tokenizer_for("gpt2")
    lost = len(tokenizer("\n\nHuman: Hi\n\nAssistant: " + "word " * 200 + "</s>").input_ids) - 96
    assert counts == {"rows": 6, "kept": 3, "truncated": 1, "truncated_tokens": lost, "dropped": dropped, "unused": []}


def test_nothing_left_is_refused_with_the_reasons(tmp_path, tiny):
    stage = make_stage(tmp_path, quick("sft", tiny("gpt2"), "sample:instructions", max_length=4))
    with pytest.raises(UserError, match="no rows are left to train on: 144 prompt leaves no room"):
        stage.plan()


def test_long_documents_become_blocks_and_blank_ones_are_counted(tmp_path, tiny):
    (tmp_path / "a.txt").write_text("word " * 100 + "\n\nshort\n")
    data = {"source": str(tmp_path / "a.txt"), "eval_source": str(tmp_path / "a.txt")}
    stage = make_stage(tmp_path, quick("mlm", tiny("bert"), data, max_length=32))
    examples = stage.train_examples
    assert "".join(stage.tokenizer.decode(example.input_ids[1:-1]) for example in examples) == "word " * 100 + "short"
    assert examples.num_tokens.max() <= 32 and examples.counts["dropped"] == {"empty text": 1}


def test_labels_have_one_numbering_in_natural_order_and_stay_as_written(tmp_path):
    (tmp_path / "a.csv").write_text("Text;Label\nNA;10\nnull;2\nNone;01\n")
    rows = load(
        source=str(tmp_path / "a.csv"), eval_source=write_rows(tmp_path / "b.jsonl", [{"text": "x", "label": 10}])
    )
    assert rows.facts["labels"] == ["01", "2", "10"]
    assert texts(rows, "train") == ["NA", "null", "None"]


@pytest.mark.parametrize("form", ["parquet", "disk"])
def test_declared_label_names_are_used_and_unlabelled_rows_are_counted(tmp_path, form):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["neg", "pos", "mid"]))
    table = datasets.Dataset.from_dict({"text": list("abcd"), "label": [2, 1, 0, -1]}, features)
    table.to_parquet(tmp_path / "d" / "train.parquet") if form == "parquet" else table.save_to_disk(tmp_path / "d")
    facts = load(source=str(tmp_path / "d"), eval_source=str(tmp_path / "d")).facts
    assert (facts["labels"], facts["train"]["dropped"]) == (["neg", "pos", "mid"], {"empty label": 1})


def test_decomposed_accents_give_the_composed_rows(tmp_path):
    rows = [{"text": "Tôi thích", "label": "tốt"}, {"text": "Quá nóng", "label": "xấu"}]
    source = write_rows(
        tmp_path / "a.jsonl", [{key: normalize("NFD", value) for key, value in row.items()} for row in rows]
    )
    assert list(load(source=source, eval_source=source).read("train")) == rows


@pytest.mark.parametrize(
    ("content", "data", "message"),
    [
        (
            "text,label\na,Good\nb,good\n",
            {},
            r"a.csv, line 3: the label 'good' differs only in case from 'Good' \(.*line 2\)",
        ),
        ("review,stars\na,1\n", {}, "found the columns review, stars, but the stage needs: text and label"),
        ("text,label\na,1\n", {"columns": {"text": "reveiw"}}, "no column 'reveiw'; found: text, label"),
        ("text,label\na,1\n", {"columns": {"lable": "label"}}, "did you mean 'label'"),
        ("text,label\na,1\n", {"split": "trian"}, "did you mean 'train'"),
    ],
)
def test_mistakes_are_named(tmp_path, content, data, message):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(UserError, match=message):
        load(source=str(tmp_path / "a.csv"), eval_source=str(tmp_path / "a.csv"), **data)


def test_a_label_seen_only_in_the_scored_rows_is_named(tmp_path, tiny):
    scored = write_rows(tmp_path / "b.jsonl", [{"text": "x", "label": "neutral"}])
    with pytest.raises(UserError, match="label 'neutral', which no training row has"):
        make_stage(tmp_path, quick("classification", tiny("bert"), {"source": "sample:reviews", "eval_source": scored}))


def test_labels_are_matched_to_a_models_by_name_before_number():
    assert match_labels(["neg", "pos"], ["neg", "pos"], ["POSITIVE", "NEGATIVE"]) == {"neg": 1, "pos": 0}
    assert match_labels(["1", "2"], [], ["2", "1", "3"]) == {"1": 1, "2": 0}
    assert match_labels(["1"], [], ["NEGATIVE", "POSITIVE"]) == {"1": 1}
    assert match_labels(["bad", "good"], ["bad", "good"], ["LABEL_0", "LABEL_1"]) == {"bad": 0, "good": 1}
    with pytest.raises(UserError, match="no label 'bad', 'good'"):
        match_labels(["bad", "good"], [], ["LABEL_0", "LABEL_1"])
