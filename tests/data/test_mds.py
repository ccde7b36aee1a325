import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megalm.config.data import DataFlags
from megalm.data.pretraining import mds
from megalm.data.pretraining.sources import open_sources
from megalm.errors import UserError
from support.corpora import corpus_of, spans, write_mds

ROWS = [
    {"domain": "wéb", "input_ids": list(range(10 * n + 1, 10 * n + 7)), "indices": [[0, 2], [2, 6]]} for n in range(10)
]
TOKENS = [row["input_ids"] for row in ROWS]


def opened(folder):
    return open_sources(DataFlags(data_path=(str(folder),))).parts["train"][0].source


def contents(folder):
    source = opened(folder)
    return [source[number].tokens.tolist() for number in range(source.count)]


def edit_index(folder, change):
    index = json.loads((folder / "index.json").read_text())
    change(index["shards"][0])
    (folder / "index.json").write_text(json.dumps(index))


@pytest.mark.parametrize("compression", ["zstd", "zstd:7", "gz", "bz2", "br", "snappy"])
def test_compression_changes_neither_rows_nor_identity(tmp_path, compression):
    folder, raw = write_mds(tmp_path / "a", ROWS, compression=compression), write_mds(tmp_path / "b", ROWS)
    assert contents(folder) == contents(raw) == TOKENS
    assert opened(folder).fingerprint == opened(raw).fingerprint


@pytest.mark.parametrize("encoding", ["ndarray", "ndarray:uint16", "ndarray:int64", "ndarray:int32:6"])
def test_array_encodings(tmp_path, encoding):
    assert contents(write_mds(tmp_path, ROWS, input_ids=encoding)) == TOKENS


def test_folders_with_the_same_index_are_told_apart(tmp_path):
    one, other = write_mds(tmp_path / "a", ROWS, hashed=False), write_mds(tmp_path / "b", ROWS[::-1], hashed=False)
    assert opened(one).fingerprint != opened(other).fingerprint


def test_each_epoch_has_every_row_once_and_cut_tokens_are_counted(tmp_path):
    corpus = corpus_of(write_mds(tmp_path, ROWS), seq_length=3)
    first, second = spans(corpus.train(range(10))), spans(corpus.train(range(10, 20)))
    assert sorted(first) == sorted(second) == [tuple(tokens[:4]) for tokens in TOKENS] and first != second
    assert "60 tokens in 10 rows, 20 of them cut" in corpus.describe(25)[0] and "2.5 epochs" in corpus.describe(25)[0]


def test_a_row_of_512k_tokens(tmp_path):
    tokens = np.arange(2**19) % 50_000
    folder = write_mds(tmp_path, [{"input_ids": tokens, "indices": [[0, 70_000], [70_000, 2**19]]}], compression="zstd")
    (example,) = corpus_of(folder, seq_length=2**19, reset_attention_mask=True, eod_mask_loss=True).train([0])
    assert np.array_equal(example.tokens, tokens) and example.weights.sum() == 2**19 - 2


def test_large_shards_are_unpacked_once_and_not_into_the_data(tmp_path, monkeypatch):
    monkeypatch.setattr(mds, "SMALL_BYTES", 0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder = write_mds(tmp_path / "data", ROWS, compression="zstd")
    before = sorted((tmp_path / "data").rglob("*"))
    assert contents(folder) == TOKENS
    stamps = {path: path.stat().st_mtime_ns for path in (tmp_path / "cache").rglob("shard-*")}
    assert contents(folder) == TOKENS and len(stamps) == 3
    assert all(path.stat().st_mtime_ns == stamp for path, stamp in stamps.items())
    next(iter(stamps)).write_bytes(b"torn")
    assert contents(folder) == TOKENS and sorted((tmp_path / "data").rglob("*")) == before
    assert "unpacked into" in corpus_of(folder).describe(1)[-1]
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "data/index.json"))
    with pytest.raises(UserError, match="Give --data-cache-path"):
        contents(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda shard: shard["column_encodings"].__setitem__(0, "pkl"), "pickled column 'domain'"),
        (lambda shard: shard["column_encodings"].__setitem__(2, "ndarray:float32"), "array of integers"),
        (lambda shard: shard["column_encodings"].__setitem__(2, "ndarray:int32"), "columns are not those"),
        (lambda shard: shard["column_names"].__setitem__(2, "text"), "only domain, indices, text"),
        (lambda shard: shard["raw_data"].update(basename="../other.mds"), "not inside the folder"),
        (lambda shard: shard["raw_data"].update(basename="gone.mds"), "gone.mds is missing"),
        (lambda shard: shard["raw_data"].update(bytes=999), "truncated"),
        (lambda shard: shard["raw_data"].update(hashes={"sha1": "0"}), "sha1"),
        (lambda shard: shard.update(samples=10**15), "cannot hold"),
        (lambda shard: shard.update(samples=3), "does not hold the 3 rows"),
        (lambda shard: shard.pop("samples"), "'samples' is missing"),
    ],
)
def test_refusals(tmp_path, change, message):
    write_mds(tmp_path, ROWS)
    edit_index(tmp_path, change)
    with pytest.raises(UserError, match=message):
        contents(tmp_path)


