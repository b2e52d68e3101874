"""Workbooks, CoNLL files, the choice of a test split, and data sets on the Hub."""

import datetime
from collections import Counter

import datasets
import openpyxl
import pytest

from support import write_rows
from tuneline import UserError
from tuneline.data.formats.rows import LABELLED_TEXTS, TAGGED_WORDS
from tuneline.data.sources import hub_data
from tuneline.data.sources.files import read_rows
from tuneline.data.sources.refs import DataRefs
from tuneline.data.sources.splits import SPLITS, load_rows
from tuneline.recipe.sections import Data

TABLE = [["Text", "Label"], ["Tôi thích\nnó", 1], ["NA", "01"], [42, True], ["Bad", 2.5]]
ROWS = [("Tôi thích\nnó", "1"), ("NA", "01"), ("42", "true"), ("Bad", "2.5")]


def load(source, formats=LABELLED_TEXTS, wanted=SPLITS, seed=0, **data):
    return load_rows(str(id(formats)), formats, [DataRefs.of(Data(source=str(source), **data))], seed, wanted)


def pairs(rows, split="train"):
    return [tuple(row.values()) for row in rows.read(split)]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize(
    "table",
    [
        TABLE,
        [["Reviews of May"], [], *TABLE],
        [[None, *row, None] for row in TABLE],
        [*TABLE[:2], [], [" ", None], *TABLE[2:], [], []],
        [TABLE[0], ["Tôi thích_x000D_\nnó", 1.0], *TABLE[2:]],
    ],
    ids=["clean", "title", "margins", "gaps", "windows"],
)
def test_a_sheet_gives_the_same_rows_however_it_was_laid_out(tmp_path, table):
    rows = load(workbook(tmp_path / "a.XLSX", About=[["Made by hand"]], Data=table, Empty=[]), wanted=("train",))
    assert (pairs(rows), rows.facts["train"]["unused"]) == (ROWS, ["sheet About"])


def test_cells_read_as_they_are_shown(tmp_path):
    path = workbook(tmp_path / "a.xlsx", Data=[["text", "label"], [datetime.date(2026, 5, 1), 7], [0.1 + 0.2, 7]])
    book = openpyxl.load_workbook(path)
    book.active["B2"].number_format = "000"
    book.save(path)
    assert pairs(load(path, wanted=("train",))) == [("2026-05-01", "007"), ("0.3", "7")]


def test_several_sheets_are_splits_or_one_is_chosen(tmp_path):
    rows = load(workbook(tmp_path / "a.xlsx", Train=TABLE, Test=TABLE[:2]))
    assert (pairs(rows), pairs(rows, "eval")) == (ROWS, ROWS[:1])
    path = workbook(tmp_path / "b.xlsx", May=TABLE, June=TABLE[:2])
    with pytest.raises(UserError, match="the sheets May, June all have the columns; choose one with `name`"):
        load(path)
    assert pairs(load(path, wanted=("train",), name="June")) == ROWS[:1]
    with pytest.raises(UserError, match="did you mean 'June'"):
        load(path, name="Jun")


def test_a_formula_with_no_result_is_named(tmp_path):
    with pytest.raises(UserError, match="B2: a formula has no result yet"):
        load(workbook(tmp_path / "a.xlsx", Data=[TABLE[0], ["Good", "=1+1"]]))


