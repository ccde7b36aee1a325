"""The same documents in every form that preprocessing takes, each written by that form's own library."""

import bz2
import csv
import gzip
import io
import json
import lzma

import zstandard


def jsonl(texts, **options):
    return "".join(json.dumps({"id": i, "text": text}, **options) + "\n" for i, text in enumerate(texts))


def raw_jsonl(texts):
    return jsonl(texts, ensure_ascii=False)


def array(texts, **options):
    return json.dumps([{"id": i, "text": text} for i, text in enumerate(texts)], ensure_ascii=False, **options)


def delimited(texts, **options):
    file = io.StringIO()
    csv.writer(file, **options).writerows([("id", "text"), *enumerate(texts)])
    return file.getvalue()


def table(texts):
    import pyarrow

    return pyarrow.table({"id": range(len(texts)), "text": texts})


def parquet(texts):
    import pyarrow.parquet

    file = io.BytesIO()
    pyarrow.parquet.write_table(table(texts), file, row_group_size=300)
    return file.getvalue()


def feather(texts):
    import pyarrow.feather

    file = io.BytesIO()
    pyarrow.feather.write_feather(table(texts), file)
    return file.getvalue()


def in_two(compress, content):
    return compress(content[: len(content) // 2]) + compress(content[len(content) // 2 :])


FILES = {
    "a.jsonl": lambda texts: jsonl(texts).encode(),
    "a.jsonl.gz": lambda texts: in_two(gzip.compress, raw_jsonl(texts).encode()),
    "a.jsonl.zst": lambda texts: b"\x50\x2a\x4d\x18\0\0\0\0" + in_two(zstandard.compress, jsonl(texts).encode()),
    "a.jsonl.bz2": lambda texts: bz2.compress(jsonl(texts).encode()),
    "a.jsonl.xz": lambda texts: lzma.compress(jsonl(texts).encode(), preset=0),
    "bom crlf é.JSONL": lambda texts: ("\n" + raw_jsonl(texts)).replace("\n", "\r\n \r\n").rstrip().encode("utf-8-sig"),
    "utf16.jsonl": lambda texts: raw_jsonl(texts).encode("utf-16"),
    "utf16 without a mark.jsonl": lambda texts: raw_jsonl(texts).encode("utf-16-be"),
    "utf32.jsonl": lambda texts: raw_jsonl(texts).encode("utf-32"),
    "really gzip.jsonl": lambda texts: gzip.compress(jsonl(texts).encode(), 1),
    "not compressed.jsonl.gz": lambda texts: jsonl(texts).encode(),
    "really jsonl.txt": lambda texts: jsonl(texts).encode(),
    "really jsonl.csv": lambda texts: jsonl(texts).encode(),
    "[no extension]": lambda texts: jsonl(texts).encode(),
    "a.json": lambda texts: array(texts).encode(),
    "indented.json": lambda texts: array(texts, indent=2).replace("\n", "\r\n").encode("utf-16"),
    "really an array.jsonl": lambda texts: array(texts).encode(),
    "indented objects.json": lambda texts: jsonl(texts, indent=1).encode(),
    "strings.json": lambda texts: json.dumps(texts).encode(),
    "a.csv": lambda texts: delimited(texts).encode(),
    "excel.CSV": lambda texts: ("sep=;\r\n" + delimited(texts, delimiter=";")).encode("utf-8-sig"),
    "a.tsv.gz": lambda texts: gzip.compress(delimited(texts, delimiter="\t").encode(), 1),
    "excel unicode.txt": lambda texts: delimited(texts, delimiter="\t").encode("utf-16"),
    "really csv.jsonl": lambda texts: delimited(texts).encode(),
    "a.parquet": parquet,
    "really parquet.json.gz": lambda texts: gzip.compress(parquet(texts), 1),
    "a.feather": feather,
}
FORMS = [*FILES, "text files", "shards", "glob", "saved data set", "saved splits"]


def write_form(form, texts, folder):
    """Gives the name to pass as --input."""
    path = folder / form
    if form in FILES:
        path.write_bytes(FILES[form](texts))
    elif form == "text files":
        path.mkdir()
        for number, text in enumerate(texts):
            (path / f"{number:05}.txt").write_text(text, "utf-8-sig", newline="\r\n")
    elif form in ("shards", "glob"):
        for number, name in enumerate(("a.jsonl.zst", "a.parquet", "a.csv")):
            (path / str(number)).mkdir(parents=True)
            write_form(name, texts[len(texts) * number // 3 : len(texts) * (number + 1) // 3], path / str(number))
        (path / "README.md").write_text("Not a document.")
        return f"{path}/**/a.*" if form == "glob" else str(path)
    else:
        import datasets

        rows = datasets.Dataset.from_dict({"text": texts})
        if form == "saved data set":
            rows.save_to_disk(str(path), num_shards=2)
        else:
            datasets.DatasetDict(train=rows, test=datasets.Dataset.from_dict({"text": ["held out"]})).save_to_disk(path)
    return str(path)
