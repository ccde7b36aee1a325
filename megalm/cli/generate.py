"""`megalm generate`."""

from collections.abc import Sequence
from typing import Any

from megalm.cli.parser import parse
from megalm.launch.start import fail_together, launch
from megalm.tasks.generate.config import GenerateSettings

ABOUT = "Continues a prompt, a chat, or each row of a file."
REPLACED = {
    "load": "use --init-from.",
    "max_length": "use --max-new-tokens.",
    "do_sample": "it samples unless --greedy.",
}


def main(words: Sequence[str]) -> int:
    settings = fail_together(parse, GenerateSettings, words, "generate", ABOUT, REPLACED)
    from megalm.cli.train import (
        launcher_world,  # After parsing, so that --help is quick.
        placed,
    )
    from megalm.tasks.generate.data import prepare

    job, request = fail_together(prepare, settings, launcher_world())
    job, devices = fail_together(placed, job)
    return launch(job.layout.world, devices, settings.placement.distributed_timeout_minutes, _run, job, request)


def _run(*arguments: Any) -> None:
    from megalm.tasks.generate.task import run

    run(*arguments)
