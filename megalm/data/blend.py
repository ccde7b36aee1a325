"""Which source supplies each sample of a blend, in whole-number arithmetic and with no table."""

import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate


class Blend:
    """The sources are halved again and again, and each half gets the rounded share of its parent's samples.

    So after any number of samples, each source's count is within half a sample for each halving of its exact share.
    """

    def __init__(self, weights: Sequence[Fraction]) -> None:
        scale = math.lcm(*(weight.denominator for weight in weights))
        self._sums = [0, *accumulate(int(weight * scale) for weight in weights)]

    def locate(self, index: int) -> tuple[int, int]:
        """The source of sample `index`, and how many samples that source has supplied before it."""
        low, high = 0, len(self._sums) - 1
        while high - low > 1:
            middle = (low + high) // 2
            before = self._first_half(index, low, high)
            if self._first_half(index + 1, low, high) > before:
                high, index = middle, before
            else:
                low, index = middle, index - before
        return low, index

    def counts(self, total: int) -> list[int]:
        """How many of the first `total` samples each source supplies."""
        return self._counts(total, 0, len(self._sums) - 1)

    def _counts(self, total: int, low: int, high: int) -> list[int]:
        if high - low == 1 or total == 0:
            return [total] * (high - low)
        middle, first = (low + high) // 2, self._first_half(total, low, high)
        return self._counts(first, low, middle) + self._counts(total - first, middle, high)

    def _first_half(self, total: int, low: int, high: int) -> int:
        half, whole = self._sums[(low + high) // 2] - self._sums[low], self._sums[high] - self._sums[low]
        return (2 * total * half + whole) // (2 * whole)
