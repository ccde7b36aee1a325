"""What every attention kernel is given, and what it must provide."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from megalm_kernels.attention.dropout import Dropout
from megalm_kernels.segments import Segments

MAX_GRID = 65_535  # CUDA's limit on the grid dimension that holds the batch


class Options(NamedTuple):
    scale: float
    window: int | None  # Query i sees key j only if |i - j| < window.
    dropout: Dropout

    def part(self, number: int) -> "Options":
        """The options for call `number` of several kernel calls, each of which draws its own dropout mask."""
        return self._replace(dropout=self.dropout.part(number)) if self.dropout.rate else self


class Kernel(NamedTuple):
    """An implementation of attention. q, k, v and the output are [tokens, heads, channels].

    The log-sum-exp is [tokens, heads] in base e, with any strides. The backward pass takes it and the output as they
    are given, so attention over several sets of keys can be merged from one call for each set.
    """

    name: str
    forward: Callable[..., tuple[Tensor, Tensor]]  # (q, k, v, segments, options) -> (out, lse)
    backward: Callable[..., Sequence[Tensor]]  # (grad, q, k, v, out, lse, segments, options) -> (dq, dk, dv)
    takes: Callable[[Segments, Options], bool] = lambda segments, options: True
    # Whether one launch can index this much: (query heads, segments, options).
    fits: Callable[[int, Segments, Options], bool] = lambda heads, segments, options: True
    # The output from one differentiable operator of torch's, whose backward pass runs without Python. It takes the
    # arguments of `forward`, and returns None if there is no such operator for them.
    fused: Callable[..., Tensor | None] = lambda *arguments: None
