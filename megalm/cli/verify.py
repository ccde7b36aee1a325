"""`megalm verify`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from megalm.cli.parser import parse
from megalm.cli.pretrain import DEMO, is_demo
from megalm.config.megatron import REPLACED
from megalm.launch.start import fail_together, launch
from megalm.verify.trial import VerifySettings

if TYPE_CHECKING:
    from megalm.verify.trial import Trial

ABOUT = (
    "Runs a few steps on a layout and in one process with plain torch operations, and compares the loss, the gradient "
    "norm and every gradient and update. It takes pretrain's flags, needs no data, and exits with 0 only if they agree."
)


def main(words: Sequence[str]) -> int:
    settings = fail_together(_parse, words)
    from megalm.cli.train import (
        launcher_world,  # After parsing, so that --help is quick.
        placed,
        print_config,
    )
    from megalm.verify.trial import prepare_trial

    demo = is_demo(settings, words)
    if demo:
        settings = fail_together(_parse, [*DEMO.split(), *words])
    trial = fail_together(prepare_trial, settings, launcher_world())
    job, run = trial.job, settings.run
    if run.print_config:
        from megalm.tasks.pretrain.data import outline
        from megalm.training.start import find_start

        return print_config(fail_together(lambda: outline(settings, find_start(settings), launcher_world())))
    job = replace(job, notices=(*["note: no model was given, so this checks the demo's."] * demo, *job.notices))
    job, devices = fail_together(placed, job, demo)
    return launch(job.layout.world, devices, settings.layout.distributed_timeout_minutes, _run, replace(trial, job=job))


def _parse(words: Sequence[str]) -> VerifySettings:
    return parse(VerifySettings, words, "verify", ABOUT, REPLACED)


def _run(device: Any, trial: "Trial") -> None:
    from megalm.verify.compare import compare

    compare(device, trial)
