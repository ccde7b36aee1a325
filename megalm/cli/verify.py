"""`megalm verify`."""

from collections.abc import Sequence

from megalm.cli.parser import given_flags
from megalm.config.flags import build_settings
from megalm.config.megatron import REPLACED
from megalm.launch.start import fail_together
from megalm.tasks.pretrain.demo import DEMO_FLAGS, is_demo
from megalm.verify.trial import VerifySettings, prepare_trial

ABOUT = (
    "Runs a few steps on a layout and in one process with plain torch operations, and compares the loss, the gradient "
    "norm and every gradient and update. It takes pretrain's flags, needs no data, and exits with 0 only if they agree."
)


def main(words: Sequence[str]) -> int:
    settings, demo = fail_together(_settings, words)
    from megalm.cli import train  # Imported after parsing, so that --help is quick.
    from megalm.tasks.pretrain.data import RECIPE

    run = fail_together(prepare_trial, settings, train.launcher_world())
    if settings.training.print_config:
        return train.print_config(RECIPE, settings)
    if demo:
        run = run.with_notices("note: no model was given, so this checks the demo's.")
    return train.launch_run(run, "megalm.verify.compare:compare", demo)


def _settings(words: Sequence[str]) -> tuple[VerifySettings, bool]:
    given = given_flags(VerifySettings, words, "verify", ABOUT, REPLACED)
    demo = is_demo(build_settings(VerifySettings, given), words)
    return build_settings(VerifySettings, DEMO_FLAGS | given if demo else given), demo
