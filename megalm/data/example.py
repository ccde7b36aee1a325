"""One training sample, as a task hands it to `batch.pack`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Example:
    """One sample of n positions. It is never split between DP ranks."""

    tokens: np.ndarray  # int64 [n]
    targets: np.ndarray  # int64 [n], already shifted
    weights: np.ndarray  # float32 [n]; loss weights, 0 where a position has no loss
    positions: np.ndarray  # int64 [n]
    offsets: np.ndarray  # int64 [k + 1], from 0 to n; attention stays inside each of the k segments
    prefixes: np.ndarray  # int64 [k]: the length of each segment's bidirectional prefix
    # Task-specific arrays, with the same names in all examples of a step. `Batch.extras` holds all three kinds.
    extras: Mapping[str, np.ndarray] = field(default_factory=dict)  # [n, ...]: zero-padded, and split across CP ranks
    labels: Mapping[str, np.ndarray] = field(default_factory=dict)  # [any, ...]: concatenated, whole on every rank
    marks: Mapping[str, np.ndarray] = field(default_factory=dict)  # Token indices: offset to index the packed batch
    # bool [k]: whether each segment continues a shared prompt, which is the nearest earlier segment that does not.
    continues: np.ndarray | None = None

    @property
    def contexts(self) -> np.ndarray:
        """For each segment, the length of the shared prompt that it continues, or 0."""
        lengths = np.diff(self.offsets)
        if self.continues is None:
            return np.zeros_like(lengths)
        return np.where(self.continues, lengths[~self.continues][np.cumsum(~self.continues) - 1], 0)


def texts_apart(texts: Sequence[np.ndarray], **labels: np.ndarray) -> Example:
    """An example for a scalar head, with a segment for each text. The mark `ends` indexes each text's last token."""
    tokens = np.concatenate(texts).astype(np.int64)
    offsets = np.cumsum([0, *map(len, texts)])
    positions = np.concatenate([np.arange(len(text)) for text in texts])
    weights = np.zeros(len(tokens), np.float32)
    prefixes = np.zeros(len(texts), np.int64)
    return Example(tokens, tokens, weights, positions, offsets, prefixes, {}, labels, {"ends": offsets[1:] - 1})


def shared_prompt(
    prompt: np.ndarray,
    continuations: Sequence[np.ndarray],
    extras: Mapping[str, Sequence[np.ndarray]] | None = None,
    **labels: np.ndarray,
) -> Example:
    """An example that scores every token of each continuation of `prompt`, and computes the prompt once.

    The prompt's last token has another target in each continuation, so each segment starts with its own copy of it.
    `extras` have an array for each continuation, with a value for each of its tokens. The mark `ends` indexes each
    continuation's last position.
    """
    lengths = [len(tokens) for tokens in continuations]
    if not len(prompt) or not all(lengths):
        raise ValueError("a prompt and each of its continuations need at least one token")
    shared = len(prompt) - 1
    inputs = [part for tokens in continuations for part in (prompt[-1:], tokens[:-1])]
    offsets = np.cumsum([0, shared, *lengths])
    return Example(
        tokens=np.concatenate([prompt[:-1], *inputs]).astype(np.int64),
        targets=np.concatenate([prompt[1:], *continuations]).astype(np.int64),
        weights=(np.arange(offsets[-1]) >= shared).astype(np.float32),
        positions=np.concatenate([np.arange(shared), *(shared + np.arange(length) for length in lengths)]),
        offsets=offsets,
        prefixes=np.zeros(len(offsets) - 1, np.int64),
        extras={name: _after_zeros(shared, np.concatenate(parts)) for name, parts in (extras or {}).items()},
        labels=labels,
        marks={"ends": offsets[2:] - 1},
        continues=np.arange(len(offsets) - 1) > 0,
    )


def _after_zeros(count: int, values: np.ndarray) -> np.ndarray:
    return np.concatenate([np.zeros((count, *values.shape[1:]), values.dtype), values])
