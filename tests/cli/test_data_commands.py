from pathlib import Path

import numpy as np
import pytest

from megalm.cli.main import main
from megalm.data.preprocess import merge
from megalm.data.pretraining.indexed import open_indexed, write_index
from megalm.data.pretraining.record import Record, read_record, write_record
from support.corpora import counting, write_mds, write_pair


def run(capsys, *words):
    status = main(["data", *map(str, words)])
    printed = capsys.readouterr()
    return status, printed.out + printed.err


def pair_bytes(prefix):
    return [Path(f"{prefix}.{suffix}").read_bytes() for suffix in ("bin", "idx")]


def test_merge_equals_writing_the_documents_together(tmp_path, capsys):
    parts = [counting(5), [], [[70_000], [1, 2]]]
    write_pair(tmp_path / "in/a", parts[0], firsts=[0, 2, 5])
    write_pair(tmp_path / "in/b", parts[1])
    write_pair(tmp_path / "in/c", parts[2], "int32")
    for name in "abc":
        write_record(tmp_path / "in" / name, Record("f", 80_000, 0, appended_eod=name != "c"))
    assert run(capsys, "merge", "--input", tmp_path / "in", "--output-prefix", tmp_path / "out/all")[0] == 0
    expected = write_pair(tmp_path / "expected", parts[0] + parts[2], "int32", firsts=[0, 2, 5, 6, 7])
    assert pair_bytes(tmp_path / "out/all") == pair_bytes(expected)
    assert read_record(tmp_path / "out/all") == Record("f", 80_000, 0, appended_eod=False)
    assert len(list((tmp_path / "out").iterdir())) == 3


def test_a_refused_merge_loses_nothing(tmp_path, capsys):
    a, b, out = (write_pair(tmp_path / name, counting(4, seed=n)) for n, name in enumerate(("a", "b", "out")))
    write_record(a, Record("one", 100, 0, True))
    write_record(b, Record("other", 100, 0, True))
    broken = write_pair(tmp_path / "broken", counting(4), firsts=[0, 3])
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for words, message in [
        ([a, "--output-prefix", out], "add --overwrite"),
        ([a, out, "--output-prefix", out, "--overwrite"], "one of the inputs"),
        ([a, b, "--output-prefix", out, "--overwrite"], "different tokenizers"),
        ([a, broken, "--output-prefix", out, "--overwrite"], "damaged list of documents"),
        ([a, "--output-prefix", f"{tmp_path}/"], "needs a file name"),
    ]:
        status, printed = run(capsys, "merge", "--input", *words)
        assert status == 2 and message in printed
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert run(capsys, "merge", "--input", f"{a}.bin", f"{a}.idx", "--output-prefix", out, "--overwrite")[0] == 0
    assert pair_bytes(out) == pair_bytes(a)


def test_merged_offsets_pass_32_bits(tmp_path, monkeypatch):
    write_index(tmp_path / "hole.idx", np.uint16, [2**31 - 1, 9])
    with open(tmp_path / "hole.bin", "wb") as file:
        file.truncate(2 * (2**31 + 8))
    files = [open_indexed(tmp_path / "hole"), open_indexed(write_pair(tmp_path / "a", [[1, 2], [3]]))]
    monkeypatch.setattr(np, "fromfile", lambda *_: [])  # The 4 GB of tokens are not copied.
    merge.merge(files, None, str(tmp_path / "out"), print)
    offsets = np.frombuffer((tmp_path / "out.idx").read_bytes(), "<i8", 4, 34 + 4 * 4)
    assert offsets.tolist() == [0, 2**32 - 2, 2**32 + 16, 2**32 + 20]


def test_inspect_counts_and_shows_the_mask(tmp_path, capsys):
    row = {"input_ids": [1, 2, 3, 4, 5, 6, 7], "indices": [[0, 3], [3, 7]], "mask": [0, 0, 1, 1, 1, 1, 1]}
    folder = write_mds(tmp_path, [row, row], compression="zstd")
    status, printed = run(capsys, "inspect", folder, "--seq-length", 5, "--reset-attention-mask", "--eod-mask-loss")
    lines = [" ".join(line.split()) for line in printed.splitlines()]
    assert status == 0 and "4 documents, 14 tokens; mean 3.5, longest 4" in lines
    assert "2 tokens are cut from rows by --seq-length 5" in lines and "4 tokens have mask 0" in lines
    assert f"2 to 3 2 {'#' * 40}" in lines and f"4 to 7 2 {'#' * 40}" in lines
    assert lines[-6:] == [
        "attention within 0 to 2, from position id 0",
        "causal, unscored 1",
        "causal, scored 2",
        "causal, unscored 3",
        "attention within 3 to 4, from position id 3",
        "causal, scored 4 5",
    ]


def test_inspect_decodes_and_escapes(tmp_path, capsys):
    import tokenizers

    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0, "red": 1, "\x1b[2J": 2}, "end"))
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    prefix = write_pair(tmp_path / "a", [[1, 2, 0]])
    status, printed = run(capsys, "inspect", prefix, "--tokenizer-model", tmp_path / "tokenizer.json")
    assert status == 0 and r"'red \x1b[2J'" in printed and "\x1b" not in printed


@pytest.mark.parametrize("documents", [[], [[]], [[7]]])
def test_inspect_takes_data_too_small_for_a_sample(tmp_path, capsys, documents):
    status, printed = run(capsys, "inspect", write_pair(tmp_path / "a", documents))
    assert status == 0 and f"{len(documents)} documents" in printed
