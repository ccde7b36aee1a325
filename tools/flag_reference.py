"""Writes docs/flags.md from the settings that each command parses: `python tools/flag_reference.py`."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import MISSING
from pathlib import Path
from pkgutil import resolve_name

from megalm.cli.export import ExportFlags
from megalm.cli.main import COMMANDS
from megalm.config.flags import Flag, flag_name, flags_of
from megalm.plan.config import PlanSettings
from megalm.verify.trial import VerifySettings

PAGE = Path(__file__).resolve().parents[1] / "docs" / "flags.md"
OPENING = """# Flags

<!-- Written by tools/flag_reference.py. Edit a flag where it is declared, and run that again. -->

`megalm COMMAND --help` prints the same. Except in `submit`'s own options and in `requeue`:

- Hyphens and underscores are the same, every switch has a `--no-` form, and the last repeat wins.
- Abbreviations and unknown flags are errors.
- `--config FILE` reads YAML with the flags' names as keys, or for training [a run's settings](branching.md). Flags
  override it, and `--unset KEY ...` returns its keys to their defaults.
"""
NOTED_DEFAULT = re.compile(r"\s*\(default: ([^()]*)\)$")
PLACEHOLDERS = {int: "N", float: "X", str: "TEXT"}
RAW_SETTINGS = {"plan": PlanSettings, "verify": VerifySettings, "export": ExportFlags}


def grammar(name: str) -> tuple[type | None, str]:
    """The command's settings and description; or None and its usage, if it has a parser of its own."""
    target, _, kind = COMMANDS[name]
    if kind == "plain":
        function = resolve_name(target)
        settings, *_ = function.__annotations__.values()
        return settings, function.__doc__
    module = resolve_name(target if kind == "raw" else f"{target}.config")
    if hasattr(module, "USAGE"):
        return None, module.USAGE
    return RAW_SETTINGS.get(name) or module.SETTINGS, module.ABOUT


def reference() -> str:
    grammars = {command: grammar(command) for command in COMMANDS}
    takers: dict[Flag, list[str]] = defaultdict(list)
    for command, (settings, _) in grammars.items():
        for flag in flags_of(settings) if settings else ():
            takers[flag].append(command)
    shared = {flag: commands for flag, commands in takers.items() if len(commands) > 1}
    parts = [OPENING, "| Command | Does |\n|---|---|"]
    parts[-1] += "".join(f"\n| {_link(f'megalm {name}')} | {each.summary} |" for name, each in COMMANDS.items())
    for command, (settings, about) in grammars.items():
        parts.append(f"## megalm {command}")
        if settings is None:
            parts.append(f"```text\n{about}\n```")
            continue
        flags = list(flags_of(settings))
        groups = dict.fromkeys(flag.group for flag in flags if flag in shared)
        parts.append(_escaped(about))
        if groups:
            parts.append(f"Shared flags: {'; '.join(map(_link, groups))}.")
        if own := [flag for flag in flags if flag not in shared]:
            parts.append(_table(own))
    return "\n\n".join(part.strip() for part in [*parts, "## Shared flags", *_shared(shared)]) + "\n"


def _shared(takers: dict[Flag, list[str]]) -> Iterator[str]:
    groups: dict[str, dict[tuple[str, ...], list[Flag]]] = defaultdict(lambda: defaultdict(list))
    for flag, commands in takers.items():
        groups[flag.group][tuple(commands)].append(flag)
    for title, tables in groups.items():
        yield f"### {title}"
        for names, flags in tables.items():
            yield f"For {', '.join(f'`{name}`' for name in names)}:"
            yield _table(flags)


def _table(flags: Iterable[Flag]) -> str:
    return "\n".join(["| Flag | Default | Meaning |", "|---|---|---|", *map(_row, flags)])


def _row(flag: Flag) -> str:
    value = "{" + ",".join(map(str, flag.choices)) + "}" if flag.choices else PLACEHOLDERS.get(flag.kind, "")
    form = flag.name.upper() if flag.positional else f"{flag_name(flag.name)} {value}".strip()
    names = ", ".join(
        [f"`{form}{'...' * flag.many}`", *(f"`{flag_name(alias.lstrip('-'))}`" for alias in flag.aliases)]
    )
    meaning, default = flag.help, _default(flag)
    if not default and (noted := NOTED_DEFAULT.search(meaning)):
        meaning, default = meaning[: noted.start()], noted[1]
    return f"| {names} | {_escaped(default)} | {_escaped(meaning)} |"


def _default(flag: Flag) -> str:
    if flag.default is MISSING:
        return "required"
    if isinstance(flag.default, bool):
        return "on" if flag.default else "off"
    if isinstance(flag.default, tuple):
        return " ".join(map(str, flag.default))
    return "" if flag.default is None else f"{flag.default:g}" if flag.kind is float else str(flag.default)


def _escaped(text: str) -> str:
    """Outside backticks, Markdown would read these as its own."""
    parts = text.split("`")
    parts[::2] = [re.sub(r"([*<\[~])", r"\\\1", part) for part in parts[::2]]
    return "`".join(parts).replace("|", r"\|")


def _link(title: str) -> str:
    anchor = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
    return f"[{title}](#{anchor})"


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
