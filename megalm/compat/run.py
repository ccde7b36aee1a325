"""Runs the megalm command that another trainer's command line stands for."""

import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from megalm.cli import main as cli
from megalm.cli.arguments import as_yaml, parse
from megalm.compat.table import Call, Program, Values, read, words_of
from megalm.config.deepspeed import apply_deepspeed_config
from megalm.config.flags import flag_name, with_flags_set
from megalm.errors import UserError
from megalm.launch.environment import launcher_ranks
from megalm.launch.start import begin, fail_together

MODELS = ("init_from", "model_config", "reward_model")


def run(program: Program) -> NoReturn:
    if not {word.replace("_", "-") for word in sys.argv[1:]} & {"-h", "--help", "--print-config"}:
        begin()
    sys.exit(main(program, sys.argv[1:]))


def main(program: Program, words: Sequence[str]) -> int:
    if {"-h", "--help"} & set(words):
        print(_help(program))
        return 0
    try:
        call, values = fail_together(translate, program, words)
        ranks = launcher_ranks()
        first = ranks is None or ranks.rank == 0
        for note in call.notes if first else ():
            print(*(f"{'# ' * call.printing}{line}" for line in f"note: {note}.".splitlines()), sep="\n", flush=True)
        if call.printing and not all(os.path.exists(values[name]) for name in MODELS if name in values):
            # The model would have to be downloaded, or is an earlier stage's that has yet to run.
            settings = fail_together(settings_of, call, values)
            print(as_yaml(with_flags_set(settings, print_config=None)) * first, end="")
            return 0
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    return cli.main([program.command, *words_of(values)])


def translate(program: Program, words: Sequence[str]) -> tuple[Call, Values]:
    call = read(program, words)
    return call, call.values()


def settings_of(call: Call, values: Values) -> Any:
    """The settings as far as they can be told without the model."""
    settings: Any = parse(call.program.settings, words_of(values), call.program.command, "")
    layout, ranks = settings.layout, launcher_ranks()
    dp = layout.dp or (max(1, ranks.world // (layout.tp * layout.pp * layout.cp)) if ranks else 1)
    return apply_deepspeed_config(settings, dp)


def _help(program: Program) -> str:
    lines = [f"usage: python -m megalm.compat.{program.name} [FLAGS]", "", program.about, ""]
    for name, option in program.options.items():
        value = "" if option.kind is bool else " " + ("|".join(option.choices) or option.kind.__name__.upper())
        default = "" if option.default in (None, False, ()) else f" (default: {option.default})"
        ours = f" = {flag_name(option.to)}" if option.to and flag_name(option.to) != f"--{name}" else ""
        lines.append(f"  --{name}{value}{'...' * option.many}{ours}{default}")
    closing = f"The flags of `megalm {program.command}` may follow. --print-config gives the run in those flags."
    return "\n".join([*lines, "", closing])
