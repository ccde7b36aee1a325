"""The arguments of a reward function, which may be written for `megalm ppo` or for TRL. Needs no torch.

megalm's convention is `f(prompts, completions, **columns)`, by position, with each completion as text. TRL passes
everything by keyword, adds a few arguments, and gives a chat's completion as a list of one message.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

Parameter = inspect.Parameter
LEADING = ("prompts", "completions")
UNKNOWN = [Parameter("args", Parameter.VAR_POSITIONAL), Parameter("kwargs", Parameter.VAR_KEYWORD)]


@dataclass(frozen=True)
class TrainerState:
    """The fields of transformers' TrainerState that say how far the run has come."""

    global_step: int  # The steps that are complete.
    max_steps: int
    epoch: float
    is_world_process_zero: bool


class Inputs(NamedTuple):
    """What can be passed to a function. Each list has an entry for each completion."""

    prompts: list[Any]  # Texts, or lists of messages.
    texts: list[str]  # The completions, without their stop tokens.
    plain_texts: list[str]  # The same without any special token, as TRL decodes them.
    columns: Mapping[str, list[Any]]
    trl_extras: Mapping[str, Any]  # TRL's further arguments, such as `completion_ids`.


class ChatText(str):
    """A chat's completion as text, which also works as TRL's list of one message: `completion[0]["content"]`."""

    __slots__ = ()

    def __getitem__(self, index: Any) -> Any:
        if index not in (0, -1):
            return super().__getitem__(index)
        character = _Character(str(self)[index] if self else "")
        character.message = _as_message(str(self))
        return character

    def __radd__(self, other: Any) -> Any:
        return [*other, _as_message(str(self))] if isinstance(other, list) else other + str(self)


class _Character(str):
    """The first or last character of a ChatText, which also works as its message."""

    message: dict[str, str]

    def __getitem__(self, key: Any) -> Any:
        return self.message[key] if isinstance(key, str) else super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self.message.get(key, default)


def call(function: Callable[..., Any], inputs: Inputs, prefer_trl: bool) -> Any:
    """Calls the function as its signature asks. `prefer_trl` decides for one that fits both conventions."""
    parameters = _parameters(function)
    named = {each.name for each in parameters if each.kind in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)}
    takes_any = any(each.kind is Parameter.VAR_KEYWORD for each in parameters)
    positional = [each.name for each in parameters if each.kind <= Parameter.POSITIONAL_OR_KEYWORD]

    def accepted(arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in arguments.items() if takes_any or name in named}

    def completions(texts: Sequence[str], for_chat: Callable[[str], Any]) -> list[Any]:
        pairs = zip(inputs.prompts, texts, strict=True)
        return [for_chat(text) if isinstance(prompt, list) else text for prompt, text in pairs]

    keywords = {*LEADING, *inputs.trl_extras, *inputs.columns}
    misplaced = any(name in keywords and name != usual for name, usual in zip(positional, LEADING, strict=False))
    too_few = len(positional) < 2 and not any(each.kind is Parameter.VAR_POSITIONAL for each in parameters)
    names_an_extra = "completions" in named and named & (inputs.trl_extras.keys() - inputs.columns.keys())
    if misplaced or too_few or names_an_extra:
        messages = completions(inputs.plain_texts, lambda text: [_as_message(text)])
        leading = {"prompts": inputs.prompts, "completions": messages}
        return function(**accepted({**leading, **inputs.trl_extras, **inputs.columns}))
    as_trl = prefer_trl and tuple(positional[:2]) in (LEADING, ())
    extras = {name: value for name, value in inputs.trl_extras.items() if as_trl or name in named}
    texts = completions(inputs.plain_texts if as_trl else inputs.texts, ChatText)
    if as_trl and takes_any and not positional and parameters is not UNKNOWN:
        # A decorator's `*args, **kwargs` hides the order of the function's own parameters.
        return function(prompts=inputs.prompts, completions=texts, **{**extras, **inputs.columns})
    return function(inputs.prompts, texts, **accepted({**extras, **inputs.columns}))


def _parameters(function: Callable[..., Any]) -> list[Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:  # Compiled functions may have no signature.
        return UNKNOWN


def _as_message(text: str) -> dict[str, str]:
    return {"role": "assistant", "content": text}
