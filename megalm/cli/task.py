"""The command of any task: parses the flags of its folder's config.py, and hands them to cli/train.py."""

from collections.abc import Sequence
from dataclasses import field, make_dataclass
from importlib import import_module
from typing import Any

from megalm.cli.parser import given_flags, parse
from megalm.config import megatron
from megalm.config.flags import build_settings, flag_values, shortened
from megalm.config.settings import Settings
from megalm.errors import UserError
from megalm.launch.start import fail_together
from megalm.tasks.finetune.config import FinetuneSettings
from megalm.tasks.pretrain.config import PretrainSettings
from megalm.tasks.pretrain.demo import DEMO_FLAGS, DEMO_NOTICE, DEMO_STEPS, is_demo, with_demo_data


def training_flags(name: str, package: str, words: Sequence[str], as_text: bool = False) -> dict[str, Any]:
    config = import_module(f"{package}.config")
    return given_flags(config.SETTINGS, words, name, config.ABOUT, megatron.REPLACED, as_text, with_unset=not as_text)


def training_settings(name: str, package: str, words: Sequence[str]) -> tuple[Settings, bool]:
    """Parses a training command's flags. Also returns whether they select pretraining's demo."""
    return _settings_from(package, training_flags(name, package, words), words)


def _settings_from(package: str, given: dict[str, Any], words: Sequence[str]) -> tuple[Settings, bool]:
    if given.get("save") or given.get("load"):
        from megalm.cli.branch import with_kept_split

        given = with_kept_split(given)
    settings: Settings = build_settings(import_module(f"{package}.config").SETTINGS, given)
    if not (isinstance(settings, PretrainSettings) and is_demo(settings, words)):
        return settings, False
    length = {} if settings.training.train_samples or settings.budget.train_tokens else {"train_iters": DEMO_STEPS}
    return build_settings(type(settings), DEMO_FLAGS | length | given), True


def split_task(command: str, words: Sequence[str], tasks: Sequence[str]) -> tuple[str, Sequence[str]]:
    """For `plan` and `verify`: the training command that the words start with, if any, and the other words."""
    if not words or words[0].startswith("-"):
        return "pretrain", words
    if words[0] not in tasks:
        raise UserError(f"`megalm {command}` does not cover {shortened(words[0])!r}. Use one of {', '.join(tasks)}.")
    return words[0], words[1:]


def with_group(settings: type, group: type) -> type:
    """A command's settings with one more group of flags, for parsing."""
    added = ("added", group, field(default_factory=group))
    return make_dataclass(settings.__name__, [added], bases=(settings,), frozen=True)


def train_command(name: str, package: str, words: Sequence[str]) -> int:
    given = fail_together(training_flags, name, package, words)
    settings, demo = fail_together(_settings_from, package, given, words)
    from megalm.cli import train  # Imported after parsing, so that --help is quick.
    from megalm.cli.branch import resume_warnings

    recipe, world = import_module(f"{package}.data").RECIPE, train.launcher_world()
    if settings.training.print_config:
        return train.print_config(recipe, settings)
    if isinstance(settings, FinetuneSettings) and settings.data.preview:
        return train.print_lines(fail_together(recipe.preview, settings, world))
    if demo and isinstance(settings, PretrainSettings):
        with with_demo_data(settings) as settings:
            run = fail_together(recipe.prepare, settings, world)
            warnings = resume_warnings(run, {*given, *DEMO_FLAGS, "data_path", "eod_token"})
            return train.start(run.with_notices(DEMO_NOTICE, *warnings), recipe.task, demo=True)
    run = fail_together(recipe.prepare, settings, world)
    if isinstance(settings, FinetuneSettings) and "lr" not in given:
        run = run.with_notices(*recipe.default_lr_warnings(run))
    return train.start(run.with_notices(*resume_warnings(run, given)), recipe.task)


def inference_command(name: str, package: str, words: Sequence[str]) -> int:
    """The folder's data.py has `prepare(settings, world)`, which gives a Run, and its task.py `main(device, run)`."""
    config = import_module(f"{package}.config")
    settings = fail_together(parse, config.SETTINGS, words, name, config.ABOUT, config.REPLACED)
    from megalm.cli import train

    run = fail_together(import_module(f"{package}.data").prepare, settings, train.launcher_world())
    return train.launch_run(run, f"{package}.task:main", flags=flag_values(settings))