@pytest.mark.parametrize("indices", [[[0, 9]], [[0, 3], [2, 4]], [0, 4]])
def test_impossible_boundaries_are_refused(tmp_path, indices):
    with pytest.raises(UserError, match="in row 0: indices"):
        contents(write_mds(tmp_path, [{"input_ids": [1, 2, 3, 4], "indices": indices}]))


@settings(max_examples=400)
@given(st.sampled_from([None, "zstd", "gz", "snappy"]), st.booleans(), st.booleans(), st.data())
def test_damage_gives_an_error_or_the_right_tokens(tmp_path_factory, compression, in_index, truncated, data):
    folder = tmp_path_factory.getbasetemp() / f"damaged-{compression}"
    write_mds(folder, ROWS[:4], compression=compression)
    path = folder / "index.json" if in_index else next((folder / "worker").iterdir())
    content = bytearray(path.read_bytes())
    place = data.draw(st.integers(0, len(content) - 1))
    content[place] ^= data.draw(st.integers(1, 255))
    path.write_bytes(content[:place] if truncated else content)
    try:
        assert contents(folder) == TOKENS[:4]
    except UserError as error:
        assert str(folder) in str(error)


@pytest.mark.parametrize("encoding", ["ndarray:uint32", "ndarray:uint32:6"])
def test_with_no_hash_only_damage_to_the_tokens_themselves_gets_through(tmp_path, encoding):
    rows = [{"domain": "web", "input_ids": tokens} for tokens in TOKENS[:2]]
    write_mds(tmp_path, rows, hashed=False, input_ids=encoding)
    path = next((tmp_path / "worker").iterdir())
    whole = path.read_bytes()
    starts = [whole.index(np.array(tokens, "<u4").tobytes()) for tokens in TOKENS[:2]]
    for place in set(range(len(whole))) - {start + byte for start in starts for byte in range(24)}:
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        try:
            assert contents(tmp_path) == TOKENS[:2]
        except UserError as error:
            assert "is damaged" in str(error)


@pytest.mark.shared
@pytest.mark.parametrize(
    ("name", "first", "shape", "documents"), [("web-2048", 0, (48, 2048), 121), ("web-512", 400_000, (160, 512), 212)]
)
def test_mosaicmls_own_folders_token_for_token(shared, name, first, shape, documents):
    stream = np.fromfile(shared / "data/openwebtext/owt_text_document.bin", np.uint16)
    expected = stream[first : first + np.prod(shape)].reshape(shape)
    assert contents(shared / "data/mds" / name) == expected.tolist()
    corpus = corpus_of(shared / "data/mds" / name, seq_length=shape[1], eod=None, reset_attention_mask=True)
    examples = corpus.train(range(shape[0]))
    assert sorted(example.tokens.tolist() for example in examples) == sorted(expected.tolist())
    assert sum(len(example.prefixes) for example in examples) == documents
    for example in examples:
        assert example.offsets[1:-1].tolist() == (np.flatnonzero(example.tokens[:-1] == 4999) + 1).tolist()
