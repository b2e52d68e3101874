import csv
import gzip
import io
import json
import random
import subprocess
import sys
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tuneline.data.formats.cells import column_key
from tuneline.data.sources import delimited, files
from tuneline.data.sources.files import is_data_file, read_rows
from tuneline.errors import UserError

EXPECTED = {"text", "label", "prompt", "input", "output"}
TABLE = [["NA", "01"], ["yes, no; maybe", "null"], ['two\n"lines"', "1.0"], [" Tôi thích ", ""]]
CLEAN = [{"text": text, "label": label} for text, label in TABLE]


def table(rows=TABLE, header=("text", "label"), **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n", **dialect}).writerows([header, *rows])
    return out.getvalue()


def jsonl(rows=CLEAN, **options):
    return "".join(json.dumps(row, **options) + "\n" for row in rows)


def parquet(rows=CLEAN):
    out = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), out)
    return out.getvalue()


def packed(text):
    return gzip.compress(text.encode(), compresslevel=1, mtime=0)


def name_only(value):
    return value if isinstance(value, str) and value.isprintable() and len(value) < 40 else ""


@pytest.fixture
def numbered(tmp_path):
    def read(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read_rows(tmp_path / name, EXPECTED))

    return read


@pytest.fixture
def read(numbered):
    return lambda name, content: [row for _, row in numbered(name, content)]


