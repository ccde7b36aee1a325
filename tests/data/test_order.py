from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megalm.data.pretraining.blend import Blend
from megalm.data.shuffle import Shuffle

WEIGHTS = st.lists(st.sampled_from([0, 1, 2, 7, 1000, 10**12]), min_size=1, max_size=12).filter(any)


@pytest.mark.parametrize("size", [1, 2, 4096, 4097, 4225, 4226, 100_003])
def test_a_shuffle_is_a_permutation(size):
    assert np.array_equal(np.sort(Shuffle(size, (1,))[np.arange(size)]), np.arange(size))


def test_a_shuffle_looks_random():
    size = 200_000
    first, second = (Shuffle(size, (seed,))[np.arange(size)] for seed in (1, 2))
    for one, other in (first, np.arange(size)), (first[1:], first[:-1]), (first, second):
        cells = np.histogram2d(one, other, 20)[0]
        assert 280 < ((cells - cells.mean()) ** 2 / cells.mean()).sum() < 450  # chi-square, 361 degrees of freedom


def test_the_order_is_fixed_for_good():
    """Checkpoints rely on it."""
    assert Shuffle(10, (1, "a"))[np.arange(4)].tolist() == [7, 6, 5, 0]
    assert Shuffle(10**9, (1, "a"))[np.arange(3)].tolist() == [113002074, 961116965, 50133315]


@settings(max_examples=100)
@given(WEIGHTS, st.sampled_from([0, 10**8, 2**70]))
def test_a_blend_takes_each_source_in_turn_and_in_proportion(weights, start):
    shares = [Fraction(weight, sum(weights)) for weight in weights]
    blend = Blend(shares)
    counts = blend.counts(start)
    for index in range(start, start + 60):
        source, before = blend.locate(index)
        assert before == counts[source] and weights[source]
        counts[source] += 1
        assert all(abs(count - share * (index + 1)) <= 2 for count, share in zip(counts, shares, strict=True))
    assert counts == blend.counts(start + 60)


def test_a_whole_period_is_exact():
    assert Blend([Fraction(1), Fraction(10**12), Fraction(3)]).counts(10**12 + 4) == [1, 10**12, 3]
