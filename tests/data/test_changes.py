"""Data that is replaced, overwritten or truncated while it is being read."""

import json
import os
import pickle
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from megalm.config.data import ReadFlags
from megalm.data import cache, datafile
from megalm.data.preprocess.merge import merge, open_inputs
from megalm.data.pretraining import mds, samples, sources
from megalm.data.readers.reader import read_rows
from megalm.data.rows.dataset import cached_rows
from megalm.errors import UserError
from megalm.tasks.pretrain.data import open_corpus, prepare
from megalm.tasks.pretrain.task import Pretrain
from support.corpora import corpus_of, counting, spans, write_mds, write_pair
from support.ranks import RankFailure
from support.training import pretrain, settings_of

DOCUMENTS = counting(400)
ROWS = [{"input_ids": document} for document in DOCUMENTS[:12]]
MODEL = "--num-layers 1 --hidden-size 8 --num-attention-heads 2 --vocab-size 3000 --seq-length 8 --split 1"
MODEL += " --global-batch-size 4 --train-iters 6"


def rename_over(path):
    """With other bytes, but with the size and modification time kept."""
    other = path.with_name("other")
    other.write_bytes(path.read_bytes()[::-1])
    shutil.copystat(path, other)
    while other.stat().st_ctime_ns == path.stat().st_ctime_ns:  # Some kernels stamp files only every few milliseconds.
        shutil.copystat(path, other)
    other.replace(path)


def copy_over(path):
    modified = path.stat().st_mtime_ns
    path.write_bytes(bytes(path.stat().st_size))
    os.utime(path, ns=(modified, modified + 10**9))  # The clock may not have ticked since the file was made.


def truncate(path):
    os.truncate(path, 0)


IN_PLACE = [copy_over, truncate]
CHANGES = [*IN_PLACE, rename_over, os.unlink]


def naming(path):
    return pytest.raises(UserError, match=f"^{re.escape(str(path))} was changed, replaced or deleted")


@pytest.fixture
def large(monkeypatch):
    """Treats tiny data as large: indices are memory-mapped, and shards are decompressed into the cache."""
    for module in sources, samples:
        monkeypatch.setattr(module, "MIN_CACHED_DOCUMENTS", 1)
    monkeypatch.setattr(cache, "MIN_MAPPED_BYTES", 1)
    monkeypatch.setattr(mds, "SMALL_BYTES", 0)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("suffix", [".bin", ".idx"])
@pytest.mark.parametrize("state", ["unread", "read", "mapped", "reopened"])
def test_a_changed_pair_is_an_error(change, suffix, state, tmp_path, monkeypatch, request):
    if state == "mapped":
        request.getfixturevalue("large")
    if state == "reopened":
        monkeypatch.setattr(datafile, "MAX_OPEN_FILES", 1)
    corpus = corpus_of(write_pair(tmp_path / "a", DOCUMENTS), data_cache_path=str(tmp_path / "cache"))
    corpus.train([] if state == "unread" else [0])
    change(tmp_path / f"a{suffix}")
    with naming(tmp_path / f"a{suffix}"):
        corpus.train([1, 2])


@pytest.mark.parametrize("change", IN_PLACE)
def test_a_change_in_the_middle_of_a_batch_is_an_error(change, tmp_path, monkeypatch):
    corpus = corpus_of(write_pair(tmp_path / "a", DOCUMENTS))
    corpus.train([0])
    pread = os.pread
    pending = [tmp_path / "a.bin"]

    def change_and_read(*arguments):
        if pending:
            change(pending.pop())
        return pread(*arguments)

    monkeypatch.setattr(os, "pread", change_and_read)
    with naming(tmp_path / "a.bin"):
        corpus.train([1, 2])


def test_permissions_and_hard_links_are_no_change(tmp_path):
    corpus = corpus_of(write_pair(tmp_path / "a", DOCUMENTS))
    before = spans(corpus.train(range(5)))
    os.chmod(tmp_path / "a.bin", 0o444)
    os.link(tmp_path / "a.idx", tmp_path / "backup")
    assert spans(corpus.train(range(5))) == before


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("read_before", [0, 12])
def test_a_changed_mds_shard_is_an_error(change, compression, read_before, tmp_path, large):
    corpus = corpus_of(write_mds(tmp_path, ROWS, compression=compression), data_cache_path=str(tmp_path / "cache"))
    corpus.train(range(read_before))
    change(shard := max((tmp_path / "worker").iterdir()))
    with naming(shard):
        corpus.train(range(12))


