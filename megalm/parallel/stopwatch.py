"""Times how long a rank waits, without making the host wait for the device."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self.on_gpu = device.type == "cuda"
        self.running = False  # Only logged steps are timed.
        self._spans: list[tuple[str, Any, Any]] = []

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        if not self.running:
            yield
            return
        start = self._now()
        yield
        self._spans.append((name, start, self._now()))

    def read(self) -> dict[str, float]:
        """The seconds under each name since the last reading. This does wait for the device."""
        seconds: dict[str, float] = defaultdict(float)
        if self.on_gpu:
            torch.cuda.synchronize()
        for name, start, end in self._spans:
            seconds[name] += start.elapsed_time(end) / 1000 if self.on_gpu else end - start
        self._spans.clear()
        return seconds

    def _now(self) -> Any:
        if not self.on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event
