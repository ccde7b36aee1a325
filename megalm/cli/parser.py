"""Reads a command line, and the YAML file that it names, into a command's settings."""

import argparse
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import MISSING
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from megalm import __version__
from megalm.config import megatron
from megalm.config.deepspeed import read_entries
from megalm.config.flags import Flag, build_settings, flag_name, flags_by_name, flags_of, with_padded_step
from megalm.config.refusals import Refusals, read_settings_file, spellings_of
from megalm.config.settings import Settings
from megalm.errors import UserError
from megalm.launch.environment import launcher_ranks
from megalm.limits import SETTINGS_FILE_BYTES

T = TypeVar("T")
Advice = Mapping[str, str]  # For flags that other trainers have, what to use here.
NO_ADVICE: Advice = {}
NEGATIVE_NUMBER = re.compile(r"^-\.?\d[\d_.]*([eE][-+]?\d+)?$")
NUMBER_FIRST = re.compile(r"[\d_.]+\s")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")

    def _get_values(self, action: argparse.Action, arg_strings: list[str]) -> Any:
        if action.option_strings and arg_strings == ["--"]:  # Python 3.11 would drop the value of `--stop=--`.
            return arg_strings if action.nargs else "--"
        return super()._get_values(action, arg_strings)


def parse(settings: type[T], words: Sequence[str], command: str, about: str, replaced: Advice = NO_ADVICE) -> T:
    return build_settings(settings, given_flags(settings, words, command, about, replaced))


def given_flags(
    settings: type,
    words: Sequence[str],
    command: str,
    about: str,
    replaced: Advice = NO_ADVICE,
    as_text: bool = False,
    with_unset: bool = False,
) -> dict[str, Any]:
    """The flags that the words and their --config file give. With `as_text`, the words' values stay as typed.

    With `with_unset`, the flags in --unset are among them, at their defaults.
    A training command also takes Megatron's flags, and names those that have no effect in one line.
    """
    ours = flags_by_name(settings)
    trains = issubclass(settings, Settings)
    names = megatron.FLAGS | ours if trains else ours
    refusals = Refusals(replaced)
    parser = _parser(settings, command, about, [flag for name, flag in names.items() if name not in ours])
    typed = _read_words(parser, words, names, refusals)
    unset = _unset_names(typed.pop("unset", ()), names, refusals)
    for name in unset:
        if name in typed:
            refusals.add(f"{flag_name(name)} is both given and in --unset. Drop one of them.")
    config = typed.pop("config", None)
    values = {} if config is None else _read_config(config, typed | dict.fromkeys(unset), names, refusals)
    values = {name: value for name, value in values.items() if name not in unset}
    displaced = {rival for name, text in typed.items() if text for rival in names[name].rivals}
    values = {name: value for name, value in values.items() if name not in displaced}
    for name, text in typed.items():
        with refusals.collecting():
            values[name] = text if as_text else names[name].read(text)
    theirs = {name: values.pop(name) for name in list(values) if name not in ours}
    values, idle = megatron.translate(theirs, values, refusals) if trains and not as_text else (values, [])
    if with_unset:
        values = {name: ours[name].default for name in unset if name in ours} | values
    if refusals and values.get("deepspeed_config"):
        with refusals.collecting():
            read_entries(values["deepspeed_config"])
    refusals.raise_any()
    if idle and not ((ranks := launcher_ranks()) and ranks.rank):
        print(f"note: these flags change nothing here: {' '.join(idle)}.", file=sys.stderr)
    return values


def run_settings(folder: Path, names: Mapping[str, Flag]) -> dict[str, Any]:
    """The flags in a run's config.yaml or else in its newest checkpoint. A checkpoint's folder gives its own."""
    from megalm.checkpoint.run_folder import peek
    from megalm.training.stored_config import CONFIG_FILE, checkpoint_settings, is_run_config

    refusals = Refusals({"*": "unknown"}, prefix=f"cannot take the settings of {folder}: ")
    if is_run_config(folder / CONFIG_FILE):
        values = _read_file(folder / CONFIG_FILE, names, refusals)
    elif source := peek(folder):
        values = {}
        for name, value in checkpoint_settings(source).items():
            if value in (None, ()):
                continue
            if name not in names:
                refusals.add_unknown(flag_name(name)[2:], {})
                continue
            with refusals.collecting():
                values[name] = names[name].read(value)
    else:
        raise UserError(f"{folder} holds no megalm run. Name a run's --save folder, or one of its checkpoints.")
    if refusals.flags_by_advice:
        raise UserError(
            f"{folder} is a run of another command: this one has no {refusals.flags_by_advice['unknown'][0]}. To start "
            f"from that run's weights, give --init-from {folder}."
        )
    refusals.raise_any()
    return {name: value for name, value in values.items() if value != names[name].default}


def _read_config(name: str, typed: Mapping[str, Any], names: Mapping[str, Flag], refusals: Refusals) -> dict[str, Any]:
    """The flags that --config gives: a YAML file's, or those that a run passes on to this command."""
    path = Path(with_padded_step(name)).expanduser()
    if not path.is_dir():
        return _read_file(path, names, refusals)
    if "save" not in names:
        raise UserError(f"--config {name} is a folder. Only training commands take a run's settings: name a YAML file.")
    from megalm.cli.branch import inherited_flags

    return inherited_flags(path, run_settings(path, names), typed, names)


