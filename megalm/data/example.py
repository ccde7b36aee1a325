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


def texts_apart(texts: Sequence[np.ndarray], **labels: np.ndarray) -> Example:
    """An example for a scalar head, with a segment for each text. The mark `ends` indexes each text's last token."""
    tokens = np.concatenate(texts).astype(np.int64)
    offsets = np.cumsum([0, *map(len, texts)])
    positions = np.concatenate([np.arange(len(text)) for text in texts])
    weights = np.zeros(len(tokens), np.float32)
    prefixes = np.zeros(len(texts), np.int64)
    return Example(tokens, tokens, weights, positions, offsets, prefixes, {}, labels, {"ends": offsets[1:] - 1})
