"""`megalm verify`."""

from collections.abc import Sequence
from importlib import import_module

from megalm.cli.main import COMMANDS
from megalm.cli.parser import given_flags
from megalm.cli.task import split_task, with_group
from megalm.config.flags import build_settings
from megalm.config.megatron import REPLACED
from megalm.launch.start import fail_together
from megalm.tasks.pretrain.demo import DEMO_FLAGS, is_demo
from megalm.verify.trial import VerifyFlags, VerifySettings, prepare_trial

ABOUT = (
    "Runs a few steps on a layout and in one process with plain torch operations, and compares the loss, the gradient "
    "norm and every gradient and update. It takes pretrain's flags; `megalm verify sft` and `megalm verify dpo` take "
    "those commands' flags. It needs no data, and exits with 0 only if the two agree."
)
ENTRY = "megalm.verify.compare:compare"


def main(words: Sequence[str]) -> int:
    task, words = fail_together(split_task, "verify", words, ("pretrain", "sft", "dpo"))
    if task != "pretrain":
        return _verify_on_rows(task, words)
    settings, demo = fail_together(_settings, words)
    from megalm.cli import train  # Imported after parsing, so that --help is quick.
    from megalm.tasks.pretrain.data import RECIPE

    run = fail_together(prepare_trial, settings, train.launcher_world())
    if settings.training.print_config:
        return train.print_config(RECIPE, settings)
    if demo:
        run = run.with_notices("note: no model was given, so this checks the demo's.")
    return train.launch_run(run, ENTRY, demo)


def _verify_on_rows(task: str, words: Sequence[str]) -> int:
    package = COMMANDS[task].module
    kind = import_module(f"{package}.config").SETTINGS
    given = fail_together(given_flags, with_group(kind, VerifyFlags), words, f"verify {task}", ABOUT, REPLACED)
    settings = fail_together(build_settings, kind, given)
    from megalm.cli import train
    from megalm.verify.rows import prepare_row_trial

    recipe = import_module(f"{package}.data").RECIPE
    if settings.training.print_config:
        return train.print_config(recipe, settings)
    run = fail_together(prepare_row_trial, recipe, settings, build_settings(VerifyFlags, given), train.launcher_world())
    return train.launch_run(run, ENTRY)


def _settings(words: Sequence[str]) -> tuple[VerifySettings, bool]:
    given = given_flags(VerifySettings, words, "verify", ABOUT, REPLACED)
    demo = is_demo(build_settings(VerifySettings, given), words)
    return build_settings(VerifySettings, DEMO_FLAGS | given if demo else given), demo