@pytest.mark.parametrize("change", IN_PLACE)
@pytest.mark.parametrize("kind", ["shard", "epoch"])
def test_a_cache_entry_may_be_rebuilt_but_not_overwritten(change, kind, tmp_path, large):
    data = write_pair(tmp_path / "a", DOCUMENTS) if kind == "epoch" else write_mds(tmp_path, ROWS, compression="gz")
    first, second = (corpus_of(data, data_cache_path=str(tmp_path / "cache")) for _ in range(2))
    expected = spans(first.train(range(12)))
    entry = next((tmp_path / "cache").glob(f"{kind}-*"))
    Path(shutil.copy(entry, tmp_path / "copy")).replace(entry)  # As another rank does that builds it too.
    assert spans(first.train(range(12))) == spans(second.train(range(12))) == expected
    change(entry)
    with naming(entry):
        second.train(range(12))


def rows_at(path):
    return cached_rows(path, {"tokens": "<i4"}, lambda notes: ({"tokens": np.arange(n)} for n in range(99)))


@pytest.mark.parametrize(("change", "opened"), [*((c, False) for c in CHANGES), *((c, True) for c in IN_PLACE)])
def test_changed_cached_rows_are_an_error_on_a_rank(change, opened, tmp_path):
    rows = pickle.loads(pickle.dumps(rows_at(tmp_path / "rows")))
    assert not opened or rows[2]["tokens"].tolist() == [0, 1]
    change(tmp_path / "rows")
    with naming(tmp_path / "rows"):
        rows[98]


def test_cached_rows_that_another_job_rebuilt_are_no_change(tmp_path):
    rows = rows_at(tmp_path / "rows")
    os.unlink(tmp_path / "rows")
    rows_at(tmp_path / "rows")
    assert rows[3]["tokens"].tolist() == [0, 1, 2]


def test_a_merge_of_a_changed_input_writes_nothing(tmp_path):
    prefixes = [write_pair(tmp_path / name, DOCUMENTS) for name in "ab"]
    files, record = open_inputs(prefixes, str(tmp_path / "out/all"), False)
    with naming(tmp_path / "b.bin"):
        merge(files, record, str(tmp_path / "out/all"), lambda count: truncate(tmp_path / "b.bin"))
    assert not os.listdir(tmp_path / "out")


def test_text_that_is_truncated_while_it_is_read_is_an_error(tmp_path):
    (path := tmp_path / "a.txt").write_text("a line\n" * 50_000)
    rows = read_rows([str(path)], ReadFlags(text_unit="line"))
    next(rows)
    truncate(path)
    with pytest.raises(UserError, match=r"a\.txt changed while it was being read"):
        list(rows)


def test_data_that_is_replaced_before_the_ranks_open_it_is_an_error(tmp_path):
    prefix = write_pair(tmp_path / "a", DOCUMENTS)
    run = prepare(settings_of(f"{MODEL} --data-path {prefix}"), None)
    write_pair(prefix, DOCUMENTS[::-1])
    with naming(prefix):
        open_corpus(run, None)


class Truncating(Pretrain):
    def examples(self, samples):
        if 17 in samples:  # In the fifth step, and on the second DP rank only.
            truncate("a.bin")
        return super().examples(samples)


def test_the_run_stops_with_the_files_name_and_resumes_from_its_checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = f"{MODEL} --dp 2 --data-path a --save run --save-interval 1 --metrics-file log.jsonl"
    write_pair("a", DOCUMENTS)
    with pytest.raises(RankFailure, match=r"UserError: a\.bin was changed"):
        pretrain(flags, Truncating)
    assert list(Path("run").glob("*/index.json"))
    write_pair("a", DOCUMENTS)
    assert pretrain(flags)[-1]["step"] == 6


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("count", [0, 3, 5])
def test_an_mds_row_count_that_its_shard_contradicts_is_refused_at_startup(compression, count, tmp_path):
    write_mds(tmp_path, ROWS, compression=compression)
    index = json.loads((tmp_path / "index.json").read_text())
    index["shards"][1]["samples"] = count
    (tmp_path / "index.json").write_text(json.dumps(index))
    with pytest.raises(UserError, match=rf"shard.00001.mds.* not hold the {count} rows .*, but 4"):
        corpus_of(tmp_path)
