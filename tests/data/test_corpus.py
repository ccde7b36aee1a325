import gc
import os
import resource
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megalm.config.data import DataFlags
from megalm.data.pretraining import samples
from megalm.data.pretraining.corpus import short_names
from megalm.data.pretraining.record import Record, write_record
from megalm.data.pretraining.sources import open_sources
from megalm.errors import UserError
from support.corpora import corpus_of, counting, spans, write_mds, write_pair


@pytest.fixture
def three(tmp_path):
    """Sources whose tokens are in the ten thousands 1, 2 and 3."""
    rows = [{"input_ids": document} for document in counting(30, 30_000)]
    pairs = [write_pair(tmp_path / name, counting(40, n * 10_000, n)) for n, name in ((1, "a"), (2, "b"))]
    return [*pairs, write_mds(tmp_path / "c", rows)]


def of_source(number, read):
    return [span for span in read if span[0] // 10_000 == number]


def stream_of(epoch):
    """Chains an epoch's samples by the token that neighbours share."""
    by_first = {span[0]: span for span in epoch}
    (first,) = set(by_first) - {span[-1] for span in epoch}
    stream = [first]
    while stream[-1] in by_first:
        stream += by_first.pop(stream[-1])[1:]
    assert not by_first
    return stream


@settings(max_examples=40)
@given(st.sampled_from([5, 16, 17, 90, 4200]), st.integers(1, 40), st.integers(0, 3), st.integers(0, 40))
def test_an_epoch_is_the_shuffled_documents_cut_from_the_first_token(tmp_path_factory, count, length, epoch, empty):
    documents = counting(count, seed=length)
    total = documents[-1][-1]
    length = min(length, total - 1) if count < 1000 else length + 60
    prefix = write_pair(tmp_path_factory.getbasetemp() / "cut", [*documents[:2], *[[]] * empty, *documents[2:]])
    size = (total - 1) // length
    stream = stream_of(spans(corpus_of(prefix, seq_length=length).train(range(epoch * size, (epoch + 1) * size))))
    by_first = {document[0]: document for document in documents}
    joined = [token for first in stream if first in by_first for token in by_first[first]]
    assert stream == joined[: size * length + 1] and len(set(stream)) == len(stream)


def test_epochs_and_seeds_shuffle_documents_and_samples(three):
    size = (sum(map(len, counting(40, seed=1))) - 1) // 8
    reads = [corpus_of(three[0], seed=s).train(range(e * size, (e + 1) * size)) for s, e in ((1, 0), (1, 1), (2, 0))]
    assert len({tuple(stream_of(spans(read))) for read in reads}) == 3
    assert sum(one.targets[-1] == other.tokens[0] for one, other in zip(reads[0], reads[0][1:], strict=False)) < 5


def test_a_sample_depends_on_its_number_alone(three):
    expected = spans(corpus_of(*three).train(range(300)))
    order = np.random.default_rng(0).integers(0, 300, 200)
    corpus = corpus_of(*three)
    with ThreadPoolExecutor(2) as pool:
        read = [span for part in pool.map(corpus.train, np.split(order, 20)) for span in spans(part)]
    assert read == [expected[index] for index in order]


def test_blends_keep_proportion_and_each_sources_own_order(three):
    corpus = corpus_of(5, three[0], 3, three[1], 2, three[2], 0, three[0])
    read = spans(corpus.train(range(200)))
    for number, count in (1, 100), (2, 60), (3, 40):
        assert of_source(number, read) == spans(corpus_of(three[number - 1]).train(range(count)))
    assert "30 rows" in corpus.describe(300)[2] and corpus.describe(300)[2].endswith("20% of the samples; 2 epochs")


def test_without_weights_sources_finish_an_epoch_together(three):
    sizes = [(sum(map(len, counting(40, seed=seed))) - 1) // 8 for seed in (1, 2)] + [30]
    counts = Counter(span[0] // 10_000 for span in spans(corpus_of(*three).train(range(sum(sizes)))))
    assert [counts[number] for number in (1, 2, 3)] == sizes


def test_no_token_is_in_two_splits(three):
    corpus = corpus_of(3, three[0], 1, three[2], split="6,2,2")
    seen = [{token for span in spans(corpus.train(range(400))) for token in span} - {0}]
    for split in "valid", "test":
        sets = corpus.evaluation(split)
        assert [(one.name, one.weight) for one in sets] == [("a", 0.75), ("c", 0.25)]
        seen.append({token for one in sets for span in spans(one.examples(range(one.size))) for token in span} - {0})
        assert spans(sets[0].examples([0, sets[0].size])) == spans(corpus.evaluation(split)[0].examples([0, 0]))
    assert len(set.union(*seen)) == sum(map(len, seen))
    assert {token for token in seen[0] if token < 20_000} == set(np.concatenate(counting(40, 10_000, 1)[:24]))
    assert corpus_of(*three).evaluation("valid") == []


def test_separate_paths_are_used_whole(three):
    corpus = corpus_of(train_data_path=(three[0],), valid_data_path=(three[2], three[0]))
    assert {span[0] // 10_000 for span in spans(corpus.train(range(50)))} == {1}
    assert corpus.evaluation("valid")[0].size == 30 and corpus.evaluation("test") == []
    assert "also in the training data" in corpus.describe(1)[-1]


def test_names_are_short_and_unique():
    paths = ["/d/web/x_text_document", "/d/code/x_text_document.idx", "/d/web/x_text_document"]
    assert short_names(paths) == ["web/x", "code/x", "web/x-2"]


def test_more_files_than_can_be_open_read_like_one(tmp_path, request):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    request.addfinalizer(lambda: resource.setrlimit(resource.RLIMIT_NOFILE, limits))
    gc.collect()
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    documents = counting(600)
    for number in range(150):
        part = documents[4 * number : 4 * number + 4]
        write_pair(tmp_path / f"é [1]/p{number:03}", part, "int32" if number % 2 else "uint16")
    write_pair(tmp_path / "é [1]/p007-empty", [])
    whole = write_pair(tmp_path / "whole", documents)
    expected = spans(corpus_of(whole, split="9,1").train(range(200)))
    for path in tmp_path / "é [1]", tmp_path / "*/p*", tmp_path / "**/p*.idx", whole + ".bin":
        gc.collect()
        assert spans(corpus_of(path, split="9,1").train(range(200))) == expected


def test_a_long_list_of_sources_is_described_briefly(three):
    lines = corpus_of(*[three[0]] * 40).describe(1000)
    assert len(lines) == 25 and lines[-1].startswith("16 more sources")


def test_what_cannot_be_read_is_refused_at_start_up(tmp_path, three):
    write_pair(tmp_path / "web_text_document", counting(3))
    Path(write_pair(tmp_path / "parts/x", counting(3)) + ".idx").unlink()
    for words, flags, message in [
        ([tmp_path / "web"], {}, "Did you mean .*web_text_document"),
        ([tmp_path / "nothing"], {}, "there is no data"),
        ([tmp_path / "c/index.json"], {}, "megalm preprocess"),
        ([tmp_path / "parts"], {}, "x.idx: No such file"),
        ([write_pair(tmp_path / "empty", [])], {}, "is empty"),
        ([three[2]], {"split": "1,999"}, "leaves nothing of"),
        ([write_pair(tmp_path / "short", [[1, 2, 3]])], {}, "--seq-length 2 or less"),
        ([three[0]], {"data_cache_path": three[0] + ".bin/x"}, "Name a writable folder"),
    ]:
        with pytest.raises(UserError, match=message):
            corpus_of(*words, **flags)


@pytest.mark.parametrize("tokens", [[1, 2, 100], [100, 1, 2], [1, -4, 2]])
def test_an_id_outside_the_vocabulary_names_its_source(tmp_path, tokens):
    with pytest.raises(UserError, match=r"odd holds the token id (100|-4),"):
        corpus_of(write_pair(tmp_path / "odd", [tokens], "int32"), seq_length=2, vocab_size=100).train([0])


def test_sources_must_share_a_tokenizer(tmp_path, three):
    write_record(three[0], Record("one", 100, 0, True))
    assert open_sources(DataFlags(data_path=tuple(three[::-1]))).record.fingerprint == "one"
    write_record(three[1], Record("other", 100, 0, True))
    for paths in three, [str(tmp_path)]:
        with pytest.raises(UserError, match="different tokenizers"):
            corpus_of(*paths)


def test_the_cache_is_shared_repaired_and_never_stale(tmp_path, monkeypatch):
    prefix, cache = write_pair(tmp_path / "data/a", counting(90)), tmp_path / "cache"

    def read(_=None, **flags):
        return spans(corpus_of(prefix, data_cache_path=str(cache), **flags).train(range(20)))

    expected = spans(corpus_of(prefix).train(range(20)))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(read, range(4))) == [expected] * 4
    (table,) = cache.iterdir()
    with monkeypatch.context() as patch:
        patch.setattr(samples, "chunks", None)  # Building would fail.
        assert read() == expected
    whole = table.read_bytes()
    for damaged in b"", whole[:-8], whole[:9] + b"\x07" + whole[10:]:
        table.write_bytes(damaged)
        assert read() == expected and table.read_bytes() == whole
    for flags in {"seed": 2}, {"split": "1,1"}, {"seq_length": 5}:
        assert read(**flags) == spans(corpus_of(prefix, **flags).train(range(20)))
    write_pair(prefix, counting(90)[::-1])
    assert read() == spans(corpus_of(prefix).train(range(20))) != expected
    assert sorted(os.listdir(tmp_path / "data")) == ["a.bin", "a.idx"]


def test_an_unwritable_default_cache_is_done_without(three, monkeypatch):
    expected = spans(corpus_of(three[0]).train(range(9)))
    monkeypatch.setattr(samples, "MIN_CACHED_DOCUMENTS", 0)
    monkeypatch.setenv("XDG_CACHE_HOME", three[0] + ".bin")
    assert spans(corpus_of(three[0]).train(range(9))) == expected


@pytest.mark.parametrize("consumed", [0, 7, 30, 333])
def test_a_resume_goes_on_exactly_from_moved_and_reordered_sources(tmp_path, three, consumed):
    unbroken = corpus_of(0.5, three[0], 0.5, three[2])
    moved = shutil.copytree(three[2], tmp_path / "moved")
    resumed = corpus_of(2, moved, 2, three[0], position=unbroken.position(consumed), consumed=consumed)
    ahead = range(consumed, consumed + 70)
    assert resumed.changes == [] and spans(resumed.train(ahead)) == spans(unbroken.train(ahead))


def test_a_change_needs_the_flag_and_is_named(three):
    stored = {"position": corpus_of(1, three[0], 1, three[1]).position(9), "consumed": 9}
    same = (1, three[0], 1, three[1])
    for words, flags, message in [
        (same, {"seed": 2}, "--seed goes from 1 to 2"),
        (same, {"seq_length": 4}, "--seq-length goes from 8 to 4"),
        (same, {"split": "9,1"}, "--split goes from 100,0,0 to 90,10,0"),
        ((3, three[0], 1, three[1]), {}, "a goes from 50% to 75%"),
        ((1, three[0], 1, three[2]), {}, "b, as it was, is gone; .*c, as it is now, is added"),
    ]:
        with pytest.raises(UserError, match=f"{message}.*--allow-data-change"):
            corpus_of(*words, **flags, **stored)
        assert corpus_of(*words, **flags, **stored, allow_data_change=True).changes
    write_pair(three[1], counting(40, 20_001, 2))
    with pytest.raises(UserError, match="is gone"):
        corpus_of(*same, **stored)


def test_each_source_goes_on_where_it_stopped_over_several_changes(three):
    a, b, c = three
    read, position = [], None
    for words in (1, a, 2, b), (3, c, 1, a), (3, c, 1, a), (b,), (1, b, 5, a, 2, c), (1, b, 5, a, 2, c):
        corpus = corpus_of(*words, position=position, consumed=len(read), allow_data_change=True)
        read += spans(corpus.train(range(len(read), len(read) + 23)))
        position = corpus.position(len(read))
    for number, path in enumerate(three, 1):
        taken = of_source(number, read)
        assert taken and taken == spans(corpus_of(path).train(range(len(taken))))


def test_a_new_length_repeats_at_most_one_window_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "SHUFFLE_WINDOW", 400)
    documents = counting(1000)
    prefix, total = write_pair(tmp_path / "a", documents), documents[-1][-1]
    first = corpus_of(prefix)
    second = corpus_of(prefix, seq_length=20, position=first.position(425), consumed=425, allow_data_change=True)
    before = {token for example in first.train(range(425)) for token in example.tokens}
    after = {token for example in second.train(range(425, 425 + (total - 3400) // 20 - 1)) for token in example.tokens}
    assert len(before & after) < 400 and len(before | after) > total - 450
    assert "repeats some of its text" in second.changes[-1]