FORMS = {
    "clean.csv": table(),
    "bom.csv": "\ufeff" + table(),
    "crlf.csv": table().replace("\n", "\r\n"),
    "cr.csv": table().replace("\n", "\r"),
    "no-last-line-end.csv": table().removesuffix("\n"),
    "semicolons.csv": table(delimiter=";"),
    "tabs.csv": table(delimiter="\t"),
    "pipes.csv": table(delimiter="|"),
    "sep.csv": "sep=;\n" + table(delimiter=";"),
    "title.csv": "My reviews\n" + table(),
    "padded-title.csv": "My reviews;\n;\n" + table(delimiter=";"),
    "title-with-commas.csv": "Reviews, text, and more\nExported by,Anna\n" + table(),
    "title-like-a-column.csv": "Text\n" + table(),
    "empty-rows.csv": "\n,\n" + table([TABLE[0], [], ["", ""], [" "], *TABLE[1:], []]),
    "empty-columns.csv": table([[*row, "", ""] for row in TABLE], ["text", "label", "", ""]),
    "index-column.csv": table([[index, *row] for index, row in enumerate(TABLE)], ["", "text", "label"]),
    "names.csv": table(header=[" Text ", "LABEL"]),
    "all-quoted.csv": table(quoting=csv.QUOTE_ALL),
    "spaced.csv": 'text, "label"\nNA, 01\n"yes, no; maybe", "null"\n"two\n""lines""", 1.0\n" Tôi thích ", \n',
    "clean.tsv": table(delimiter="\t"),
    "all-quoted.tsv": table(delimiter="\t", quoting=csv.QUOTE_ALL),
    "commas.tsv": table(),
    "UPPER.CSV.GZ": packed(table()),
    "clean.jsonl": jsonl(),
    "bom-crlf-blank.ndjson": "\ufeff\r\n" + jsonl(ensure_ascii=False).replace("\n", "\r\n \r\n"),
    "names.jsonl": jsonl().replace('"text"', '" Text"'),
    "lines.json": jsonl(),
    "array.json": json.dumps(CLEAN, indent=2),
    "array.jsonl": "\ufeff\n " + json.dumps(CLEAN),
    "clean.jsonl.gz": packed(jsonl()),
    "clean.parquet": parquet(),
    "names.parquet": parquet([{"Text ": text, "LABEL": label} for text, label in TABLE]),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_reads_as_the_clean_file(read, tmp_path, name):
    assert is_data_file(tmp_path / name)
    assert read(name, FORMS[name]) == CLEAN


def test_names(tmp_path):
    assert column_key(" Source - Text ") == "source_text"
    assert column_key("NHA\u0303N") == "nhãn"
    assert not any(is_data_file(tmp_path / name) for name in ["a.pdf", "a.xls", "a.gz", "a.parquet.gz", "csv"])


@pytest.mark.parametrize(
    ("name", "content", "numbers"),
    [
        ("a.csv", "sep=,\nTitle\n\n" + table(), [5, 6, 7, 9]),
        ("a.jsonl", jsonl().replace("\n", "\n\n"), [1, 3, 5, 7]),
        ("a.json", json.dumps(CLEAN, indent=2), [1, 2, 3, 4]),
        ("a.parquet", parquet(CLEAN * 100), list(range(1, 401))),
    ],
    ids=name_only,
)
def test_rows_carry_their_place(numbered, name, content, numbers):
    assert [number for number, _ in numbered(name, content)] == numbers


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("lines.txt", '\ufeff a\r\n\r\n"b\u2028c', [" a", "", '"b\u2028c']),
        ("one-column.csv", 'text\nHello, you\na;b\n"c,\nd"\nlabel\n', ["Hello, you", "a;b", "c,\nd", "label"]),
        ("one-column-title.csv", "My texts\n\nText\na;b\nc;d\n", ["a;b", "c;d"]),
        ("leading-quote.tsv", 'text\tlabel\n"Hi\t1\nb\t2\n', ['"Hi', "b"]),
        ("inner-quotes.tsv", 'text\tlabel\n"Hi" he said\t1\n5" nail\t2\n', ['"Hi" he said', '5" nail']),
        ("whole-quote.tsv", 'text\tlabel\n"Hi"\t1\nb\t2\n', ['"Hi"', "b"]),
        ("late-quote.tsv", "text\tlabel\n" + "a\t1\n" * 200 + '"b\t2\n', ["a"] * 200 + ['"b']),
        ("excel.tsv", 'text\tlabel\n"a, b"\t1\nc\t2\n', ["a, b", "c"]),
        ("line-break.tsv", 'text\tstars\n"a\nb"\t1\n', ["a\nb"]),
        ("escaped.tsv", 'text\tlabel\n"""Hi"""\t1\n', ['"Hi"']),
        ("names-in-text.tsv", "text\tstars\nprompt, input, output, x\t1\nb\t2\n", ["prompt, input, output, x", "b"]),
        ("names-in-cell.csv", 'id,text\n1,"a\ntext;label\nb"\n2,c\n', ["a\ntext;label\nb", "c"]),
        ("trimmed.csv", "text,note\na\nb,x\n", ["a", "b"]),
        ("long.csv", "text,label\n" + "a" * 200_000 + ",1\n", ["a" * 200_000]),
    ],
    ids=name_only,
)
def test_texts_stay_as_written(read, name, content, texts):
    assert [row["text"] for row in read(name, content)] == texts


def test_unknown_columns_are_still_found(read):
    rows = read("a.csv", "Title\nReview;Star Count\ngood, really;5\ntext;1\nbad;1\n")
    assert [row["review"] for row in rows] == ["good, really", "text", "bad"]
    assert list(rows[0]) == ["review", "star_count"]


@pytest.mark.parametrize(("name", "write"), [("a.jsonl", jsonl), ("a.json", json.dumps), ("a.parquet", parquet)])
def test_values_keep_their_types(read, name, write):
    rows = [{"label": 1, "ok": True, "input": None, "prompt": [{"Role": "user", "content": "😀" + "[" * 99}]}]
    assert read(name, write(rows)) == rows


def test_nan_in_json_is_a_missing_value(read):
    assert read("a.jsonl", '{"label": NaN}') == [{"label": None}]


