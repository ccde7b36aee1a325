"""--reward-function: imports the user's function, calls it, and validates its scores. Importing this needs no torch."""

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
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from megalm.errors import UserError
from megalm.tokenizer.load import Tokenizer

if TYPE_CHECKING:
    from megalm.distributed.mesh import Mesh


class Prompt(NamedTuple):
    """A prompt, with what is needed to score its completions."""

    tokens: np.ndarray
    chat_suffix: list[int]  # What the chat template puts after the stop token. A reward model was trained with it.
    reference: str | None  # The row's own answer, for ROUGE.
    original: Any = None  # The prompt's text or messages, for a reward function.
    columns: Mapping[str, Any] | None = None  # The row's other columns, for a reward function.


class RewardFunction(NamedTuple):
    """Calls --reward-function on one rank of each model replica, for that DP rank's rows. If one fails, all raise."""

    name: str
    tokenizer: Tokenizer
    stops: Sequence[int]
    mesh: "Mesh"

    def __call__(self, prompts: Sequence[Prompt], completions: Sequence[np.ndarray]) -> np.ndarray:
        """Every rank passes all the rows and gets all the scores. With no rows, the function is only imported."""
        from megalm.distributed.host import raise_on_all_ranks
        from megalm.inference.completions import completion_text
        from megalm.inference.forward import dp_rows, gather_rows, is_output_rank

        rows = dp_rows(self.mesh, len(prompts))
        scores: dict[int, np.ndarray] = {}

        def score_rows() -> None:
            function = load_function(self.name)
            texts = [completion_text(self.tokenizer, prompts[row].tokens, completions[row], self.stops) for row in rows]
            names = dict.fromkeys(name for prompt in prompts for name in prompt.columns or {})
            columns = {name: [(prompts[row].columns or {}).get(name) for row in rows] for name in names}
            if rows:
                values = call_function(self.name, function, [prompts[row].original for row in rows], texts, columns)
                scores.update(zip(rows, np.array(values)[:, None], strict=True))

        raise_on_all_ranks(self.mesh, lambda: score_rows() if is_output_rank(self.mesh) else None)
        return np.ravel(gather_rows(self.mesh, scores, len(prompts)))


def check_function(name: str) -> None:
    """Checks that the function's module exists. Importing it may be slow, and is left to the ranks."""
    module, _ = _locate(name)
    top = module.partition(".")[0]
    if top not in sys.modules and importlib.util.find_spec(top) is None:
        raise UserError(f"--reward-function {name}: there is no module {top} in this folder or on PYTHONPATH.")


def load_function(name: str) -> Callable[..., Any]:
    module, attribute = _locate(name)
    with _as_user_error(name):
        function = getattr(importlib.import_module(module), attribute, None)
    if not callable(function):
        raise UserError(f"--reward-function {name}: {sys.modules[module]} has no function {attribute}.")
    return function


def call_function(
    name: str, function: Callable[..., Any], prompts: Sequence[Any], completions: Sequence[str], columns: dict[str, Any]
) -> list[float]:
    with _as_user_error(name):
        result = _to_python(function(list(prompts), list(completions), **columns))
    if not isinstance(result, list | tuple) or len(result) != len(completions):
        found = f"{len(result)} scores" if isinstance(result, list | tuple) else reprlib.repr(result)
        raise UserError(f"--reward-function {name} returned {found}. It must list {len(completions)} numbers.")
    scores = [_to_python(score) for score in result]
    for score, completion in zip(scores, completions, strict=True):
        if not (isinstance(score, numbers.Real) and abs(float(score)) < math.inf):
            raise UserError(
                f"--reward-function {name} gave {reprlib.repr(score)} for the completion {completion[:200]!r}. "
                "Each score must be a finite number."
            )
    return [float(score) for score in scores]


def _to_python(value: Any) -> Any:
    """Converts an array or tensor to Python lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def _locate(name: str) -> tuple[str, str]:
    """Splits the flag's value into a module and a function name, and puts the module's folder on `sys.path`."""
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
def _as_user_error(name: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
        user_frames = [frame for frame in frames if "importlib" not in frame.filename]
        where = f" at {user_frames[0].filename}:{user_frames[0].lineno}" if user_frames else ""
        raise UserError(f"--reward-function {name} failed{where}: {type(error).__name__}: {error}") from None
