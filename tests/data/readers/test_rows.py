import gzip
import io
import json
import os
import threading
import tracemalloc
import zipfile

import pyarrow.parquet
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from megalm.config.data import ReadFlags
from megalm.data.readers import json as json_rows
from megalm.data.readers.inputs import Input, list_inputs
from megalm.data.readers.reader import Reader, read_rows
from megalm.errors import UserError
from support.text_forms import FILES, FORMS, delimited, jsonl, parquet, write_form

TEXTS = [
    'A café, "quoted"; and\ttabbed',
    "two\n\nparagraphs\n",
    "separators \u2028 \u2029 \x85 \x0b \x0c \x1c stay",
    "  日本語 and 👩‍💻  ",
    "[not] {json} \\n",
    "long " * 40_000,
]
quick = settings(max_examples=60)


def texts_of(*names, **flags):
    reader = Reader(ReadFlags(**flags), ["text"])
    return [texts[0] for source in list_inputs(list(map(str, names)), reader.flags) for texts in reader.texts(source)]


def written(folder, name, content):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_text(form, tmp_path):
    assert texts_of(write_form(form, TEXTS, tmp_path)) == TEXTS


@quick
@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\r\0\ufeff"), min_size=1), min_size=1))
def test_any_text_survives(tmp_path_factory, texts):
    folder = tmp_path_factory.mktemp("forms")
    for form in "utf16.jsonl", "indented.json", "a.csv", "a.tsv.gz":
        assert texts_of(write_form(form, texts, folder)) == texts


@quick
@given(
    st.lists(st.dictionaries(st.text(), st.none() | st.booleans() | st.floats(allow_nan=False) | st.text())),
    st.integers(1, 9),
    st.sampled_from([None, 0, 2]),
)
def test_an_array_is_read_wherever_the_buffer_ends(rows, read_size, indent):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "READ_CHARACTERS", read_size)
        found = json_rows.json_rows(io.StringIO(json.dumps(rows, indent=indent)), "a", ReadFlags(), ())
        assert [row.fields for row in found] == rows


def test_whole_rows_come_with_their_place(tmp_path):
    chat = {"messages": [{"role": "user", "content": "hi"}], "score": 0.5}
    written(tmp_path, "a.jsonl", f"\n{json.dumps(chat)}\n")
    written(tmp_path, "b.csv", 'x,y\n"1\n2",3\n4,5\n')
    written(tmp_path, "c.json", '[\n{"x": 1},\n\n{"x":\n2}]')
    written(tmp_path, "d.parquet", parquet(["p"]))
    assert [(row.where.removeprefix(f"{tmp_path}/"), row.fields) for row in read_rows([str(tmp_path)])] == [
        ("a.jsonl, line 2", chat),
        ("b.csv, line 2", {"x": "1\n2", "y": "3"}),
        ("b.csv, line 4", {"x": "4", "y": "5"}),
        ("c.json, line 2", {"x": 1}),
        ("c.json, line 4", {"x": 2}),
        ("d.parquet, row 1", {"id": 0, "text": "p"}),
    ]


