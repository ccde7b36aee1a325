"""How a dataclass field becomes a flag, and how a flag's text becomes a value."""

import dataclasses
import math
import os
import types
import typing
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import MISSING, dataclass
from typing import Any, Literal, TypeVar

from megalm.errors import UserError
from megalm.limits import LIMITS, WHOLE_NUMBER

T = TypeVar("T")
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

    def read(self, entry: Any, shown_as: str | None = None) -> Any:
        """Converts and validates this flag's text. An error calls the flag `shown_as`, or else by its own name."""
        name = shown_as or flag_name(self.name)
        if not self.many:
            return self._read_one(entry, name)
        return tuple(self._read_one(word, name) for word in (entry if isinstance(entry, list | tuple) else [entry]))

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
            return os.path.expanduser(text) if self.path else text  # Shells leave `~` in YAML and `--x=~`.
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
