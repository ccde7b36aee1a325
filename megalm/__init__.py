"""A Megatron-style trainer for GPT and Llama models. Only the names here, as in docs/python.md, are public."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from megalm.api import CommandError, Result, run
    from megalm.plugins.interface import Callback, Example, Family, Task, Training

__version__ = "0.1.0"
__all__ = ["Callback", "CommandError", "Example", "Family", "Result", "Task", "Training", "run"]


def __getattr__(name: str) -> Any:
    """Imports on first use, so that the command line starts without these modules."""
    if name not in __all__:
        raise AttributeError(f"module 'megalm' has no attribute {name!r}")
    module = "api" if name in ("CommandError", "Result", "run") else "plugins.interface"
    return getattr(importlib.import_module(f"megalm.{module}"), name)
