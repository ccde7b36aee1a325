"""Reads a command line, and the YAML file that it names, into a command's settings."""

import argparse
import difflib
import re
from collections.abc import Mapping, Sequence
from dataclasses import MISSING
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from megalm.config.flags import Flag, build_settings, flag_name, flag_values, flags_by_name, flags_of
from megalm.errors import UserError

T = TypeVar("T")
Advice = Mapping[str, str]  # For flags that other trainers have, what to use here.
NO_ADVICE: Advice = {}
NEGATIVE_NUMBER = re.compile(r"^-\.?\d[\d_.]*([eE][-+]?\d+)?$")
NUMBER_FIRST = re.compile(r"[\d_.]+\s")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def parse(settings: type[T], words: Sequence[str], command: str, about: str, replaced: Advice = NO_ADVICE) -> T:
    return build_settings(settings, given_flags(settings, words, command, about, replaced))


def given_flags(
    settings: type, words: Sequence[str], command: str, about: str, replaced: Advice = NO_ADVICE, as_text: bool = False
) -> dict[str, Any]:
    """The flags that the words and their --config file give. With `as_text`, the words' values stay as typed."""
    names = flags_by_name(settings)
    negated = [f"no_{name}" for name, flag in names.items() if flag.kind is bool]
    known = {*names, *negated, "config", "help", "local_rank"}
    cleaned = []
    for word in words:
        if word.startswith("--") and len(word) > 2:
            typed, equals, value = word[2:].partition("=")
            name = typed.replace("-", "_")
            if name not in known:
                raise UserError(_unknown(name, known, replaced))
            word = flag_name(name) + equals + value
        cleaned.append(word)
    given = vars(_parser(settings, command, about).parse_args(cleaned))
    given.pop("local_rank", None)  # Added by launchers, which also set LOCAL_RANK.
    values = _read_file(Path(given.pop("config")), names, replaced) if "config" in given else {}
    displaced = {rival for name, text in given.items() if text for rival in names[name].rivals}
    values = {name: value for name, value in values.items() if name not in displaced}
    return values | (given if as_text else {name: names[name].read(text) for name, text in given.items()})


def as_yaml(settings: object) -> str:
    """The settings in the form that --config takes."""
    import yaml

    values = {flag_name(name)[2:]: value for name, value in flag_values(settings).items() if value not in (None, ())}
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def _unknown(name: str, known: set[str], replaced: Advice) -> str:
    if name in replaced:
        return f"{flag_name(name)} is not a flag of megalm: {replaced[name]}"
    close = sorted(other for other in known if other.startswith(name))[:3] or difflib.get_close_matches(name, known, 1)
    hint = f" Did you mean {' or '.join(map(flag_name, close))}?" if close else ""
    return f"unknown flag {flag_name(name)}.{hint}"


def _parser(settings: type, command: str, about: str) -> Parser:
    flags = list(flags_of(settings))
    usage = "".join(f" {flag.name.upper()}{'...' if flag.many else ''}" for flag in flags if flag.positional)
    parser = Parser(
        prog=f"megalm {command}",
        usage=f"%(prog)s{usage} [FLAGS]",
        description=about,
        epilog="Hyphens and underscores are the same, every switch has a --no- form, and the last repeat wins.",
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    parser._negative_number_matcher = NEGATIVE_NUMBER  # argparse's own pattern takes -1e-4 for a flag.
    parser.add_argument("--config", metavar="FILE", help="YAML with the flags' names as keys; flags override it")
    parser.add_argument("--local-rank", help=argparse.SUPPRESS)
    groups = {title: parser.add_argument_group(title) for title in dict.fromkeys(flag.group for flag in flags)}
    for flag in flags:
        shown = "" if flag.default in (MISSING, None, ()) or flag.default is False else f" (default: {flag.default})"
        options: dict[str, Any] = {"help": (flag.help + shown).replace("%", "%%"), "nargs": "+" if flag.many else None}
        if flag.positional:
            groups[flag.group].add_argument(flag.name, metavar=flag.name.upper(), **options)
            continue
        spellings = [flag_name(name.lstrip("-")) for name in (flag.name, *flag.aliases)]
        if flag.kind is bool:
            groups[flag.group].add_argument(*spellings, dest=flag.name, action="store_true", help=options["help"])
            negated = [f"--no-{spelling[2:]}" for spelling in spellings]
            parser.add_argument(*negated, dest=flag.name, action="store_false", help=argparse.SUPPRESS)
            continue
        choices = "{" + ",".join(map(str, flag.choices)) + "}"
        metavar = choices if flag.choices else {int: "N", float: "X", str: "TEXT"}[flag.kind]
        groups[flag.group].add_argument(*spellings, dest=flag.name, metavar=metavar, **options)
    return parser


def _read_file(path: Path, names: Mapping[str, Flag], replaced: Advice) -> dict[str, Any]:
    import yaml

    try:
        # Nodes keep every scalar as it was typed: YAML 1.1 would read 1e-4 as text and 010 as eight.
        document = yaml.compose(path.read_bytes(), yaml.SafeLoader)
    except OSError as error:
        raise UserError(f"cannot read --config {path}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise UserError(f"--config {path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(document, yaml.MappingNode | None):
        raise UserError(f"--config {path} must hold lines of the form `flag-name: value`.")
    values = {}
    for key, node in document.value if document else ():
        name = str(key.value).lstrip("-").replace("-", "_")
        try:
            if name not in names:
                raise UserError(_unknown(name, set(names), replaced))
            flag, items = names[name], node.value if isinstance(node, yaml.SequenceNode) else [node]
            if not all(isinstance(item, yaml.ScalarNode) for item in items):
                raise UserError(f"{flag_name(name)} takes {'a list of values' if flag.many else 'one value'}.")
            entry = [item.value for item in items] if isinstance(node, yaml.SequenceNode) else node.value
            if flag.many and isinstance(entry, str) and NUMBER_FIRST.match(entry):
                entry = entry.split()  # As on a command line: `32 32 1000`, or `0.7 web 0.3 code`.
            if not node.tag.endswith(":null"):
                values[flag.name] = flag.read(entry)
        except UserError as error:
            raise UserError(f"{path}, line {key.start_mark.line + 1}: {error}") from None
    return values