def _unset_names(words: Sequence[str], names: Mapping[str, Flag], refusals: Refusals) -> list[str]:
    for word in words:
        if word.replace("-", "_") not in names:
            refusals.add_unknown(word, spellings_of(names), "--unset")
    return [flag.name for word in words if (flag := names.get(word.replace("-", "_")))]


def _read_words(parser: Parser, words: Sequence[str], names: Mapping[str, Flag], refusals: Refusals) -> dict[str, Any]:
    """The text of each known flag. An unknown flag is recorded, and skipped with its values."""
    # Megatron's flags are not listed in the help, and have no --no- form.
    listed = {name: flag for name, flag in names.items() if flag.group}
    negated = [f"no_{name}" for name, flag in listed.items() if flag.kind is bool]
    known = spellings_of([*names, *negated, "config", "unset", "version", "help", "local_rank"])
    kept = []
    skipping = False
    for word in words:
        if word.startswith("--") and len(word) > 2:
            typed, equals, value = word[2:].partition("=")
            name = typed.replace("-", "_")
            word = flag_name(name) + equals + value
            if skipping := name not in known:
                refusals.add_unknown(typed.replace("_", "-"), known)
        if not skipping:
            kept.append(word)
    if {"-h", "--help"} & set(kept):
        refusals.raise_any()
    try:
        given = vars(parser.parse_args(kept))
    except UserError:
        refusals.raise_any()  # The skipped words may have held a positional argument.
        raise
    given.pop("local_rank", None)  # Launchers add this flag, and also set LOCAL_RANK.
    return given


def _parser(settings: type, command: str, about: str, unlisted: Iterable[Flag]) -> Parser:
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
    config_help = "YAML with the flags' names as keys or, for training, a run's folder; flags override it"
    parser.add_argument("--config", metavar="FILE", help=config_help)
    unset_help = "return these keys of --config to their defaults"
    parser.add_argument("--unset", metavar="KEY", nargs="+", action="extend", help=unset_help)
    parser.add_argument("--version", action="version", version=f"megalm {__version__}", help=argparse.SUPPRESS)
    parser.add_argument("--local-rank", help=argparse.SUPPRESS)
    groups = {title: parser.add_argument_group(title) for title in dict.fromkeys(flag.group for flag in flags)}
    for flag in flags:
        shown = "" if flag.default in (MISSING, None, ()) or flag.default is False else f" (default: {flag.default})"
        options: dict[str, Any] = {"help": (flag.help + shown).replace("%", "%%"), "nargs": "+" if flag.many else None}
        if flag.positional:
            options |= {} if flag.default is MISSING else {"nargs": "*"}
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
    for flag in unlisted:
        if flag.kind is bool:
            parser.add_argument(flag_name(flag.name), action="store_true", help=argparse.SUPPRESS)
        else:
            parser.add_argument(flag_name(flag.name), nargs="*" if flag.many else None, help=argparse.SUPPRESS)
    return parser


def _read_file(path: Path, names: Mapping[str, Flag], refusals: Refusals) -> dict[str, Any]:
    import yaml

    values = {}
    known = spellings_of(names)
    size = 0
    for name, line, node in _entries(path):
        place = f"{path}, line {line}"
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        size += sum(1 + len(item.value) for item in items)
        if size > SETTINGS_FILE_BYTES:
            raise UserError(f"{place}: aliases expand this file beyond {SETTINGS_FILE_BYTES:,} characters.")
        flag = names.get(name.replace("-", "_"))
        if node.tag.endswith(":null") and flag:
            continue
        if flag is None:
            refusals.add_unknown(name.replace("_", "-"), known, place)
        elif not all(isinstance(item, yaml.ScalarNode) for item in items):
            refusals.add(f"{flag_name(name)} takes {'a list of values' if flag.many else 'one value'}.", place)
        else:
            entry = [item.value for item in items] if isinstance(node, yaml.SequenceNode) else node.value
            if flag.many and isinstance(entry, str) and NUMBER_FIRST.match(entry):
                entry = entry.split()  # Split the value as on a command line: `32 32 1000`, or `0.7 web 0.3 code`.
            with refusals.collecting(place):
                values[flag.name] = flag.read(entry)
    return values


def _entries(path: Path) -> Iterator[tuple[str, int, Any]]:
    """Each key of the YAML file, with its line and its value's node."""
    import yaml

    try:
        # Nodes keep every scalar as it was typed: YAML 1.1 would read 1e-4 as text and 010 as eight.
        document = yaml.compose(read_settings_file(path, "--config"), yaml.SafeLoader)
    except yaml.YAMLError as error:
        raise UserError(f"--config {path} is not valid YAML: {' '.join(str(error).split())}") from None
    except RecursionError:
        raise UserError(f"--config {path} is nested too deeply. Use lines of the form `flag-name: value`.") from None
    pairs = document.value if isinstance(document, yaml.MappingNode) else []
    keys_are_text = all(isinstance(key, yaml.ScalarNode) for key, _ in pairs)
    if not (isinstance(document, yaml.MappingNode | None) and keys_are_text):
        raise UserError(f"--config {path} must hold lines of the form `flag-name: value`.")
    for key, node in pairs:
        yield key.value.lstrip("-"), key.start_mark.line + 1, node
