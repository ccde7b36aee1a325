"""Turns the mask between two stripes of a sequence into ordinary attention calls, with as many queries as keys.

The last key of stripe j that a query of stripe r may see lies `distance` = (r - j) mod R tokens before it. With each
query paired with that key, the mask between the stripes is again causal within segments, and a window is again a
window, about R times shorter. So every kernel works unchanged, and every pair of stripes is about the same work.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from megalm_kernels import Segments

MOST_SQUARES = 256  # In one call. FlashAttention's backward pass allocates 128 more queries for each segment.


class Stripe(NamedTuple):
    """The tokens `first`, `first + step`, and so on."""

    first: int
    step: int

    def before(self, token: np.ndarray) -> np.ndarray:
        """How many of the stripe's tokens come before this one, which is the index of the next."""
        return (token - self.first + self.step - 1) // self.step

    def token(self, index: np.ndarray) -> np.ndarray:
        return self.first + self.step * index

    def reach(self, window: int | None, distance: int) -> int | None:
        """How many of the stripe's keys are inside the window, if the nearest is so far from the query."""
        return window and max(0, (window - distance + self.step - 1) // self.step)


class Call(NamedTuple):
    """Attention of some of one stripe's queries on equally many of another's keys. Index arrays may have repeats."""

    queries: slice | np.ndarray
    keys: slice | np.ndarray
    offsets: np.ndarray
    window: int | None
    prefixes: np.ndarray | None = None
    void: np.ndarray | None = None  # Places whose query is from another segment than the key, and must be ignored.

    def split(self, tokens: int) -> Iterator["Call"]:
        """One call for each `tokens` queries, as nearly as whole segments allow. Only the causal call is split."""
        if not (isinstance(self.queries, slice) and self.void is not None):
            yield self
            return
        firsts = np.unique(self.offsets[:-1] // tokens, return_index=True)[1]
        for first, end in pairwise([*firsts.tolist(), len(self.offsets) - 1]):
            start, stop = self.offsets[[first, end]].tolist()
            queries = slice(self.queries.start + start, self.queries.start + stop)
            void = self.void[(start <= self.void) & (self.void < stop)] - start
            if start < stop:
                yield Call(queries, slice(start, stop), self.offsets[first : end + 1] - start, self.window, void=void)


def calls_between(segments: Segments, queries: Stripe, keys: Stripe, window: int | None, multiple: int) -> list[Call]:
    """The calls in which each of `queries` meets each of the `keys` that it sees, once.

    If all segments of `keys` have one length that `multiple` divides, the causal call keeps that shape.
    """
    calls = [_causal(segments, queries, keys, window, multiple)]
    if segments.has_prefix:
        calls.append(_ahead_in_prefixes(segments, queries, keys, window))
    if segments.shared_prompts:
        calls += _on_prompts(segments, queries, keys, window)
    return [call for call in calls if call.offsets[-1] and call.window != 0]


def _causal(segments: Segments, queries: Stripe, keys: Stripe, window: int | None, multiple: int) -> Call:
    """Each query on the keys up to it in its own segment."""
    distance = (queries.first - keys.first) % keys.step
    offsets = keys.before(segments.offsets)
    lengths = np.diff(offsets)
    last = offsets[1:] - 1
    void = last[(lengths > 0) & (keys.token(last) + distance >= segments.offsets[1:])]
    count = int(offsets[-1])
    reach = keys.reach(window, distance)
    if keys.first <= queries.first:
        return Call(slice(0, count), slice(0, count), offsets, reach, void=void)
    # Key i is paired with query i + 1, so the last key has no query.
    if multiple and lengths[0] % multiple == 0 and (lengths == lengths[0]).all():
        return Call(np.roll(np.arange(count), -1), slice(0, count), offsets, reach, void=void)
    return Call(slice(1, count), slice(0, count - 1), np.minimum(offsets, count - 1), reach, void=void[:-1])


def _ahead_in_prefixes(segments: Segments, queries: Stripe, keys: Stripe, window: int | None) -> Call:
    """Each query of a prefix on the prefix's later keys. With the tokens in reverse order, that mask is causal."""
    distance = (keys.first - queries.first) % keys.step or keys.step
    starts = segments.offsets[:-1]
    firsts = queries.before(starts)
    lengths = np.maximum(queries.before(starts + segments.prefixes - distance) - firsts, 0)
    offsets = np.cumsum([0, *lengths])
    rows = (np.arange(offsets[-1]) + np.repeat(firsts - offsets[:-1], lengths))[::-1]
    paired = keys.before(queries.token(rows) + distance)
    return Call(rows, paired, offsets[-1] - offsets[::-1], keys.reach(window, distance))


class _Squares(NamedTuple):
    """Segments of one size, as [segments, size] indices."""

    queries: np.ndarray
    keys: np.ndarray
    causal: bool = False


def _on_prompts(segments: Segments, queries: Stripe, keys: Stripe, window: int | None) -> Iterator[Call]:
    """The queries of each continuation on the keys of its shared prompt."""
    squares: list[_Squares] = []
    for prompt in segments.shared_prompts:
        nearest_first = np.arange(*keys.before(np.array([prompt.start, prompt.end])))[::-1]
        if not len(nearest_first):
            continue
        edges = segments.offsets[(segments.offsets >= prompt.end) & (segments.offsets <= prompt.stop)]
        seeing_all = []
        for start, end in pairwise(edges):
            rows = np.arange(*queries.before(np.array([start, end])))
            # Query i of the continuation sees `reach - i` of the prompt's keys.
            distance = queries.token(queries.before(start)) - start + prompt.end - keys.token(nearest_first[0])
            reach = keys.reach(window or segments.longest, int(distance)) or 0
            whole = max(0, reach - len(nearest_first) + 1)
            seeing_all.append(rows[:whole])
            if len(cut := rows[whole:reach]):
                common = reach - whole - len(cut)
                squares += _tiles(cut, nearest_first[:common])
                squares.append(_Squares(cut[None, ::-1], nearest_first[None, common : common + len(cut)], True))
        squares += _tiles(np.concatenate(seeing_all), nearest_first)
    if not squares:
        return
    counts = [len(each.keys) for each in squares]
    sizes = np.repeat([each.keys.shape[1] for each in squares], counts)
    prefixes = np.where(np.repeat([each.causal for each in squares], counts), 0, sizes)
    rows = np.concatenate([each.queries.ravel() for each in squares])
    columns = np.concatenate([each.keys.ravel() for each in squares])
    offsets = np.cumsum([0, *sizes])
    for first in range(0, len(sizes), MOST_SQUARES):
        edges = offsets[first : first + MOST_SQUARES + 1]
        part = slice(edges[0], edges[-1])
        yield Call(rows[part], columns[part], edges - edges[0], None, prefixes[first : first + MOST_SQUARES])


def _tiles(queries: np.ndarray, keys: np.ndarray) -> Iterator[_Squares]:
    """Cuts the rectangle of all queries on all keys into squares, as Euclid's algorithm does."""
    while size := min(len(queries), len(keys)):
        covered = max(len(queries), len(keys)) // size * size
        rows, columns = np.broadcast_arrays(queries[:covered].reshape(-1, size), keys[:covered].reshape(-1, size))
        yield _Squares(rows, columns)
        if len(queries) > size:
            queries = queries[covered:]
        else:
            keys = keys[covered:]
