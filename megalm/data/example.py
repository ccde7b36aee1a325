"""What a task gives the packer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Example:
    """One sample of n positions. It is never split between replicas."""

    tokens: np.ndarray  # int64 [n]
    targets: np.ndarray  # int64 [n], already shifted
    weights: np.ndarray  # float32 [n]; 0 where a position is not scored
    positions: np.ndarray  # int64 [n]
    offsets: np.ndarray  # int64 [k + 1], from 0 to n; attention stays inside each of the k segments
    prefixes: np.ndarray  # int64 [k]: how many of each segment's first positions see each other both ways
    # A task's own arrays. All examples of a step have the same names, and `Batch.extras` holds all three kinds.
    extras: Mapping[str, np.ndarray] = field(default_factory=dict)  # [n, ...]: padded with 0 and cut like the weights
    labels: Mapping[str, np.ndarray] = field(default_factory=dict)  # [any, ...]: joined, and whole on every rank
    marks: Mapping[str, np.ndarray] = field(default_factory=dict)  # Labels that index tokens; then, the whole batch's


def texts_apart(texts: Sequence[np.ndarray], **labels: np.ndarray) -> Example:
    """For a scalar head: texts that do not see each other. The mark `ends` has each one's last token."""
    tokens = np.concatenate(texts).astype(np.int64)
    offsets = np.cumsum([0, *map(len, texts)])
    positions = np.concatenate([np.arange(len(text)) for text in texts])
    nothing, prefixes = np.zeros(len(tokens), np.float32), np.zeros(len(texts), np.int64)
    return Example(tokens, tokens, nothing, positions, offsets, prefixes, {}, labels, {"ends": offsets[1:] - 1})
