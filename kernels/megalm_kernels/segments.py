"""The attention mask of a flat sequence, stored as segment boundaries and never materialised."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Run(NamedTuple):
    """Neighbouring segments of one length, prefix and prompt, which a kernel can take as a batch."""

    start: int
    rows: int
    length: int
    prefix: int

    def split(self, max_rows: int) -> Iterator[Run]:
        """The same segments in runs of at most `max_rows`, and at least one."""
        step = max(1, max_rows)
        for first in range(0, self.rows, step):
            yield self._replace(start=self.start + first * self.length, rows=min(step, self.rows - first))


NO_PROMPT = Run(0, 1, 0, 0)


class SharedPrompt(NamedTuple):
    """The tokens from `start` to `end` are a prompt, and those from `end` to `stop` are its continuations."""

    start: int
    end: int
    stop: int


class VarlenCall(NamedTuple):
    """One call of a variable-length kernel. `queries` and `keys` are token positions; None means all tokens."""

    queries: Tensor | None
    keys: Tensor | None
    query_offsets: Tensor
    key_offsets: Tensor
    longest_query: int
    longest_key: int
    causal: bool


@dataclass(frozen=True, eq=False)
class Segments:
    """Causal segments, in each of which the first `prefix` positions also see each other both ways.

    A segment may be a continuation of a shared prompt, which is the nearest earlier segment that is no continuation.
    It then attends as if it directly followed that prompt, and does not see the prompt's other continuations.

    Both fields are tensors whose size is marked dynamic, so new boundaries do not make torch.compile recompile.
    """

    host: Tensor  # int64 on the CPU: k + 1 offsets, then k prefixes, then k contexts
    index: Tensor | None = None  # int32 on the GPU: the arrays of `_index_arrays`, joined

    @classmethod
    def build(
        cls, offsets: np.ndarray, prefixes: np.ndarray | None = None, continues: np.ndarray | None = None
    ) -> Segments:
        """Cut at `offsets`, which run from 0 to the token count. A prefix of 0 or 1 is plain causal.

        `continues` is true for each segment that continues a shared prompt.
        """
        offsets = np.asarray(offsets, dtype=np.int64)
        if offsets.ndim != 1 or len(offsets) < 2 or offsets[0] != 0 or not 0 < offsets[-1] < 2**31:
            raise ValueError(f"offsets must run from 0 to the number of tokens, 1 to 2**31 - 1; got {offsets}")
        lengths = np.diff(offsets)
        if (lengths < 0).any():
            raise ValueError(f"offsets must not decrease; got {offsets}")
        prefixes = np.zeros_like(lengths) if prefixes is None else np.asarray(prefixes, dtype=np.int64)
        if prefixes.shape != lengths.shape or (prefixes < 0).any() or (prefixes > lengths).any():
            raise ValueError(f"each segment needs a prefix from 0 to its length; got {prefixes} for lengths {lengths}")
        continues = np.zeros(len(lengths), bool) if continues is None else np.asarray(continues, dtype=bool)
        if continues.shape != lengths.shape or continues[0] or (prefixes[continues] > 1).any():
            raise ValueError(
                "`continues` needs a value for each segment, and a continuation needs a prompt before it and no "
                f"prefix; got {continues} for prefixes {prefixes}"
            )
        contexts = np.where(continues, lengths[_prompt_numbers(continues)], 0)
        used = lengths > 0
        table = np.concatenate([_offsets(lengths[used]), np.where(prefixes > 1, prefixes, 0)[used], contexts[used]])
        return cls(_dynamic(torch.from_numpy(table)))

    def to(self, device: torch.device | str) -> Segments:
        """Segments with the index arrays that GPU kernels read, copied to `device` asynchronously."""
        if torch.device(device).type != "cuda" or type(self.host) is not Tensor:  # a fake tensor has no values
            return self
        return replace(self, index=_dynamic(self.host_index().pin_memory().to(device, non_blocking=True)))

    # What follows from the boundaries is cached, because every layer of a micro-batch asks for it.

    @cached_property
    def offsets(self) -> np.ndarray:
        return self.host.numpy()[: len(self.host) // 3 + 1]

    @cached_property
    def prefixes(self) -> np.ndarray:
        """Each segment's bidirectional length; 0 where it is plain causal."""
        return self.host.numpy()[len(self.offsets) : -len(self.lengths)]

    @cached_property
    def contexts(self) -> np.ndarray:
        """The length of the shared prompt that each segment continues; 0 where it continues none."""
        return self.host.numpy()[-len(self.lengths) :]

    @cached_property
    def context_starts(self) -> np.ndarray:
        """The first token of each segment's shared prompt, or its own if it continues none."""
        return self.offsets[_prompt_numbers(self.contexts > 0)]

    @cached_property
    def shared_prompts(self) -> list[SharedPrompt]:
        edges = pairwise([*np.flatnonzero(self.contexts == 0).tolist(), len(self.lengths)])
        offsets = self.offsets.tolist()
        return [
            SharedPrompt(offsets[first], offsets[first + 1], offsets[end]) for first, end in edges if end > first + 1
        ]

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    @cached_property
    def longest(self) -> int:
        """The most keys that a segment has, counting those of its shared prompt."""
        return int((self.lengths + self.contexts).max())

    @cached_property
    def scores_per_run(self) -> float:
        """The mean number of one head's causal scores in a run."""
        return float(self.lengths @ (self.lengths / 2 + self.contexts)) / len(self._runs)

    @cached_property
    def has_prefix(self) -> bool:
        return bool(self.prefixes.any())

    @cached_property
    def causal_batch(self) -> tuple[int, int] | None:
        """(rows, length) if the segments are an ordinary batch: all causal, and all of one length."""
        run, *others = self._runs
        return None if others or run.prefix else (run.rows, run.length)

    def runs(self) -> Iterator[Run]:
        return iter(self._runs)

    def prompt_of(self, run: Run) -> Run:
        """The shared prompt that the run's segments continue. Its length is 0 if they continue none."""
        return self._prompts.get(run.start, NO_PROMPT)

    @cached_property
    def _prompts(self) -> dict[int, Run]:
        """Each continuation's prompt, by the continuation's first token."""
        rows = np.stack([self.offsets[:-1], self.context_starts, self.contexts], 1)[self.contexts > 0]
        return {first: Run(start, 1, length, 0) for first, start, length in rows.tolist()}

    @cached_property
    def _runs(self) -> list[Run]:
        kinds = np.stack([self.lengths, self.prefixes, self.contexts, self.context_starts * (self.contexts > 0)], 1)
        changes = np.flatnonzero((kinds[1:] != kinds[:-1]).any(1)) + 1
        edges = pairwise([0, *changes.tolist(), len(kinds)])
        return [Run(int(self.offsets[first]), end - first, *kinds[first, :2].tolist()) for first, end in edges]

    def host_index(self) -> Tensor:
        """The int32 index arrays that `to` copies to a GPU, concatenated on the CPU."""
        return torch.from_numpy(np.concatenate(self._index_arrays()).astype(np.int32))

    def varlen_calls(self) -> list[VarlenCall]:
        """The variable-length kernel calls that compute this mask. Each query is in exactly one call.

        "Late" queries take a causal call, aligned to the lower right. If there are prefixes, the "early" queries, which
        are all of a prefix's positions but the last, take a second, unmasked call on the prefix's keys. In the causal
        call, each continuation's keys start with a copy of its shared prompt's.
        """
        return self._varlen_calls

    @cached_property
    def _varlen_calls(self) -> list[VarlenCall]:
        if self.index is None:
            raise ValueError("these segments are on the host only; pass segments.to(device)")
        lengths, prefixes = self.lengths, self.prefixes
        longest = self.longest
        longest_query = int(lengths.max())
        longest_prefix = int(prefixes.max())
        count = len(lengths)
        index, late_keys, late_key_offsets = self.index, None, self.index[: count + 1]
        if self.shared_prompts:
            sizes = [count + 1, int(lengths.sum() + self.contexts.sum())]
            index, late_key_offsets, late_keys = index.split([len(index) - sum(sizes), *sizes])
        if not longest_prefix:
            return [VarlenCall(None, late_keys, index, late_key_offsets, longest_query, longest, True)]
        prefixed = int(np.count_nonzero(prefixes))
        keys = int(prefixes.sum())
        early = keys - prefixed
        sizes = [count + 1, count + 1, prefixed + 1, prefixed + 1, int(lengths.sum()) - early, early, keys]
        _, late_offsets, early_offsets, key_offsets, late_positions, early_positions, key_positions = index.split(sizes)
        return [
            VarlenCall(late_positions, late_keys, late_offsets, late_key_offsets, longest_query, longest, True),
            VarlenCall(
                early_positions, key_positions, early_offsets, key_offsets, longest_prefix, longest_prefix, False
            ),
        ]

    def _index_arrays(self) -> list[np.ndarray]:
        if not self.shared_prompts:
            return self._segment_arrays()
        # Each segment's keys are two ranges: its shared prompt, which may be empty, and the segment itself.
        starts = np.stack([self.context_starts, self.offsets[:-1]], 1).ravel()
        sizes = np.stack([self.contexts, self.lengths], 1).ravel()
        edges = _offsets(sizes)
        return [*self._segment_arrays(), edges[::2], np.arange(edges[-1]) + np.repeat(starts - edges[:-1], sizes)]

    def _segment_arrays(self) -> list[np.ndarray]:
        offsets, lengths, prefixes = self.offsets, self.lengths, self.prefixes
        if not self.has_prefix:
            return [offsets]
        # A prefix's last position sees the same keys as under a causal mask. It goes in the causal call, so that no
        # segment of that call is empty.
        early = np.maximum(prefixes - 1, 0)
        position_in_segment = np.arange(offsets[-1]) - np.repeat(offsets[:-1], lengths)
        is_early = position_in_segment < np.repeat(early, lengths)
        return [
            offsets,
            _offsets(lengths - early),
            _offsets(early[prefixes > 0]),
            _offsets(prefixes[prefixes > 0]),
            np.flatnonzero(~is_early),
            np.flatnonzero(is_early),
            np.flatnonzero(position_in_segment < np.repeat(prefixes, lengths)),
        ]


def segments_from(host: Tensor, index: Tensor | None) -> Segments:
    """Segments from their fields, as a custom operator receives them. Each layer of a micro-batch gets the same object.

    The object is kept on `host` and holds an alias of it, so that no reference cycle keeps the two alive.
    """
    segments = vars(host).get("_segments")
    if segments is None or segments.index is not index:
        segments = vars(host)["_segments"] = Segments(host.detach(), index)
    return segments


def _prompt_numbers(continues: np.ndarray) -> np.ndarray:
    """For each segment, the number of the last segment up to it that is no continuation."""
    return np.maximum.accumulate(np.where(continues, 0, np.arange(len(continues))))


def _offsets(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths)])


def _dynamic(table: Tensor) -> Tensor:
    if "torch._dynamo" in sys.modules:  # Otherwise nothing is compiled, and importing the compiler takes seconds.
        torch._dynamo.maybe_mark_dynamic(table, 0)
    return table