ERRORS = [
    ("a.csv", "text,label\na,1\nb,c,2\n", r"line 3: more cells \(3\) than the header on line 1"),
    ("a.csv", "text,label,\na,b,1\n", "line 2: more cells"),
    ("a.csv", "Title\ntext,label\na,b,1\n", "line 3: more cells .* on line 2"),
    ("a.csv", "text\na,1\nb,2\n", "line 2: more cells"),
    ("a.tsv", "text\na\nb\tc\n", "line 3: more cells"),
    ("a.csv", "text,label\nbroken\nline,1\n", "line 2: fewer cells"),
    ("a.csv", 'text,label\na,1\n"b,2\nc,3\n', "line 3: a quote is never closed"),
    ("a.csv", 'text,label\n"a,1\n"b",2\n', "line 2: a quote is unclosed or text follows it"),
    ("a.csv", "text,label\na,1\ntext,label\nb,2\n", "line 3: the header appears again"),
    ("a.csv", "\ntext,Text \na,b\n", "line 2: the columns 'text' and 'Text ' have the same name"),
    ("a.csv", "\n" * 100 + table(), "no header in the first 100 lines"),
    ("a.tsv", 'text\tlabel\n"a\t1\nb\t2\nc"\t3\n', "line 2: cannot tell whether the quote"),
    ("a.csv", b"text,label\n" + b"a,1\n" * 5000 + b"caf\xe9,2\n", r"line 5002: not UTF-8 text \(byte 0xe9\)"),
    ("a.txt", "text".encode("utf-16"), "line 1: not UTF-8"),
    ("a.txt", "text".encode("utf-16-le"), "line 1: not UTF-8"),
    ("a.jsonl", '{"text": "a"}\n{"text": \n', "line 2: invalid JSON at column 10"),
    ("a.json", '[\n{"text": "a"},\n]', "line 2: invalid JSON .*trailing comma"),
    ("a.jsonl", '{"a": 1}\n{"b": {"c": 1, "c": 2}}', "line 2: the key 'c' is given twice"),
    ("a.json", '[{"a": 1}, {"b": 1, "b": 2}]', "record 2: the key 'b' is given twice"),
    ("a.jsonl", '{"text": 1, "TEXT": 2}', "line 1: the columns 'text' and 'TEXT'"),
    ("a.jsonl", '{"a": 1}\n"b"', 'line 2: a row must be a JSON object .* not "b"'),
    ("a.json", '[{"a": 1}, [2]]', "record 2: a row must be a JSON object"),
    ("a.jsonl", r'{"a": ["\ud83d"]}', "line 1: .*ud83d.* lone surrogate"),
    ("a.json", r'[{"\uDC00": 1}]', "record 1: .* lone surrogate"),
    ("a.jsonl", '{"a": ' + "9" * 5000 + "}", "line 1: a number has too many digits"),
    ("a.jsonl", '{"a": ' + "[" * 64 + "]" * 64 + "}", "line 1: .* nested more than 64"),
    ("a.json", "[" * 100_000, ".* nested more than 64"),
    ("a.jsonl.gz", packed(jsonl())[:-12], "broken gzip"),
    ("a.csv.gz", table(), "broken gzip"),
    ("a.parquet", parquet()[:-20], "broken Parquet"),
    ("a.parquet", parquet([{"text": "a", "Text": "b"}]), "the columns 'text' and 'Text'"),
    ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "this is a Git LFS pointer"),
    ("a.xlsx", "PK", "not a workbook that can be read"),
    ("a.xls", "PK", "this type of spreadsheet is not read"),
    ("a.xml", "<a/>", "unknown file type; save it as"),
    ("a.csv", "text,label\n", "the file is empty"),
    ("a.json", "[]", "the file is empty"),
    *[(name, "", "the file is empty") for name in ["a.csv", "a.tsv", "a.jsonl", "a.txt"]],
]


@pytest.mark.parametrize(("name", "content", "message"), ERRORS, ids=name_only)
def test_errors_name_the_file_the_place_and_the_cause(read, name, content, message):
    with pytest.raises(UserError, match=f"{name}: {message}"):
        read(name, content)