def test_a_folders_workbook_counts_only_where_there_is_no_other_data(tmp_path):
    workbook(tmp_path / "a.xlsx", Data=TABLE)
    (tmp_path / "~$a.xlsx").write_text("Excel's lock")
    assert pairs(load(tmp_path, wanted=("train",))) == ROWS
    (tmp_path / "a.csv").write_text("text,label\nBad,2.5\n")
    rows = load(tmp_path, wanted=("train",))
    assert (pairs(rows), rows.facts["train"]["unused"]) == (ROWS[-1:], ["a.xlsx"])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "Ann B-PER\n# O\n\nGo O\n"),
        ("a.txt", "\ufeffAnn\tB-PER \r\n#\tO\r\n\t\r\n\r\nGo\tO"),
        ("a.conll", "-DOCSTART- -X- -X- O\n\nAnn NNP B-NP B-PER\n# SYM O O\n\nGo VB B-VP O\n\n"),
        (
            "a.conllu",
            "# text = Ann #\n1-2\tAnn#{0}\t_\n1\tAnn\t_\tB-PER{1}\n2\t#\t_\tO{1}\n\n1\tGo\t_\tO{1}\n".format(
                "\t_" * 7, "\t_" * 6
            ),
        ),
    ],
)
def test_conll(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert pairs(load(tmp_path / name, TAGGED_WORDS, ("train",))) == [(["Ann", "#"], ["B-PER", "O"]), (["Go"], ["O"])]


def test_a_text_that_is_no_conll_is_named(tmp_path):
    (tmp_path / "a.txt").write_text("Ann B-PER\nwent to O\n")
    with pytest.raises(UserError, match="line 2: expected 2 columns"):
        list(read_rows(tmp_path / "a.txt", ["tokens", "tags"]))


def labelled(name, count=20, label=lambda number: number % 2):
    return [{"text": f"{name} {number}", "label": label(number)} for number in range(count)]


@pytest.mark.parametrize("test", [labelled("test", label=lambda _: -1), [{"text": "test 0"}]], ids=["glue", "kaggle"])
def test_a_test_split_without_labels_gives_way_to_validation(tmp_path, test):
    for name, rows in {"train": labelled("train"), "validation": labelled("validation"), "test": test}.items():
        write_rows(tmp_path / f"{name}.jsonl", rows)
    rows = load(tmp_path)
    assert (pairs(rows, "eval")[0], rows.facts["train"]["unused"]) == (("validation 0", "0"), ["test.jsonl"])


def test_a_split_is_scored_on_the_test_split_of_its_name(tmp_path):
    names = ("train_gen", "test_gen", "train_sft", "test_sft")
    datasets.DatasetDict({name: datasets.Dataset.from_list(labelled(name)) for name in names}).save_to_disk(tmp_path)
    assert pairs(load(tmp_path, split="train_sft"), "eval")[0] == ("test_sft 0", "0")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A data set of 40 files sorted by label, served by the real library from a folder. Gives what was asked for."""
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=list("abcd")))
    for split, files in (("train", 40), ("test", 1)):
        for number in range(files):
            rows = datasets.Dataset.from_list(labelled(f"{split}-{number}", 500, lambda _, n=number: n // 10), features)
            rows.to_parquet(tmp_path / "hub" / f"{split}-{number:05}.parquet", batch_size=100)
    asked = []

    def served(function):
        def from_folder(source, name, revision, **options):
            asked.append((source, revision, options))
            return function(str(tmp_path / "hub"), cache_dir=str(tmp_path / "datasets"), **options)

        return from_folder

    for name in ("load_dataset", "load_dataset_builder"):
        monkeypatch.setattr(datasets, name, served(getattr(datasets, name)))
    return asked


def test_a_small_hub_data_set_is_loaded_whole_at_its_commit(hub):
    rows = load("someone/small", revision="a" * 40, limit=100)
    assert hub[-1] == ("someone/small", "a" * 40, {})
    assert (rows.facts["train"]["rows"], rows.facts["eval"]["rows"]) == (100, 500)


def test_a_large_one_is_sampled_from_some_of_its_files(hub, monkeypatch):
    monkeypatch.setattr(hub_data, "LARGE", 10_000)
    rows, other = (load("someone/large", revision="b" * 40, limit=400, seed=seed) for seed in (0, 1))
    assert all(options == {"streaming": True} for *_, options in hub[1::2])
    files = Counter(text.split()[0] for text, _ in pairs(rows))
    assert (files.total(), len(files), rows.facts["eval"]["rows"]) == (400, 16, 500)
    assert rows.facts["labels"] == list("abcd") and pairs(rows) != pairs(other)
    assert max(int(text.split()[1]) for text, _ in pairs(rows)) > 300
