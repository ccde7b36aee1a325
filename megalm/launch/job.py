"""What every rank is to run."""

import signal
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

# These ask a run to save and stop, so they must reach the ranks and end nothing on the way.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
HANDLED_SIGNALS = (signal.SIGINT, *STOP_SIGNALS)


@dataclass(frozen=True)
class LaunchSpec:
    kind: str
    timeout: timedelta
    entry: Callable[..., None]
    args: tuple[Any, ...]
    tp: int = 1
