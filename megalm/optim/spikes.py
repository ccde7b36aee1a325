"""--skip-grad-norm-ratio: skips an update whose gradient norm is far above the recent ones."""

import math
from typing import Any

import torch
from torch import Tensor

LEAST_NORMS = 10  # With fewer norms than this, unless the window is shorter, nothing is skipped.


class SpikeGuard:
    """Decides on the device, so the host does not wait. The norm is the same on every rank, and so is the decision.

    A skipped update's norm joins the window too. A lasting rise is therefore accepted after half a window.
    """

    def __init__(self, ratio: float, window: int, device: torch.device) -> None:
        self.ratio = ratio
        self.window = window
        self.norms = torch.zeros(0, dtype=torch.float32, device=device)  # The latest ones, oldest first.
        self.skipping = torch.zeros((), dtype=torch.bool, device=device)  # Whether the last update was skipped.
        self.skips = torch.zeros((), dtype=torch.float32, device=device)  # Since this process started.

    def check(self, norm: Tensor) -> Tensor:
        """Whether to skip the update that has this gradient norm."""
        finite = norm.isfinite()
        if len(self.norms) >= min(LEAST_NORMS, self.window):
            median = self.norms.sort().values[len(self.norms) // 2]
            self.skipping = finite & (norm > self.ratio * median)
            self.skips = self.skips + self.skipping
        # An overflow or an empty batch says nothing about the usual norm. As infinity it can only prevent a skip.
        recorded = norm.masked_fill(~finite | (norm == 0), math.inf)
        self.norms = torch.cat([self.norms, recorded[None]])[-self.window :]
        return self.skipping

    def stored(self) -> list[float | None]:
        return [norm if math.isfinite(norm) else None for norm in self.norms.tolist()]

    def restore(self, stored: list[Any]) -> None:
        self.norms = self.norms.new_tensor([math.inf if norm is None else norm for norm in stored[-self.window :]])
