import argparse
import gzip
import json
import os
import pty
import signal
import struct
import subprocess
import sys
import termios
import time
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

import numpy as np
import pytest
import tokenizers

from megalm.cli.main import main
from megalm.data.preprocess import pipeline as module
from megalm.data.pretraining.indexed import open_indexed
from megalm.data.pretraining.record import read_record
from support.text_forms import FORMS, jsonl, write_form

ROOT = Path(__file__).resolve().parents[2]
SCRIPT = [sys.executable, str(ROOT / "tools/preprocess_data.py")]
TEXTS = [text for text in Path(argparse.__file__).read_text().split("\n\n") if text]
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    assert main(["train-tokenizer", "--input", argparse.__file__, "--vocab-size", "400", "--output", str(folder)]) == 0
    return folder


@pytest.fixture
def words(tokenizer, tmp_path):
    """Flags that read seven compressed shards of TEXTS."""
    (tmp_path / "in").mkdir()
    for number in range(7):
        texts = TEXTS[len(TEXTS) * number // 7 : len(TEXTS) * (number + 1) // 7]
        (tmp_path / f"in/{number}.jsonl.gz").write_bytes(gzip.compress(jsonl(texts).encode()))
    flags = {"input": tmp_path / "in", "output-prefix": tmp_path / "out/p", "tokenizer-model": tokenizer, "workers": 2}
    return ["--append-eod", *(f"--{name}={value}" for name, value in flags.items())]


def preprocess(*words):
    return main(["preprocess", *map(str, words)])


def expected(tokenizer, texts, before=(), after=(0,)):
    """The two files, straight from the tokenizers library and the format's layout."""
    backend = tokenizers.Tokenizer.from_file(str(tokenizer / "tokenizer.json"))
    documents = [[*before, *backend.encode(text).ids, *after] for text in texts]
    count, lengths = len(documents), list(map(len, documents))
    offsets = [0, *accumulate(2 * length for length in lengths)][:-1]
    layout = f"<9sQBQQ{count}i{count}q{count + 1}q"
    index = struct.pack(layout, b"MMIDIDX", 1, 8, count, count + 1, *lengths, *offsets, *range(count + 1))
    return np.concatenate(documents).astype("<u2").tobytes(), index


def output(folder, name="out/p_text_document"):
    return tuple((folder / f"{name}.{suffix}").read_bytes() for suffix in ("bin", "idx"))


def visible(folder):
    return [path.name for path in folder.glob("[!.]*")]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize(("workers", "job"), [(1, 1 << 17), (2, 700), (5, 9000)])
def test_the_bytes_do_not_depend_on_the_workers(workers, job, words, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(module, "JOB_CHARACTERS", job)
    assert preprocess(*words, "--workers", workers) == 0
    assert output(tmp_path) == expected(tokenizer, TEXTS)
    record = read_record(tmp_path / "out/p_text_document")
    assert (record.vocab_size, record.eod, record.appended_eod, record.tokenizer().eod) == (400, 0, True, 0)
    assert not list(tmp_path.glob("out/.*"))


def test_every_key_is_finished_and_skips_are_counted(words, tokenizer, tmp_path, capsys):
    rows = [{"a": "one", "b": ""}, {"a": None, "b": "two"}, {"a": "lacks b"}, {"a": "three", "b": None}]
    (tmp_path / "rows.jsonl").write_text("\n\n".join(map(json.dumps, rows)) + "\n{")
    flags = ["--json-keys", "a", "b", "--prepend-bos", "--no-append-eod", "--skip-bad-lines", "--log-interval", 1]
    assert preprocess(*words, "--input", tmp_path / "rows.jsonl", *flags) == 0
    assert output(tmp_path, "out/p_a_document") == expected(tokenizer, ["one", "three"], [0], [])
    assert output(tmp_path, "out/p_b_document") == expected(tokenizer, ["two"], [0], [])
    said = capsys.readouterr()
    assert "1 empty and 2 bad records" in said.out and "2 empty and 2 bad records" in said.out
    assert "rows.jsonl, line 5: no key 'b'" in said.err and "100% of the input read" in said.err
    assert not read_record(tmp_path / "out/p_a_document").appended_eod


@pytest.mark.parametrize(("largest", "dtype"), [(65498, "<u2"), (65499, "<i4"), (65536, "<i4")])
def test_an_added_tokens_id_does_not_wrap(largest, dtype, words, tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(largest)}, "w0"))
    backend.add_special_tokens(["<end>"])
    backend.save(str(tmp_path / "big.json"))
    assert preprocess(*words, "--tokenizer-model", tmp_path / "big.json", "--eod-token", "<end>") == 0
    data = open_indexed(tmp_path / "out/p_text_document")
    assert (data.dtype, data[0].tolist()) == (np.dtype(dtype), [0, largest])