def test_a_missing_file(tmp_path):
    with pytest.raises(UserError, match=r"a\.csv: cannot read the file"):
        list(read_rows(tmp_path / "a.csv", EXPECTED))


def test_gzip_that_expands_to_one_huge_line(read):
    with pytest.raises(UserError, match="line 1: longer than the limit of 16,777,216"):
        read("a.txt.gz", packed("a" * 2**20) * 1000)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'text,label\n"' + "a\n" * 600, "line 2: longer than the limit"),
        ("a.jsonl", jsonl([{"text": "a" * 1001}]), "line 1: longer than the limit"),
        ("a.json", json.dumps([{}, {"text": "a" * 1001}]), "record 2: longer than the limit"),
        ("a.json", json.dumps(CLEAN * 50, indent=1), "save larger data as JSON Lines"),
        ("a.json", json.dumps(CLEAN * 50), "save larger data as JSON Lines"),
        ("a.parquet", parquet([{"text": "a"}, {"text": "a" * 1001}]), "record 2: larger than the limit"),
    ],
    ids=name_only,
)
def test_limits(read, monkeypatch, name, content, message):
    monkeypatch.setattr(files, "MAX_ROW", 1000)
    monkeypatch.setattr(delimited, "MAX_ROW", 1000)
    monkeypatch.setattr(files, "MAX_ARRAY", 2000)
    with pytest.raises(UserError, match=message):
        read(name, content)


PIECES = [*'"",;|\t\n \\\'[{#', "NA", "null", "01", "text", "input", "sep=;", "é", "e\u0301", "😀", "\u2028", "\x85"]


@pytest.mark.parametrize("seed", range(10))
def test_awkward_texts_round_trip(read, seed):
    rng = random.Random(seed)
    for _ in range(10):
        texts = ["".join(rng.choices(PIECES, k=rng.randint(0, 6))) for _ in range(rng.randint(1, 8))]
        header = rng.sample(["text", "label"], 2)
        rows = [{"text": text, "label": rng.choice(["01", "NA"])} for text in texts]
        cells = [[row[name] for name in header] for row in rows]
        for delimiter in ",;":
            assert read("a.csv", table(cells, header, delimiter=delimiter, lineterminator="\r\n")) == rows
        assert read("a.tsv", table(cells, header, delimiter="\t", quoting=csv.QUOTE_ALL)) == rows
        try:
            assert read("a.tsv", table(cells, header, delimiter="\t")) == rows
        except UserError as error:  # a cell with both tabs and line breaks can look like several rows
            assert "cannot tell" in str(error)
            assert any("\t" in text and "\n" in text for text in texts)
        assert read("a.jsonl", jsonl(rows, ensure_ascii=False)) == rows
        assert read("a.json.gz", packed(json.dumps(rows))) == rows
        assert read("a.parquet", parquet(rows)) == rows
        lone = [text for text in texts if text.strip()] + ["end"]
        assert [row["text"] for row in read("a.csv", table([[text] for text in lone], ["text"]))] == lone
        lines = "\n".join(texts)
        assert [row["text"] for row in read("a.txt", lines + "\n")] == lines.split("\n")


@pytest.mark.parametrize(
    ("name", "write"),
    [("a.tsv", lambda: table(TABLE * 2500, delimiter="\t")), ("a.jsonl", lambda: jsonl(CLEAN * 2500))],
)
def test_rows_are_streamed(tmp_path, name, write):
    (tmp_path / name).write_text(write(), encoding="utf-8")
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_rows(tmp_path / name, EXPECTED)) == 10_000
        assert tracemalloc.get_traced_memory()[1] < 400_000
    finally:
        tracemalloc.stop()


def test_no_heavy_library_is_imported():
    code = "import sys, tuneline.data.sources.files; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "transformers", "pandas", "datasets", "pyarrow"} & set(loaded)
