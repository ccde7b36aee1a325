"""What a task gives the packer."""

from dataclasses import dataclass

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
