"""Attention dropout as a function of one seed, for the blocked kernel and for torch's GPU kernels."""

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
        """The same dropout rate with an independent seed, for call `number` of several kernel calls."""
        state = np.random.SeedSequence(self.seed % 2**64, spawn_key=(number,)).generate_state(1, np.uint64)
        return Dropout(self.rate, int(state[0]) >> 1)

    @contextmanager
    def seeding(self, device: torch.device) -> Iterator[None]:
        """Seed the device's default generator, and restore it on exit: torch's kernels take no generator argument."""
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
        """The Philox seed and offset that a forward kernel used under `seeding`, for its backward kernel."""
        state = torch.zeros(2, dtype=torch.int64, device=device)
        if self.rate:
            state[:1].fill_(self.seed)
        return state


NO_DROPOUT = Dropout(0.0, 0)


class KeepMasks:
    """Draws independent Bernoulli dropout masks, at a cost of one random byte per element.

    Comparing a byte with a threshold gives only rates that are multiples of 1/256. To make the rate exact, a Poisson
    number of uniformly chosen elements is dropped as well, which affects every element independently.
    """

    def __init__(self, dropout: Dropout) -> None:
        self._random = np.random.Generator(np.random.SFC64(dropout.seed % 2**64))
        self._threshold = int(dropout.rate * 256)
        self._extra_drop_rate = math.log((1 - self._threshold / 256) / (1 - dropout.rate))

    def fill(self, mask: Tensor) -> Tensor:
        """Write the next mask: 1 to keep, 0 to drop."""
        size = mask.numel()
        draws = self._random.bit_generator.random_raw(-(-size // 8)).view(np.uint8)[:size]
        np.greater_equal(draws, self._threshold, out=draws.view(np.bool_))
        draws[self._random.integers(size, size=self._random.poisson(self._extra_drop_rate * size))] = 0
        return mask.copy_(torch.from_numpy(draws).view(mask.shape))