def test_llama_2s_type_starts_with_bos(words, tmp_path):
    folder = tmp_path / "pieces"
    train = ["train-tokenizer", words[1], "--vocab-size=400", "--kind=sentencepiece", f"--output={folder}"]
    assert main(train) == 0
    assert preprocess(*words, "--tokenizer-model", folder, "--tokenizer-type", "Llama2Tokenizer") == 0
    first = open_indexed(tmp_path / "out/p_text_document")[0]
    assert read_record(tmp_path / "out/p_text_document").tokenizer().decode(first) == f"<s>{TEXTS[0]}</s>"


def test_shards_join_up_and_share_one_tokenizer(words, tokenizer, tmp_path):
    for shard in 2, 0, 1:
        assert preprocess(*words, "--shard", f"{shard}/3") == 0
    joined = b"".join(output(tmp_path, f"out/p_0000{shard}-of-00003_text_document")[0] for shard in range(3))
    assert joined == expected(tokenizer, TEXTS)[0]
    assert len(list(tmp_path.glob("out/tokenizer-*"))) == 1


@pytest.mark.parametrize(
    ("change", "kept"), [("mended", 7), ("skipped", 7), ("edited", 3), ("torn", 6), ("lost", 0), ("flags", 0)]
)
def test_a_failure_leaves_nothing_loadable_and_a_rerun_keeps_what_holds(
    change, kept, words, tokenizer, tmp_path, capsys
):
    (last := tmp_path / "in/last.jsonl").write_text(jsonl(["fine"]) + "broken")
    assert preprocess(*words) == 2
    assert "last.jsonl, line 2" in capsys.readouterr().err and not visible(tmp_path / "out")
    draft = tmp_path / "out/.p.preprocessing"
    if change != "skipped":
        last.write_text(jsonl(["fine"]))
    if change == "edited":
        os.utime(tmp_path / "in/3.jsonl.gz", (0, 0))
    if change == "torn":
        os.truncate(draft / "journal", (draft / "journal").stat().st_size - 1)
    if change == "lost":
        os.truncate(draft / "0.tokens", 10)
    assert preprocess(*words, *{"skipped": ["--skip-bad-lines"], "flags": ["--prepend-bos"]}.get(change, [])) == 0
    said = capsys.readouterr().err
    assert f"keeping {kept} of 8" in said if kept else "keeping" not in said
    assert output(tmp_path) == expected(tokenizer, [*TEXTS, "fine"], [0] if change == "flags" else [])


def test_overwriting_needs_the_flag_and_a_run_that_succeeds(words, tokenizer, tmp_path, capsys):
    assert preprocess(*words) == 0
    assert preprocess(*words) == 2 and "--overwrite" in capsys.readouterr().err
    assert preprocess(*words, "--overwrite", "--json-keys", "text", "missing") == 2
    assert preprocess(*words, "--overwrite", "--input", tmp_path / "out/p_text_document.bin") == 2
    assert "is an input" in capsys.readouterr().err
    assert output(tmp_path) == expected(tokenizer, TEXTS)
    assert preprocess(*words, "--overwrite", "--no-append-eod") == 0
    assert output(tmp_path) == expected(tokenizer, TEXTS, after=[])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--shard 3/3", "from 0 to N - 1"),
        ("--shard 0/8", "there are 7"),
        ("--output-prefix out/", "out/corpus"),
        ("--json-keys text text", "each once"),
        ("--json-keys body --skip-bad-lines", "no text under 'body'"),
        ("--tokenizer-model bare.json", "--eod-token"),
        ("--tokenizer-model bare.json --no-append-eod --prepend-bos", "no BOS"),
        ("--tokenizer-model bare.json --no-append-eod", "the tokenizer failed"),
        ("--tokenizer-model=", "name a tokenizer"),
        ("--partitions 4", "--shard"),
        ("--dataset-impl lazy", "mmap"),
    ],
)
def test_what_cannot_work_leaves_nothing(flags, message, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "<absent>")).save("bare.json")
    assert preprocess(*words, *flags.split()) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.glob("out/*"))


