"""`megalm score`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from megalm.cli.parser import parse
from megalm.launch.start import fail_together, launch
from megalm.tasks.score.config import ScoreConfig

ABOUT = "Runs a reward model or rater over a corpus. After a kill, the same command goes on where it stopped."
REPLACED = {"load": "use --init-from.", "micro_batch_size": "use --micro-batch-tokens.", "window": "use --seq-length."}


def main(words: Sequence[str]) -> int:
    config = fail_together(parse, ScoreConfig, words, "score", ABOUT, REPLACED)
    from megalm.cli.train import (
        launcher_world,  # After parsing, so that --help is quick.
        placed,
    )
    from megalm.tasks.score.data import prepare

    work = fail_together(prepare, config, launcher_world())
    job, devices = fail_together(placed, work.job)
    return launch(job.layout.world, devices, config.layout.distributed_timeout_minutes, _run, replace(work, job=job))


def _run(device: Any, work: Any) -> None:
    from megalm.tasks.score.task import score

    score(device, work)
