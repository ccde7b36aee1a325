"""Attention dropout as a function of one seed, for our own kernel and for torch's GPU kernels."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Dropout:
    rate: float
    seed: int

    def part(self, number: int) -> "Dropout":
        """An independent stream for one of several kernel calls."""
        if not self.rate:
            return self
        state = np.random.SeedSequence(self.seed % 2**64, spawn_key=(number,)).generate_state(1, np.uint64)
        return Dropout(self.rate, int(state[0]) >> 1)

    @contextmanager
    def seeding(self, device: torch.device) -> Iterator[None]:
        """Put the device's generator at (seed, offset 0), then back: torch's kernels take no generator of ours."""
        if not self.rate:
            yield
            return
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        state = generator.get_state()
        generator.manual_seed(self.seed)
        try:
            yield
        finally:
            generator.set_state(state)

    def philox(self, device: torch.device | str) -> Tensor:
        """The seed and offset that a kernel drew from under `seeding`, which its backward needs."""
        state = torch.zeros(2, dtype=torch.int64, device=device)
        if self.rate:
            state[:1].fill_(self.seed)
        return state


class KeepMasks:
    """A stream of independent Bernoulli masks, at one random byte an element.

    A byte can only drop a multiple of 1/256. The rest of the rate comes from a Poisson number of uniform hits, which
    strike every element independently, so the rate is exact.
    """

    def __init__(self, dropout: Dropout) -> None:
        self._random = np.random.Generator(np.random.SFC64(dropout.seed % 2**64))
        self._threshold = int(dropout.rate * 256)
        self._hits = math.log((1 - self._threshold / 256) / (1 - dropout.rate))

    def fill(self, mask: Tensor) -> Tensor:
        """Write the next mask: 1 to keep, 0 to drop."""
        size = mask.numel()
        draws = self._random.bit_generator.random_raw(-(-size // 8)).view(np.uint8)[:size]
        np.greater_equal(draws, self._threshold, out=draws.view(np.bool_))
        draws[self._random.integers(size, size=self._random.poisson(self._hits * size))] = 0
        return mask.copy_(torch.from_numpy(draws).view(mask.shape))