def running(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


@linux
@pytest.mark.parametrize(("victim", "status"), [("parent", -9), ("ctrl-c", 130), ("worker", 2)])
def test_a_kill_leaves_no_worker_and_loses_no_finished_input(victim, status, words, tokenizer, tmp_path, capsys):
    long = tmp_path / "in/long.jsonl.gz"
    long.write_bytes(gzip.compress(jsonl(TEXTS).encode()) * 1000)
    journal = tmp_path / "out/.p.preprocessing/journal"
    with subprocess.Popen([*SCRIPT, *words], stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            wait_until(lambda: journal.exists() and journal.read_bytes().count(b"\n") == 8)
            statuses = {path.parent.name: path for path in Path("/proc").glob("[0-9]*/status")}
            workers = [int(pid) for pid, path in statuses.items() if is_child(path, process.pid)]
            assert len(workers) == 2
            assert preprocess(*words) == 2 and "another run" in capsys.readouterr().err
            if victim == "ctrl-c":
                os.killpg(process.pid, signal.SIGINT)
            else:
                os.kill(process.pid if victim == "parent" else workers[0], signal.SIGKILL)
            assert "Traceback" not in process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == status
    wait_until(lambda: not any(map(running, workers)))
    assert not visible(tmp_path / "out")
    long.write_text(jsonl(["the end"]))
    assert preprocess(*words) == 0 and "keeping 7 of 8" in capsys.readouterr().err
    assert output(tmp_path) == expected(tokenizer, [*TEXTS, "the end"])


def is_child(status, parent):
    with suppress(FileNotFoundError, ProcessLookupError):
        return f"PPid:\t{parent}\n" in status.read_text()
    return False


def test_a_terminal_gets_a_bar_and_torch_is_not_imported(words):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    code = "import sys; from megalm.cli.main import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, "preprocess", *words], stderr=theirs, cwd=ROOT, check=True)
    assert b"100%" in os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)


@pytest.mark.shared
@pytest.mark.parametrize("form", ["as it came", *FORMS])
def test_openwebtext_gives_megatrons_bytes(form, shared, tmp_path):
    folder = shared / "data/openwebtext"
    source = folder / "owt.jsonl.gz"
    if form in FORMS:
        with gzip.open(source) as lines:
            source = write_form(form, [json.loads(line)["text"] for line in lines], tmp_path)
    flags = ["--vocab-file", folder / "vocab.json", "--merge-file", folder / "merges.txt", "--append-eod"]
    flags += ["--tokenizer-type", "GPT2BPETokenizer", "--dataset-impl", "mmap", "--workers", 2]
    assert preprocess("--input", source, "--output-prefix", tmp_path / "out/p", *flags) == 0
    assert output(tmp_path) == output(folder, "owt_text_document")


@pytest.mark.peers
def test_megatron_core_reads_the_output(words, tokenizer, tmp_path):
    theirs = pytest.importorskip("megatron.core.datasets.indexed_dataset")
    assert preprocess(*words) == 0
    data = theirs.IndexedDataset(str(tmp_path / "out/p_text_document"))
    assert len(data) == len(TEXTS)
    assert b"".join(data[number].tobytes() for number in range(len(data))) == expected(tokenizer, TEXTS)[0]


@pytest.mark.slow
def test_the_benchmark_runs():
    from benchmarks.preprocess import run

    assert "Share of the bare rate" in run(megabytes=0.5, repeats=1)
