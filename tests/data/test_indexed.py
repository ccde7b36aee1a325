import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megalm.data.pretraining.indexed import open_indexed, token_dtype, write_index
from megalm.errors import UserError
from support.corpora import TYPE_CODES, corpus_of, counting, spans, write_pair

DOCUMENTS = [[1, 2, 3], [], [4], [5, 6, 7, 8, 9], [10, 11]]


def contents(prefix):
    return [document.tolist() for document in open_indexed(prefix)]


@pytest.mark.parametrize("dtype", TYPE_CODES)
@pytest.mark.parametrize("firsts", [None, [0, 2, 5]])
def test_index_bytes_and_tokens(tmp_path, dtype, firsts):
    prefix = write_pair(tmp_path / "a", DOCUMENTS, dtype, firsts=firsts)
    write_index(tmp_path / "ours", dtype, [len(document) for document in DOCUMENTS], firsts)
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "a.idx").read_bytes()
    assert contents(prefix) == DOCUMENTS


def test_storage_type_holds_every_id():
    assert [token_dtype(size).name for size in (65_499, 65_500, 128_256)] == ["uint16", "int32", "int32"]


@pytest.mark.parametrize(("dtype", "code"), [("uint16", 6), ("uint64", 8)])
def test_deepspeed_codes_are_told_by_item_size(tmp_path, dtype, code):
    assert contents(write_pair(tmp_path / "a", DOCUMENTS, dtype, code)) == DOCUMENTS


def test_multimodal_modes_are_stepped_over(tmp_path):
    prefix = write_pair(tmp_path / "a", DOCUMENTS)
    with open(f"{prefix}.idx", "ab") as file:
        file.write(bytes(len(DOCUMENTS)))
    assert contents(prefix) == DOCUMENTS


@pytest.mark.parametrize(("dtype", "code"), [("float32", 6), ("float64", 6), ("float32", 7), ("float64", 7)])
def test_floats_are_refused(tmp_path, dtype, code):
    with pytest.raises(UserError, match="floats"):
        open_indexed(write_pair(tmp_path / "a", DOCUMENTS, dtype, code))


@pytest.mark.parametrize(
    ("suffix", "change", "message"),
    [
        ("bin", lambda content: content[:-2], "truncated, or they are not a pair"),
        ("bin", lambda content: content + b"\0\0", "truncated, or they are not a pair"),
        ("idx", lambda content: content[:-1], "truncated or damaged"),
        ("idx", lambda content: b"", "MMIDIDX header"),
        ("idx", lambda content: b"TNTIDX\0\0" + content[8:], "old lazy format"),
        ("idx", lambda content: content[:18] + b"\xff" * 8 + content[26:], "truncated or damaged"),
    ],
)
def test_half_a_data_set_is_refused_on_opening(tmp_path, suffix, change, message):
    path = Path(f"{write_pair(tmp_path / 'a', DOCUMENTS)}.{suffix}")
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(UserError, match=message):
        open_indexed(tmp_path / "a")


@settings(max_examples=300)
@given(st.dictionaries(st.integers(0, 141), st.integers(0, 255), min_size=1, max_size=3), st.booleans())
def test_a_damaged_index_gives_an_error_or_the_right_tokens(tmp_path_factory, damage, as_samples):
    prefix = write_pair(tmp_path_factory.getbasetemp() / "damaged", DOCUMENTS)

    def read():
        return spans(corpus_of(prefix, seq_length=2).train(range(5))) if as_samples else contents(prefix)

    expected, index = read(), bytearray(Path(f"{prefix}.idx").read_bytes())
    for place, byte in damage.items():
        index[place] = byte
    Path(f"{prefix}.idx").write_bytes(index)
    try:
        assert read() == expected
    except UserError as error:
        assert prefix in str(error)


def test_an_offset_that_is_wrong_but_in_range_is_caught(tmp_path):
    prefix = write_pair(tmp_path / "a", DOCUMENTS)
    with open(f"{prefix}.idx", "r+b") as file:
        file.seek(34 + 4 * len(DOCUMENTS) + 8 * 3)
        file.write(bytes([10]))  # It was 8.
    indexed = open_indexed(prefix)
    for read in indexed.verify, lambda: indexed[3]:
        with pytest.raises(UserError, match="disagree at sequence 3"):
            read()


def test_offsets_and_sample_numbers_past_32_bits(tmp_path):
    lengths, last = [2**31 - 1] * 3 + [6], [1, 2, 3, 4, 5, 6]
    write_index(tmp_path / "a.idx", np.uint16, np.array(lengths, np.int32))
    with open(tmp_path / "a.bin", "wb") as file:
        file.seek(2 * sum(lengths[:3]))
        file.write(np.array(last, np.uint16).tobytes())
    indexed = open_indexed(tmp_path / "a")
    indexed.verify()
    assert indexed[3].tolist() == last and indexed.offsets[3] == 6 * (2**31 - 1)
    corpus = corpus_of(tmp_path / "a", seq_length=1, split="3,1")
    assert "6,442,450,941 tokens" in corpus.describe(1)[0]
    assert spans(corpus.train([2**32 + 5, 6_442_450_939, 2**40])) == [(0, 0)] * 3
    (valid,) = corpus.evaluation("valid")
    assert sorted(spans(valid.examples(range(valid.size)))) == [(1, 2), (2, 3), (3, 4), (4, 5), (5, 6)]


def test_a_document_too_long_for_the_format_is_refused(tmp_path):
    with pytest.raises(UserError, match="too long"):
        write_index(tmp_path / "a.idx", np.uint16, [2**31])


@pytest.mark.shared
def test_megatron_deepspeeds_index_is_rewritten_exactly(shared, tmp_path):
    prefix = shared / "data/openwebtext/owt_text_document"
    indexed = open_indexed(prefix)
    write_index(tmp_path / "a.idx", indexed.dtype, indexed.lengths)
    assert (tmp_path / "a.idx").read_bytes() == Path(f"{prefix}.idx").read_bytes()
    assert (len(indexed), indexed.token_count, {document[-1] for document in indexed}) == (1000, 1_361_845, {4999})


@pytest.mark.peers
@pytest.mark.parametrize("dtype", ["uint16", "int32"])
def test_megatron_core_reads_our_files_and_we_read_its(tmp_path, dtype):
    peer = pytest.importorskip("megatron.core.datasets.indexed_dataset", reason="megatron-core is not installed")
    documents = counting(50)
    builder = peer.IndexedDatasetBuilder(str(tmp_path / "theirs.bin"), np.dtype(dtype).type)
    for document in documents:
        builder.add_document(np.array(document), [len(document)])
    builder.finalize(str(tmp_path / "theirs.idx"))
    assert contents(tmp_path / "theirs") == documents

    shutil.copy(tmp_path / "theirs.bin", tmp_path / "ours.bin")
    write_index(tmp_path / "ours.idx", dtype, [len(document) for document in documents])
    ours = peer.IndexedDataset(str(tmp_path / "ours"))
    assert [ours[number].tolist() for number in range(len(ours))] == documents
    assert (tmp_path / "ours.idx").read_bytes() == (tmp_path / "theirs.idx").read_bytes()
