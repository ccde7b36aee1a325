"""How a dataclass field becomes a flag, and how a flag's text becomes a value."""

import dataclasses
import math
import os
import re
import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import MISSING, dataclass
from itertools import groupby
from typing import Any, Literal, TypeVar

from megalm.errors import UserError
from megalm.limits import LIMITS, LONGEST_RANGE, WHOLE_NUMBER

T = TypeVar("T")
RANGE_FLAGS = ("iterations_to_skip",)  # Their values may be FIRST-LAST, for those numbers and all between them.
BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def flag(default: Any = MISSING, help: str = "", **options: Any) -> Any:
    """Declares a dataclass field as a command-line flag, which is required if it has no default.

    The field's type is bool, int, float, str or a Literal, or `tuple[one of those, ...]`; any may be `| None`.
    `options` are the optional fields of `Flag`.
    """
    return dataclasses.field(default=default, metadata={"help": help, **options})


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def shortened(text: str) -> str:
    """A user's text as an error message may quote it."""
    text = text if text.isprintable() else ascii(text[:100])
    return text if len(text) <= 100 else f"{text[:100]}..."


@dataclass(frozen=True)
class Flag:
    name: str
    group: str
    kind: type
    choices: tuple[Any, ...]
    many: bool
    default: Any
    help: str = ""
    aliases: tuple[str, ...] = ()
    least: float | None = None  # An inclusive bound; `above` and `below` are exclusive.
    above: float | None = None
    below: float | None = None
    positional: bool = False
    rivals: tuple[str, ...] = ()  # Flags that this one, given on the command line, removes from a --config file.
    path: bool = False  # Whether to expand a leading `~`.
    checkpoint: bool = False  # Whether the value may be a checkpoint, so that step-200 finds step-00000200.
    code: bool = False  # Whether the value may name Python code that the run imports.

    def read(self, entry: Any, shown_as: str | None = None) -> Any:
        """Converts and validates this flag's text. An error calls the flag `shown_as`, or else by its own name."""
        name = shown_as or flag_name(self.name)
        if not self.many:
            return self._read_one(entry, name)
        words = entry if isinstance(entry, list | tuple) else [entry]
        if self.name in RANGE_FLAGS:
            return tuple(
                number for word in " ".join(map(str, words)).split() for number in self._read_range(word, name)
            )
        return tuple(self._read_one(word, name) for word in words)

    def _read_range(self, word: str, name: str) -> range:
        ends = re.fullmatch(r"([0-9_]+)-([0-9_]+)", word)
        first, last = (self._read_one(end, name) for end in (ends.groups() if ends else (word, word)))
        if not 0 <= last - first < LONGEST_RANGE:
            raise UserError(f"{name} cannot be {word}. A range is FIRST-LAST, with up to {LONGEST_RANGE:,} numbers.")
        return range(first, last + 1)

    def _read_one(self, entry: Any, name: str) -> Any:
        text = str(entry)
        if isinstance(entry, list | dict):
            raise UserError(f"{name} takes one value, not {shortened(text)}.")
        if self.choices:
            for choice in self.choices:
                if str(choice).lower() == text.lower():
                    return choice
            raise UserError(f"{name} cannot be {shortened(text)!r}. Use one of {', '.join(map(str, self.choices))}.")
        if self.kind is bool:
            if text.lower() not in BOOLEANS:
                raise UserError(f"{name} takes true or false, not {shortened(text)!r}.")
            return BOOLEANS[text.lower()]
        if self.kind is str:
            text = os.path.expanduser(text) if self.path else text  # Shells leave `~` in YAML and `--x=~`.
            return with_padded_step(text) if self.checkpoint else text
        number = parse_number(text, self.kind)
        if number is None:
            raise UserError(f"{name} takes a {'whole ' if self.kind is int else ''}number, not {shortened(text)!r}.")
        if self.least is not None and number < self.least:
            raise UserError(f"{name} must be at least {self.least}, not {text}.")
        if self.above is not None and number <= self.above:
            raise UserError(f"{name} must be above {self.above}, not {text}.")
        if self.below is not None and number >= self.below:
            raise UserError(f"{name} must be below {self.below}, not {text}.")
        limit = LIMITS.get(self.name, WHOLE_NUMBER if self.kind is int and self.name != "seed" else math.inf)
        if number > limit:
            raise UserError(f"{name} {shortened(text)} is beyond megalm's limit. Use at most {limit:,}.")
        return number


