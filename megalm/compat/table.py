"""Reads another trainer's command line, in which megalm's own flags may also appear."""

import difflib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from megalm.config.flags import BOOLEANS, Flag, flag, flag_name, flags_of
from megalm.config.megatron import REPLACED
from megalm.errors import UserError

Values = dict[str, Any]  # By the name of a megalm flag. None leaves the flag at its default.


@dataclass(frozen=True)
class Option:
    """One of upstream's flags. One with no `to`, which the translation does not read either, changes nothing."""

    kind: type = str
    default: Any = None
    to: str | None = None  # The megalm flag that takes its value as it is.
    many: bool = False
    least: float | None = None
    choices: tuple[str, ...] = ()


@dataclass(frozen=True)
class Program:
    name: str
    about: str
    command: str  # The megalm command that it runs.
    settings: type
    options: Mapping[str, Option]
    translate: Callable[["Call"], Values]  # Whatever takes more than a new name.
    abbreviations: bool = False


@dataclass
class Call:
    """One command line. `call[name]` is the value of an upstream flag."""

    program: Program
    given: dict[str, Any]
    native: Values
    notes: list[str] = field(default_factory=list)
    used: set[str] = field(default_factory=set)

    def __getitem__(self, name: str) -> Any:
        self.used.add(name)
        option = self.program.options[name]
        return self.native[option.to] if option.to in self.native else self.given.get(name, option.default)

    def first(self, *names: str) -> Any:
        """Of flags that are several spellings of one setting. The last has the default."""
        return self[next((name for name in names if name in self.given), names[-1])]

    @property
    def printing(self) -> bool:
        return bool(self.native.get("print_config"))

    def values(self) -> Values:
        """megalm's own flags win, also over the other ways to say the same thing."""
        values = {option.to: self[name] for name, option in self.program.options.items() if option.to}
        values |= self.program.translate(self)
        flags = native_flags(self.program.settings)
        displaced = {rival for name, value in self.native.items() if value for rival in flags[name].rivals}
        values = {name: value for name, value in values.items() if name not in displaced} | self.native
        if idle := [f"--{name}" for name in self.given if name not in self.used]:
            self.notes.append(f"these flags change nothing here: {' '.join(idle)}")
        return {name: value for name, value in values.items() if value not in (None, ())}


def read(program: Program, words: Sequence[str]) -> Call:
    call, ours = Call(program, {}, {}), native_flags(program.settings)
    switches = {name: Option(bool) for name, native in ours.items() if native.kind is bool}
    for typed, texts in _grouped(words):
        if _plain(typed) == "local_rank":  # Added by launchers, which also set LOCAL_RANK.
            continue
        name, negated = _exact(typed, program.options)
        own, turned_off = _exact(typed, switches)
        native = ours.get(own or _plain(typed))
        if name and native and program.options[name].kind is bool and native.kind is not bool and texts:
            name = name if texts[0].lower() in BOOLEANS else None  # As in megalm's --push-to-hub REPO.
        if name:
            call.given[name] = _value(typed, texts, _flag_for(name, program.options[name]), negated)
        elif native:
            call.native[native.name] = _value(typed, texts, native, turned_off)
        else:
            name = _abbreviated(typed, program, ours)
            call.given[name] = _value(typed, texts, _flag_for(name, program.options[name]), False)
    return call


def native_flags(settings: type) -> dict[str, Flag]:
    return {_plain(name.lstrip("-")): one for one in flags_of(settings) for name in (one.name, *one.aliases)}


def words_of(values: Values) -> list[str]:
    """As megalm's own command line."""
    words: list[str] = []
    for name, value in values.items():
        if isinstance(value, bool):
            words.append(flag_name(name if value else f"no_{name}"))
        else:
            words += [flag_name(name), *map(str, value)] if isinstance(value, tuple) else [f"{flag_name(name)}={value}"]
    return words


def _plain(name: str) -> str:
    return name.replace("-", "_")


def _grouped(words: Sequence[str]) -> list[tuple[str, list[str]]]:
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


def _exact(typed: str, options: Mapping[str, Option]) -> tuple[str | None, bool]:
    """The option, and whether it is a switch in its negated form: --no_x, or --group.no_x."""
    names = {_plain(name): name for name in options}
    group, dot, last = _plain(typed).rpartition(".")
    if _plain(typed) in names:
        return names[_plain(typed)], False
    name = names.get(group + dot + last.removeprefix("no_"))
    return (name, True) if name and options[name].kind is bool else (None, False)


def _abbreviated(typed: str, program: Program, ours: Mapping[str, Flag]) -> str:
    plain = _plain(typed)
    if plain == "config":
        raise UserError(f"a YAML file takes the place of this command line. Use `megalm {program.command} --config`.")
    longer = [name for name in program.options if _plain(name).startswith(plain)]
    if program.abbreviations and len(longer) == 1:
        return longer[0]
    if program.abbreviations and longer:
        raise UserError(f"--{typed} is ambiguous. Use {' or '.join(f'--{name}' for name in longer)}.")
    if plain in REPLACED:
        raise UserError(f"--{typed} is not a flag of megalm: {REPLACED[plain]}")
    spellings = {name: flag_name(name) for name in ours} | {_plain(name): f"--{name}" for name in program.options}
    close = difflib.get_close_matches(plain, spellings, 1)
    raise UserError(f"unknown flag --{typed}." + (f" Did you mean {spellings[close[0]]}?" if close else " See --help."))


def _flag_for(name: str, option: Option) -> Flag:
    plain = Flag(name, "", option.kind, option.choices, option.many, option.default, **flag().metadata)
    return replace(plain, least=option.least)


def _value(typed: str, texts: list[str], kind: Flag, negated: bool) -> Any:
    if kind.kind is bool and not texts:
        return not negated
    if negated or not texts or (len(texts) > 1 and not kind.many):
        wanted = "no value" if negated else "one or more values" if kind.many else "one value"
        raise UserError(f"--{typed} takes {wanted}" + (f", not {' '.join(texts)!r}." if texts else "."))
    try:
        value = kind.read(texts if kind.many else texts[0])
    except UserError as error:
        raise UserError(str(error).replace(flag_name(kind.name), f"--{typed}", 1)) from None
    return None if value == "" else value  # A script's unset variable.
