"""Parses another trainer's command line, in which megalm's own flags may also appear."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

from megalm.cli.main import COMMANDS
from megalm.config import megatron
from megalm.config.flags import BOOLEANS, Flag, flags_by_name
from megalm.config.refusals import Refusals, spellings_of
from megalm.errors import UserError

Values = dict[str, Any]  # Values by megalm flag name. None leaves the flag at its default.


@dataclass(frozen=True)
class Option:
    """A flag of the upstream trainer. It has no effect unless it has a `to` or `Program.translate` reads it."""

    kind: type = str
    default: Any = None
    to: str | None = None  # The megalm flag that receives this flag's value unchanged.
    many: bool = False
    least: float | None = None
    choices: tuple[str, ...] = ()


@dataclass(frozen=True)
class Program:
    name: str
    about: str | None
    command: str  # The megalm command that it runs.
    options: Mapping[str, Option]
    translate: Callable[["Call"], Values]  # Derives the megalm flags that are not plain renames.
    abbreviations: bool = False

    @property
    def settings(self) -> Any:
        return import_module(f"{COMMANDS[self.command].module}.config").SETTINGS


@dataclass
class Call:
    """A parsed command line: upstream's flags in `given`, megalm's in `native`. `call[name]` reads an upstream flag."""

    program: Program
    given: dict[str, Any]
    native: Values
    notes: list[str] = field(default_factory=list)
    used: set[str] = field(default_factory=set)
    idle: list[str] = field(default_factory=list)  # Megatron's flags that were given and have no effect.

    def __getitem__(self, name: str) -> Any:
        self.used.add(name)
        option = self.program.options[name]
        return self.native[option.to] if option.to in self.native else self.given.get(name, option.default)

    def first(self, *names: str) -> Any:
        """The value of the first of these synonymous flags that was given, or else the last one's default."""
        return self[next((name for name in names if name in self.given), names[-1])]

    @property
    def printing(self) -> bool:
        return bool(self.native.get("print_config"))

    def values(self) -> Values:
        """The megalm flags to run with. Native flags override translated ones, and remove their rivals."""
        values = {option.to: self[name] for name, option in self.program.options.items() if option.to}
        values |= self.program.translate(self)
        flags = flags_by_name(self.program.settings)
        displaced = {rival for name, value in self.native.items() if value for rival in flags[name].rivals}
        values = {name: value for name, value in values.items() if name not in displaced} | self.native
        if unused := [f"--{name}" for name in self.given if name not in self.used] + self.idle:
            self.notes.append(f"these flags change nothing here: {' '.join(unused)}")
        return {name: value for name, value in values.items() if value not in (None, ())}


def read(program: Program, words: Sequence[str]) -> Call:
    call = Call(program, {}, {})
    ours = flags_by_name(program.settings)
    switches = {name: Option(bool) for name, native in ours.items() if native.kind is bool}
    spellings = spellings_of(ours) | {_snake(name): f"--{name}" for name in program.options}
    refusals = Refusals(megatron.REPLACED)
    megatron_values = {}
    for typed, texts in _flags_with_values(words):
        if _snake(typed) == "local_rank":  # Launchers add this flag, and also set LOCAL_RANK.
            continue
        name, negated = _find_option(typed, program.options)
        own, turned_off = _find_option(typed, switches)
        native = ours.get(own or _snake(typed))
        if name and native and program.options[name].kind is bool and native.kind is not bool and texts:
            name = name if texts[0].lower() in BOOLEANS else None  # `--push-to-hub REPO` is megalm's flag.
        with refusals.collecting():
            if native and not name:
                call.native[native.name] = _value(typed, texts, native, turned_off)
            elif name := name or _expand_abbreviation(typed, program):
                option = program.options[name]
                spec = Flag(name, "", option.kind, option.choices, option.many, None, least=option.least)
                call.given[name] = _value(typed, texts, spec, negated)
            elif theirs := megatron.FLAGS.get(_snake(typed)):
                megatron_values[theirs.name] = _value(typed, texts, theirs, negated=False) or False
            else:
                refusals.add_unknown(typed, spellings)
    call.native, call.idle = megatron.translate(megatron_values, call.native, refusals)
    refusals.raise_any()
    return call


def _snake(name: str) -> str:
    return name.replace("-", "_")


def _flags_with_values(words: Sequence[str]) -> list[tuple[str, list[str]]]:
    groups: list[tuple[str, list[str]]] = []
    for word in words:
        if word.startswith("--"):
            typed, equals, value = word[2:].partition("=")
            groups.append((typed, [value] if equals else []))
        elif groups:
            groups[-1][1].append(word)
        else:
            raise UserError(f"{word!r} follows no flag. Put its flag before it.")
    return groups


def _find_option(typed: str, options: Mapping[str, Option]) -> tuple[str | None, bool]:
    """The name of the option that was typed, or None; and whether it was negated, as --no_x or --group.no_x."""
    names = {_snake(name): name for name in options}
    group, dot, last = _snake(typed).rpartition(".")
    if _snake(typed) in names:
        return names[_snake(typed)], False
    name = names.get(group + dot + last.removeprefix("no_"))
    return (name, True) if name and options[name].kind is bool else (None, False)


def _expand_abbreviation(typed: str, program: Program) -> str | None:
    plain = _snake(typed)
    if plain == "config":
        raise UserError(f"a YAML file takes the place of this command line. Use `megalm {program.command} --config`.")
    longer = [name for name in program.options if _snake(name).startswith(plain)]
    if program.abbreviations and len(longer) == 1:
        return longer[0]
    if program.abbreviations and longer:
        raise UserError(f"--{typed} is ambiguous. Use {' or '.join(f'--{name}' for name in longer)}.")
    return None


def _value(typed: str, texts: list[str], spec: Flag, negated: bool) -> Any:
    if spec.kind is bool and not texts:
        return not negated
    if negated or not texts or (len(texts) > 1 and not spec.many):
        wanted = "no value" if negated else "one or more values" if spec.many else "one value"
        raise UserError(f"--{typed} takes {wanted}" + (f", not {' '.join(texts)!r}." if texts else "."))
    value = spec.read(texts if spec.many else texts[0], shown_as=f"--{typed}")
    return None if value == "" else value  # A shell script passes "" for an unset variable.
