"""`megalm score`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from megalm.cli.arguments import parse
from megalm.config.selection import ScoreConfig
from megalm.launch.start import fail_together, launch

ABOUT = "Runs a reward model or rater over a corpus. After a kill, the same command goes on where it stopped."
REPLACED = {"load": "use --init-from.", "micro_batch_size": "use --micro-batch-tokens.", "window": "use --seq-length."}


def main(words: Sequence[str]) -> int:
    config = fail_together(parse, ScoreConfig, words, "score", ABOUT, REPLACED)
    from megalm.cli.training import launcher_world, placed  # After parsing, so that --help is quick.
    from megalm.tasks.score_job import prepare

    work = fail_together(prepare, config, launcher_world())
    job, devices = fail_together(placed, work.job)
    return launch(job.layout.world, devices, config.layout.distributed_timeout_minutes, _run, replace(work, job=job))


def _run(device: Any, work: Any) -> None:
    from megalm.tasks.score import score

    score(device, work)
