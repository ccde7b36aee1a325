from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megalm.config.data import MaskFlags
from megalm.data.pretraining.masks import Row, make_example
from megalm.data.pretraining.record import Record, write_record
from megalm.errors import UserError
from support.corpora import EOD, corpus_of, counting, write_mds, write_pair

MASKS = st.builds(MaskFlags, *[st.booleans()] * 6).filter(lambda m: m.prefix_lm or not m.loss_on_targets_only)


def visible(example):
    seen = np.zeros((len(example.tokens),) * 2, bool)
    for (start, stop), prefix in zip(pairwise(example.offsets), example.prefixes, strict=True):
        seen[start:stop, start:stop] = np.tri(stop - start)
        seen[start : start + prefix, start : start + prefix] = True
    return seen


@settings(max_examples=400)
@given(st.lists(st.integers(0, 3), min_size=2, max_size=14), MASKS, st.integers(0, 99))
def test_masks_follow_a_position_by_position_oracle(stored, masks, index):
    length = len(stored) - 1
    example = make_example(Row(np.array(stored, np.uint16)), length, masks, EOD, (index,))
    assert (example.tokens.tolist(), example.targets.tolist()) == (stored[:-1], stored[1:])
    assert example.weights.dtype == np.float32
    assert {getattr(example, name).dtype for name in ("tokens", "targets", "positions", "offsets", "prefixes")} == {
        np.dtype(np.int64)
    }
    starts = [max([0] + [s + 1 for s in range(t) if stored[s] == EOD]) for t in range(length)]
    segments = starts if masks.reset_attention_mask else [0] * length
    assert example.offsets.tolist() == [*sorted(set(segments)), length]
    prefix_of = dict(zip(example.offsets[:-1], example.prefixes, strict=True))
    for t, start in enumerate(segments):
        assert example.positions[t] == (t - starts[t] if masks.reset_position_ids else t)
        assert (prefix_of[start] >= 1) == masks.prefix_lm
        dropped = masks.eod_mask_loss and stored[t] == EOD
        dropped |= masks.loss_on_targets_only and t < start + prefix_of[start] - 1
        scale = 2 * (length - t) / (length + 1) if masks.reweight_loss_based_on_position_frequency else 1
        assert example.weights[t] == pytest.approx(0 if dropped else scale)
    if masks.loss_on_targets_only:
        assert not np.triu(visible(example), 1)[example.weights > 0].any()


def test_prefix_lengths_are_uniform_over_their_ranges():
    row = Row(np.array([EOD, 1, 2, 3, EOD, 4, 5, 6, 7]))
    rows, documents = (
        np.array([make_example(row, 8, masks, EOD, (index,)).prefixes for index in range(1200)])
        for masks in (MaskFlags(prefix_lm=True), MaskFlags(prefix_lm=True, reset_attention_mask=True))
    )
    for draws, most in (rows[:, 0], 8), (documents[:, 0], 1), (documents[:, 1], 3), (documents[:, 2], 3):
        assert np.bincount(draws).tolist() == pytest.approx([0] + [1200 / most] * most, rel=0.25)


def test_prefixes_depend_on_the_sample_alone(tmp_path):
    prefix = write_pair(tmp_path / "a", counting(40))
    together = [example.prefixes[0] for example in corpus_of(prefix, prefix_lm=True).train(range(30))]
    apart = corpus_of(prefix, prefix_lm=True)
    assert [apart.train([index])[0].prefixes[0] for index in reversed(range(30))] == together[::-1]
    assert len(set(together)) > 4
    assert "warning" in apart.describe(1)[-1]


def test_prolong_scores_every_token_but_each_documents_first(tmp_path):
    row = {"input_ids": [1, 2, 3, 4, 5, 6, 7, 8], "indices": [[0, 3], [3, 4], [4, 4], [4, 8]]}
    folder = write_mds(tmp_path, [row])
    (example,) = corpus_of(folder, eod=None, reset_attention_mask=True, eod_mask_loss=True).train([0])
    assert example.tokens.tolist() == row["input_ids"] and example.positions.tolist() == list(range(8))
    assert example.offsets.tolist() == [0, 3, 4, 8]
    assert example.targets[example.weights > 0].tolist() == [2, 3, 6, 7, 8]
    (plain,) = corpus_of(folder).train([0])
    assert plain.offsets.tolist() == [0, 8] and plain.weights.tolist() == [1] * 7 + [0]
    (cut,) = corpus_of(folder, seq_length=5, reset_attention_mask=True, reset_position_ids=True).train([0])
    assert cut.offsets.tolist() == [0, 3, 4, 5] and cut.positions.tolist() == [0, 1, 2, 0, 0] and cut.targets[-1] == 6


def test_the_mask_column_names_the_targets_and_gaps_are_dropped(tmp_path):
    row = {"input_ids": [1, 2, 3, 9, 4, 5], "indices": [[0, 3], [4, 6]], "mask": [0, 0, 1, 1, 0, 1]}
    (example,) = corpus_of(write_mds(tmp_path, [row])).train([0])
    assert example.tokens.tolist() == [1, 2, 3, 4, 5] and example.targets[example.weights > 0].tolist() == [3, 5]


@pytest.mark.parametrize("stored", [[], [5]])
def test_a_row_with_nothing_to_predict_has_no_weight(stored):
    example = make_example(Row(np.array(stored, np.uint32)), 8, MaskFlags(*[True] * 6), EOD, (0,))
    assert example.weights.tolist() == [0] and example.offsets.tolist() == [0, 1]


@pytest.mark.parametrize("flag", ["reset_attention_mask", "reset_position_ids", "eod_mask_loss"])
def test_document_masks_need_boundaries(tmp_path, flag):
    marked, bare = write_pair(tmp_path / "a", counting(40, eod=True)), write_pair(tmp_path / "b", counting(40))
    assert corpus_of(marked, **{flag: True}).train([0])
    assert corpus_of(write_mds(tmp_path / "m", [{"input_ids": [1, EOD, 2]}]), **{flag: True}).train([0])
    with pytest.raises(UserError, match="Give --eod-token"):
        corpus_of(marked, eod=None, **{flag: True})
    for other in bare, write_mds(tmp_path / "n", [{"input_ids": [1, 2]}]):
        with pytest.raises(UserError, match="do not end with token 0"):
            corpus_of(marked, other, **{flag: True})


def test_a_stray_end_token_does_not_mark_documents(tmp_path):
    prefix = write_pair(tmp_path / "a", [[1, EOD, 2], *counting(9)])
    write_record(prefix, Record("f", 100, EOD, appended_eod=False))
    with pytest.raises(UserError, match="--append-eod"):
        corpus_of(prefix, eod_mask_loss=True)
