"""`megalm generate`."""

from collections.abc import Sequence
from typing import Any

from megalm.cli.arguments import parse
from megalm.config.generation import GenerateSettings
from megalm.launch.start import fail_together, launch

ABOUT = "Continues a prompt, a chat, or each row of a file."
REPLACED = {
    "load": "use --init-from.",
    "max_length": "use --max-new-tokens.",
    "do_sample": "it samples unless --greedy.",
}


def main(words: Sequence[str]) -> int:
    settings = fail_together(parse, GenerateSettings, words, "generate", ABOUT, REPLACED)
    from megalm.cli.training import launcher_world, placed  # After parsing, so that --help is quick.
    from megalm.tasks.generation_job import prepare

    job, request = fail_together(prepare, settings, launcher_world())
    job, devices = fail_together(placed, job)
    return launch(job.layout.world, devices, settings.placement.distributed_timeout_minutes, _run, job, request)


def _run(*arguments: Any) -> None:
    from megalm.tasks.generation import run

    run(*arguments)
