from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megalm.config.data import DataFlags, MaskFlags, check_data, split_shares, weighted_paths
from megalm.errors import UserError


@pytest.mark.parametrize(
    ("data", "masks", "message"),
    [
        ({"data_path": ("a",), "train_data_path": ("b",)}, {}, "Give one of them"),
        ({"data_path": ("a",), "valid_data_path": ("1", "b", "2", "c")}, {}, "Drop its weights"),
        ({"test_data_path": ("b",)}, {}, "needs --train-data-path"),
        ({"train_data_path": ("a",), "split": "9,1"}, {}, "--split divides only"),
        ({"data_path": ("1", "a", "b")}, {}, "before every path or before none"),
        ({"data_path": ("a", "1")}, {}, "before every path or before none"),
        ({"train_data_path": ("-1", "a", "2", "b")}, {}, "weights of --train-data-path"),
        ({"data_path": ("0", "a")}, {}, "one must be above 0"),
        ({"split": "1,2,3,4"}, {}, "up to three"),
        ({"split": "1,nan"}, {}, "up to three"),
        ({"split": "0,1"}, {}, "nothing for training"),
        ({}, {"loss_on_targets_only": True}, "Add --prefix-lm"),
        ({}, {"reweight_loss_based_on_position_frequency": True}, "Add --prefix-lm"),
    ],
)
def test_refusals(data, masks, message):
    with pytest.raises(UserError, match=message):
        check_data(DataFlags(**data), MaskFlags(**masks))


def test_weights_are_the_decimals_typed():
    assert weighted_paths(["0.1", "a", "1e-9", "2024"], "") == [(Fraction(1, 10), "a"), (Fraction(1, 10**9), "2024")]
    assert weighted_paths(["2024"], "") == [(None, "2024")]


def test_splits_are_padded_and_normalised():
    assert split_shares(DataFlags(split="3/1")) == [Fraction(3, 4), Fraction(1, 4), 0]
    assert split_shares(DataFlags()) == split_shares(DataFlags(split="96.9, 3, 0.1"))


@settings(max_examples=200)
@given(st.text("0123456789,/.-e n", max_size=10))
def test_any_split_is_refused_or_sums_to_one(text):
    try:
        shares = split_shares(DataFlags(split=text))
    except UserError:
        return
    assert len(shares) == 3 and sum(shares) == 1 and min(shares) >= 0
