"""A full disk names the path, and says what is kept. A limit on file sizes makes real writes fail."""

import errno
import os
import resource
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from megalm.cli.main import main
from megalm.data.cache import Cache
from megalm.data.pretraining.indexed import open_indexed
from megalm.data.pretraining.record import Record, read_record, write_record
from megalm.data.rows.dataset import cached_rows
from megalm.errors import UserError
from support.corpora import counting, write_pair
from support.finetuning import byte_tokenizer, write_rows

PREPROCESS = "preprocess --tokenizer-model tokenizer.json --input in --output-prefix out/p --workers 1 --overwrite"
MERGE = "data merge --input a b --output-prefix out/all --overwrite"


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    byte_tokenizer(tmp_path)
    Path("in").mkdir()
    write_rows(Path("in/0.jsonl"), [{"text": "one", "score": 1, "num_tokens": 1}])


@contextmanager
def files_of_at_most(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def outputs():
    return {path: path.read_bytes() for path in Path("out").glob("[!.]*") if path.is_file()}


def failure(command, limit, capsys):
    """The message of a command that must fail and leave the earlier outputs as they were."""
    before = outputs()
    with files_of_at_most(limit):
        assert main(command.split()) == 1
    assert outputs() == before
    return capsys.readouterr().err.splitlines()[-1]


def test_preprocess_names_the_full_disk_and_resumes(capsys):
    assert main(PREPROCESS.split()) == 0
    write_rows(Path("in/1.jsonl"), [{"text": "xyz " * 250}] * 400)
    assert failure(PREPROCESS, 100_000, capsys).startswith(f"error: cannot write {tempfile.gettempdir()}/megalm-")
    message = failure(PREPROCESS, 400_000, capsys)
    assert message.startswith("error: cannot write out/p_text_document.bin") and "in out/.p.preprocessing" in message
    assert main(PREPROCESS.split()) == 0
    assert "keeping 1 of 2 inputs" in capsys.readouterr().err and len(open_indexed("out/p_text_document")) == 401


@pytest.mark.parametrize("command", [PREPROCESS, MERGE])
def test_no_room_for_the_record_leaves_the_earlier_output_whole(command, monkeypatch, capsys):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    for name in "ab":
        write_record(write_pair(name, counting(5)), Record("f", 100, 0, True))
    assert main(command.split()) == 0
    monkeypatch.setattr(Path, "write_text", full)
    assert "No space left on device" in failure(command, 10**8, capsys)
    assert read_record(next(Path("out").glob("*.idx")).with_suffix(""))


def test_merge_and_select_name_their_outputs(capsys):
    for name in "a", "b", "out/all":
        write_pair(name, counting(2000))
    assert failure(MERGE, 20_000, capsys).startswith("error: cannot write out/all.bin and .idx: File too large. The in")
    write_rows(Path("in/1.jsonl"), [{"text": "x" * 30_000, "score": 2, "num_tokens": 1}])
    message = failure("data select --input in --output out/best.jsonl --token-budget 1", 20_000, capsys)
    assert message.startswith("error: cannot write out/best.jsonl") and "unchanged" in message
    assert sorted(os.listdir("out")) == ["all.bin", "all.idx"]


def test_the_caches_name_their_paths(capsys):
    numbers = np.arange(10_000)
    with files_of_at_most(20_000):
        assert np.array_equal(Cache(Path("cache"), True).array("epoch", (), "<i8", lambda: [numbers]), numbers)
        with pytest.raises(UserError, match=r"encoded rows in cache: File too large\. Nothing of them is kept"):
            cached_rows(Path("cache/rows"), {"tokens": "<i8"}, lambda notes: [{"tokens": numbers}])
    assert capsys.readouterr().err.startswith("warning: cannot write cache/epoch-") and not os.listdir("cache")
