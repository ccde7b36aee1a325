"""--reward-function: finds the user's function, calls it, and holds it to its contract. Needs no torch."""

import importlib
import importlib.util
import math
import numbers
import os
import reprlib
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from megalm.errors import UserError


def check_function(name: str) -> None:
    """Without importing its module, which may be slow and is the ranks' business."""
    module, _ = _locate(name)
    top = module.partition(".")[0]
    if top not in sys.modules and importlib.util.find_spec(top) is None:
        raise UserError(f"--reward-function {name}: there is no module {top} in this folder or on PYTHONPATH.")


def load_function(name: str) -> Callable[..., Any]:
    module, attribute = _locate(name)
    with _blamed(name):
        function = getattr(importlib.import_module(module), attribute, None)
    if not callable(function):
        raise UserError(f"--reward-function {name}: {sys.modules[module]} has no function {attribute}.")
    return function


def call_function(
    name: str,
    function: Callable[..., Any],
    prompts: Sequence[Any],
    completions: Sequence[str],
    columns: Mapping[str, list[Any]],
) -> list[float]:
    with _blamed(name):
        result = _plain(function(list(prompts), list(completions), **columns))
    if not isinstance(result, list | tuple) or len(result) != len(completions):
        found = f"{len(result)} scores" if isinstance(result, list | tuple) else reprlib.repr(result)
        raise UserError(
            f"--reward-function {name} returned {found} for {len(completions)} completions. "
            "It must return a list with one number for each."
        )
    scores = [_plain(score) for score in result]
    for score, completion in zip(scores, completions, strict=True):
        if not (isinstance(score, numbers.Real) and abs(float(score)) < math.inf):
            raise UserError(
                f"--reward-function {name} gave {reprlib.repr(score)} for the completion {completion[:200]!r}. "
                "Each score must be a finite number."
            )
    return [float(score) for score in scores]


def _plain(value: Any) -> Any:
    """Arrays, tensors and their elements as Python's own."""
    return value.tolist() if hasattr(value, "tolist") else value


def _locate(name: str) -> tuple[str, str]:
    """The module, which can then be imported, and the function's name in it."""
    module, _, attribute = name.rpartition(":")
    folder = os.getcwd()
    if module.endswith(".py"):
        path = Path(module).expanduser().resolve()
        if not path.is_file():
            raise UserError(f"--reward-function {name}: there is no file {module}.")
        folder, module = str(path.parent), path.stem
    if not (module.partition(".")[0] and attribute):
        raise UserError(f"--reward-function takes MODULE:NAME or FILE.py:NAME, such as rules:score, not {name!r}.")
    if folder not in sys.path:
        sys.path.insert(0, folder)
    return module, attribute


@contextmanager
def _blamed(name: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
        theirs = [frame for frame in frames if "importlib" not in frame.filename]
        where = f" at {theirs[0].filename}:{theirs[0].lineno}" if theirs else ""
        raise UserError(f"--reward-function {name} failed{where}: {type(error).__name__}: {error}") from None