def with_padded_step(path: str) -> str:
    """The folder that holds step 200, if `path` ends in step-200 and does not exist under that name."""
    padded = re.sub(r"(?<![^/])step-([0-9]{1,8})/*$", lambda step: f"step-{step[1]:0>8}", path)
    exists = (os.path.exists(os.path.expanduser(name)) for name in (path, padded))
    return padded if padded != path and list(exists) == [False, True] else path


def as_ranges(numbers: Sequence[int]) -> list[int | str]:
    """The numbers as a flag with `ranges` takes them, with three or more in a row as FIRST-LAST."""
    words: list[int | str] = []
    for _, pairs in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        words += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else run
    return words


def shown_value(name: str, value: object) -> str:
    """A flag's value as a message gives it."""
    if isinstance(value, list | tuple):
        return " ".join(map(str, as_ranges(value) if name in RANGE_FLAGS else value)) or "unset"
    if isinstance(value, bool):
        return str(value).lower()
    return "unset" if value is None else str(value)


def words_of(values: Mapping[str, Any]) -> list[str]:
    """The command line that gives these flags' values."""
    words = []
    for name, value in values.items():
        if isinstance(value, bool):
            words.append(flag_name(name if value else f"no_{name}"))
        elif isinstance(value, tuple):
            words += [flag_name(name), *map(str, value)] if value else []
        else:
            words += [f"{flag_name(name)}={value}"] if str(value).startswith("-") else [flag_name(name), str(value)]
    return words


def as_yaml(values: Mapping[str, Any]) -> str:
    """Flags' values in the form that --config takes."""
    import yaml

    shown = {name: as_ranges(value) if name in RANGE_FLAGS else value for name, value in values.items()}
    entries = {flag_name(name)[2:]: value for name, value in shown.items() if value not in (None, (), [])}
    return yaml.safe_dump(entries, sort_keys=False, allow_unicode=True)


def parse_number(text: str, kind: type) -> float | None:
    if kind is int:
        with suppress(ValueError):
            return int(text)
    with suppress(ValueError):
        if math.isfinite(number := float(text)) and (kind is float or number.is_integer()):
            return number if kind is float else int(number)
    return None


def flags_of(settings: type) -> Iterator[Flag]:
    """The flags of a dataclass. A field that is itself a dataclass is a group, titled by its docstring."""
    for field in dataclasses.fields(settings):
        kind: Any = field.type
        if isinstance(kind, type) and dataclasses.is_dataclass(kind):
            yield from flags_of(kind)
            continue
        if typing.get_origin(kind) in (typing.Union, types.UnionType):
            kind = typing.get_args(kind)[0]
        many = typing.get_origin(kind) is tuple
        kind = typing.get_args(kind)[0] if many else kind
        choices = typing.get_args(kind) if typing.get_origin(kind) is Literal else ()
        group = (settings.__doc__ or "").splitlines()[0].rstrip(".")
        kind = type(choices[0]) if choices else kind
        yield Flag(field.name, group, kind, choices, many, field.default, **field.metadata)


def flags_by_name(settings: type) -> dict[str, Flag]:
    """Each flag under its name and its aliases, all spelt with underscores."""
    flags = flags_of(settings)
    return {name.lstrip("-").replace("-", "_"): flag for flag in flags for name in (flag.name, *flag.aliases)}


def build_settings(settings: type[T], values: dict[str, Any]) -> T:
    """The dataclass with these flag values, and defaults for the rest."""
    arguments: dict[str, Any] = {}
    for field in dataclasses.fields(typing.cast(Any, settings)):
        if isinstance(field.type, type) and dataclasses.is_dataclass(field.type):
            arguments[field.name] = build_settings(field.type, values)
        elif field.name in values:
            arguments[field.name] = values[field.name]
        elif field.default is MISSING:
            shown = field.name.upper() if field.metadata.get("positional") else flag_name(field.name)
            raise UserError(f"{shown} is required.")
    return settings(**arguments)


def flag_values(settings: Any) -> dict[str, Any]:
    """Every flag's value, by name: the inverse of `build_settings`."""
    values: dict[str, Any] = {}
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        values |= flag_values(value) if dataclasses.is_dataclass(value) else {field.name: value}
    return values


def with_flags_set(settings: T, **values: Any) -> T:
    """A copy of the settings with these flags set, whichever groups they are in."""
    return build_settings(type(settings), flag_values(settings) | values)


def non_default(group: object) -> list[str]:
    """The names of the flags in a group whose values differ from their defaults."""
    values = flag_values(group)
    return [flag.name for flag in flags_of(type(group)) if values[flag.name] != flag.default]
