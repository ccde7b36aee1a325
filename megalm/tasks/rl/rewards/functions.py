"""--reward-function: imports the user's functions, runs them, and validates their scores. Needs no torch."""

import asyncio
import copy
import inspect
import math
import numbers
import reprlib
import sys
from collections.abc import Awaitable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from megalm.errors import UserError
from megalm.plugins.load import describe_failure, load, place_of
from megalm.tasks.rl.rewards.calling import Inputs, call
from megalm.tasks.rl.rewards.deadline import Overdue, deadline

FLAG = "--reward-function"
TEXT_AS_MESSAGE = ("string indices must be integers", "'str' object has no attribute 'get'")
TEXT_ADVICE = (
    "If it reads a completion's messages, the prompts must be chats, and to loop over them it needs a parameter "
    "`completion_ids`."
)


class RewardFunctions:
    """The functions of --reward-function, imported."""

    def __init__(self, names: Sequence[str], timeout_minutes: float, prefer_trl: bool) -> None:
        self.names = names
        self.timeout_minutes = timeout_minutes
        self.prefer_trl = prefer_trl
        self.functions = [load(FLAG, name) for name in names]
        self.loop: asyncio.AbstractEventLoop | None = None  # One for the whole run: async clients are bound to theirs.

    def __call__(self, inputs: Inputs) -> np.ndarray:
        """The scores, as [completions, functions], with NaN for None. Async functions run concurrently, last."""
        try:
            with deadline(60 * self.timeout_minutes):
                results = []
                for name, function in zip(self.names, self.functions, strict=True):
                    with self._reported(name):  # Each function gets its own lists, in case it changes them.
                        results.append(_to_python(call(function, _copied(inputs), self.prefer_trl)))
                results = self._awaited(results)
        except Overdue:  # A function caught the interruption, and returned.
            raise self._too_slow(" ".join(self.names), "") from None
        return np.array([checked_scores(*pair, inputs.texts) for pair in zip(self.names, results, strict=True)]).T

    def _awaited(self, results: list[Any]) -> list[Any]:
        if not any(map(inspect.isawaitable, results)):
            return results
        self.loop = self.loop or asyncio.new_event_loop()
        tasks = [self.loop.create_task(_result_of(result)) for result in results]
        finished = []
        for name, task in zip(self.names, tasks, strict=True):
            with self._reported(name):
                finished.append(self.loop.run_until_complete(task))
        return finished

    @contextmanager
    def _reported(self, name: str) -> Iterator[None]:
        try:
            with _as_user_error(name):
                yield
        except Overdue as error:
            raise self._too_slow(name, place_of(error)) from None

    def _too_slow(self, name: str, place: str) -> UserError:
        return UserError(
            f"--reward-function {name} was still running{place} after {self.timeout_minutes:g} minutes. Make it "
            "return, or raise --reward-timeout-minutes."
        )


def checked_scores(name: str, result: Any, completions: Sequence[str]) -> list[float]:
    """A function's result as numbers, with NaN for None."""
    if not isinstance(result, list | tuple) or len(result) != len(completions):
        found = f"{len(result)} scores" if isinstance(result, list | tuple) else reprlib.repr(result)
        raise UserError(f"--reward-function {name} returned {found}. It must list {len(completions)} numbers.")
    scores = [_to_python(score) for score in result]
    for score, completion in zip(scores, completions, strict=True):
        if not (score is None or _is_finite(score)):
            raise UserError(
                f"--reward-function {name} gave {reprlib.repr(score)} for the completion {completion[:200]!r}. "
                "Each score must be a finite number, or None for no score."
            )
    return [math.nan if score is None else float(score) for score in scores]


def _is_finite(score: Any) -> bool:
    real = isinstance(score, numbers.Real)
    return real and abs(score) <= sys.float_info.max  # Unlike math.isfinite, this takes integers of any size.


async def _result_of(result: Awaitable[Any] | Any) -> Any:
    return _to_python(await result) if inspect.isawaitable(result) else result


def _copied(inputs: Inputs) -> Inputs:
    return inputs._replace(prompts=copy.deepcopy(inputs.prompts), columns=copy.deepcopy(inputs.columns))


def _to_python(value: Any) -> Any:
    """Converts an array, a tensor or an iterator to Python lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else list(value) if isinstance(value, Iterator) else value


@contextmanager
def _as_user_error(name: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        failure = f"{FLAG} {name} {describe_failure(error)}."
        raise UserError(f"{failure} {TEXT_ADVICE}" if _took_text_for_message(error) else failure) from None


def _took_text_for_message(error: BaseException) -> bool:
    return isinstance(error, TypeError | AttributeError) and str(error).startswith(TEXT_AS_MESSAGE)