@pytest.mark.parametrize(
    ("name", "content", "flags", "expected"),
    [
        ("a.txt", "a\r\nb\r\n \r\n\r\nc", {}, ["a\nb\n \n\nc"]),
        ("a.txt", "a\r\nb\r\n \r\n\r\nc", {"text_unit": "paragraph"}, ["a\nb", "c"]),
        ("a.txt", "a\r\nb\r\n \r\n\r\nc", {"text_unit": "line"}, ["a", "b", "c"]),
        ("a.txt", "[1] A note", {}, ["[1] A note"]),
        ("a.txt", "Images, text, sound\nand more", {}, ["Images, text, sound\nand more"]),
        ("a.txt", '{"text": "a"}', {"input_format": "text"}, ['{"text": "a"}']),
        ("a.txt", "café".encode("cp1252"), {"encoding": "cp1252"}, ["café"]),
        ("a.txt", "café".encode("utf-8-sig"), {"encoding": "cp1252"}, ["café"]),
        ("a.txt", "café".encode("utf-16-be"), {"encoding": "UTF16"}, ["café"]),
        ("a.txt", "日本".encode("utf-16-le"), {"encoding": "utf-16"}, ["日本"]),
        ("a.txt", "BZh is not bz2", {}, ["BZh is not bz2"]),
        ("a.txt", gzip.compress(zstandard.compress(b"twice")), {}, ["twice"]),
        ("a.json", '[{"text": NaN}, {"text": "a\tb"},]', {}, ["", "a\tb"]),
        ("a.jsonl", '{"text": null}\n\ufeff{"text": ""}\n{"text": NaN}', {}, ["", "", ""]),
        ("a.csv", "Our corpus\n\nid;Text ;\n1;a,b;\n;;\n", {}, ["a,b"]),
        ("a.csv", 'id, text\n1, "a, b"\n2, c\n', {}, ["a, b", "c"]),
        ("a.csv", 'id, text\n1,  a\n"2,  ""3""\n",  b\n4,  " c"\n5,d\n,  e\n', {}, [" a", " b", " c", "d", " e"]),
        ("a.csv", 'id,text,"notes, other"\n1, a,x\n', {}, [" a"]),
        ("a.csv", "id,text, notes\n1, a,x\n", {}, [" a"]),
        ("a.csv", "number, text\n1,      a\n22,     b\n", {}, ["a", "b"]),
        ("a.csv", "id,   text\n1,    a\n22222, b\n", {}, ["a", "b"]),
        ("a.tsv", 'text\tid\n"Hi," he said\t1\n', {"input_format": "tsv-unquoted"}, ['"Hi," he said']),
    ],
)
def test_as_people_save_it(name, content, flags, expected, tmp_path):
    assert texts_of(written(tmp_path, name, content), **flags) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b\n{"text": "z"}', "line 3: not valid JSON"),
        ("a", b'ext": "cut"}\n{"text": "a"}\n{"text": "z"}', "line 1: not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "\xe9"}\n{"text": "z"}', "line 2: bytes .* --encoding"),
        ("a.jsonl", b'{"text": "a"}\n{"body": 1, "id": 2}\n{"text": "z"}', "line 2: no key 'text'.*'body', 'id'"),
        ("a.jsonl", b'{"text": "a"}\n{"text": 5}\n{"text": "z"}', "line 2: 'text' holds a number"),
        ("a.jsonl", b'{"text": "a"}\n[1]\n{"text": "z"}', "line 2: the record is a list"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "\\ud83d"}\n{"text": "z"}', "line 2: .*surrogate"),
        ("a.jsonl", b'{"text": "a"}\n' + b"[" * 200_000 + b'\n{"text": "z"}', "line 2: .*too deeply"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "' + b"x" * 3_000_000 + b'"}\n{"text": "z"}', "line 2: .*limit of 1 "),
        ("a.csv", "text\na\n\ud83d\nz".encode("utf-16", "surrogatepass"), "line 3: bytes"),
        ("a.csv", "text\na\nz\ncut".encode("utf-16")[:-1], "last line: .*middle of a character"),
        ("a.json", b'[{"text": "a"},\n{"text": "\xe9"},\n{"text": "z"}]', "line 2: bytes"),
        ("a.csv", b"text\na\nb,c\nz\n", "line 3: the header has 1 cells and this row 2"),
        ("a.csv", b'text\na\n"b"c\nz\n', "line 3: a quote"),
        ("a.csv", b"text\na\n\xe9\nz\n", "line 3: bytes"),
        ("a.parquet", parquet(["a", "x" * 1_000_001, "z"]), "row 2: .*limit"),
        ("a.parquet", parquet([b"a", b"\xe9", b"z"]), "row 2: .*not UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_is_named_or_counted(name, content, message, tmp_path):
    path = written(tmp_path, name, content)
    with pytest.raises(UserError, match=f"{name}, {message}"):
        texts_of(path, max_record_mb=1)
    reader = Reader(ReadFlags(skip_bad_lines=True, max_record_mb=1), ["text"])
    assert list(reader.texts(Input(str(path)))) == [["a"], ["z"]]
    assert reader.skipped == 1


def zipped():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("a.txt", "a")
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", b'[{"text": "a"},\n{"text": "b"}', "line 2: .*cut short"),
        ("a.json", b'[{"text": "a"},\n{text: 1},\n{"text": "a long way from the end"}]', "line 2: not valid JSON"),
        ("a.csv", b'text\na\n"b\nc\nd\n', "line 3: a quote is not closed"),
        ("a.csv", b"id,type,body\n1,text,a\n2,text,b\n", "line 1: no key 'text'.*'id', 'type', 'body'"),
        ("a.csv", b"text,text\na,b\n", "two columns"),
        ("a.parquet", parquet(["a"])[:-9], "damaged or incomplete Parquet"),
        ("a.parquet", b"", "is empty"),
        ("a.jsonl", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.json", '["a", "b"]'.encode("utf-16")[:-1], "not valid in the file's encoding"),
        ("a.txt", "Привет мир".encode("utf-16-le"), "--encoding utf-16-le"),
        ("a.xlsx", zipped(), "zip archive"),
        ("a.bin", bytes(range(8)) * 99 + bytes(99), "not text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_never_skipped(name, content, message, tmp_path):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        texts_of(written(tmp_path, name, content), skip_bad_lines=True)


@pytest.mark.parametrize("form", ["a.jsonl.gz", "a.jsonl.zst", "a.jsonl.bz2", "a.jsonl.xz"])
@pytest.mark.parametrize("cut", [1, 5, 40])
def test_a_download_that_was_cut_short_is_refused(form, cut, tmp_path):
    with pytest.raises(UserError, match="damaged or incomplete"):
        texts_of(written(tmp_path, form, FILES[form](TEXTS)[:-cut]), skip_bad_lines=True)


@pytest.mark.parametrize(
    ("name", "start"), [("a.jsonl", b'{"text": "'), ("a.json", b'[{"text": "'), ("a.csv", b'text\n"'), ("a.txt", b"")]
)
def test_a_huge_record_is_refused_without_being_held(name, start, tmp_path):
    path = written(tmp_path, name, gzip.compress(start) + gzip.compress(b"x" * 10**6) * 2000)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match="--max-record-mb"):
            texts_of(path, max_record_mb=1)
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("form", ["a.jsonl", "a.json", "a.csv"])
def test_memory_does_not_grow_with_the_file(form, tmp_path):
    path = written(tmp_path, form, FILES[form](["word " * 1000] * 3000))
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_rows([str(path)])) == 3000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 5
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("flags", [{}, {"input_format": "text"}, {"text_unit": "line", "skip_bad_lines": True}])
@pytest.mark.parametrize(
    "text",
    [
        "Привет мир\nдля",
        "Привет",
        "“Hi” there\n",
        "नमस्ते जी",
        "中" * 300 + "\n",
        "一二三",
        "\u3000日本語の本\nです\n",
        "Āa b\n",
    ],
)
def test_utf_16_without_a_byte_order_mark_is_never_misread(text, encoding, flags, tmp_path):
    path = written(tmp_path, "a.txt", text.encode(encoding))
    with pytest.raises(UserError, match="--encoding utf-16-le or utf-16-be"):
        texts_of(path, **flags)
    assert texts_of(path, encoding=encoding) == [text]


@pytest.mark.parametrize("text", ["A stray \0 in a long enough file\n" + "of lines\n" * 20, "\x1b[1mbold\x1b[0m\x07"])
def test_a_few_control_characters_are_not_taken_for_utf_16(text, tmp_path):
    assert texts_of(written(tmp_path, "a.txt", text)) == [text]


def test_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[zstandard.compress(jsonl(TEXTS).encode())], daemon=True).start()
    assert texts_of(pipe) == TEXTS


def test_inputs_are_sorted_and_taken_once(tmp_path, capsys):
    for name in "b.jsonl", "a/part-00001", "c.csv":
        written(tmp_path, name, delimited([name]) if name == "c.csv" else jsonl([name]))
    for name in ".hidden.jsonl", "README.md", "merges.txt", "out.record.json", "picture.png", "_SUCCESS":
        written(tmp_path, name, "not data")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert texts_of(tmp_path / "c.csv", tmp_path, tmp_path / "b.*") == ["a/part-00001", "b.jsonl", "c.csv"]
    assert "README.md" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("dta/a.jsonl.gz", {}, "'dta/a.jsonl.gz' does not exist"),
        ("empty/typo", {}, "'empty/typo' does not exist"),
        ("*.csv", {}, "no file matches"),
        ("empty", {}, "holds no JSON"),
        ("a.jsonl", {"dataset_split": "test"}, "no input is one"),
        ("a.jsonl", {"dataset_config": "en"}, "no input is one"),
        ("a.jsonl", {"encoding": "hex"}, "--encoding hex is unknown"),
    ],
)
def test_inputs_that_cannot_work(name, flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    written(tmp_path, "a.jsonl", jsonl(["a"]))
    (tmp_path / "empty").mkdir()
    with pytest.raises(UserError, match=message):
        list_inputs([name], ReadFlags(**flags))


def test_a_saved_data_set_has_splits(tmp_path):
    name = write_form("saved splits", TEXTS, tmp_path)
    assert texts_of(name, dataset_split="test") == ["held out"]
    with pytest.raises(UserError, match="--dataset-split train or test"):
        texts_of(name, dataset_split="validation")


def test_a_hub_name_is_streamed_by_datasets(tmp_path, monkeypatch):
    import datasets

    def load_dataset(name, config, split, streaming):
        assert (name, config, streaming) == ("someone/corpus", "en", True)
        return {"test": datasets.Dataset.from_dict({"text": TEXTS}).to_iterable_dataset()}[split]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert texts_of("someone/corpus", dataset_config="en", dataset_split="test") == TEXTS
    with pytest.raises(UserError, match="--dataset-split"):
        texts_of("someone/corpus", dataset_config="en")


@pytest.mark.parametrize("row_group_size", [1, 64])
def test_large_parquet_rows_are_not_all_in_memory_at_once(row_group_size, tmp_path):
    size = 2_000_000
    table = pyarrow.table({"text": ["a" * size] * 64})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", row_group_size, compression="zstd")
    del table
    before = pyarrow.total_allocated_bytes()
    lengths = []
    for row in read_rows([str(tmp_path / "a.parquet")]):
        assert pyarrow.total_allocated_bytes() - before < 40 * size
        lengths.append(len(row.fields["text"]))
    assert lengths == [size] * 64
