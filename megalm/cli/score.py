"""`megalm score`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from megalm.cli.arguments import parse
from megalm.config.flags import changed
from megalm.config.selection import ScoreConfig
from megalm.launch.start import launch, once

ABOUT = "Runs a reward model or rater over a corpus. After a kill, the same command goes on where it stopped."
REPLACED = {"load": "use --init-from.", "micro_batch_size": "use --micro-batch-tokens.", "window": "use --seq-length."}


def main(words: Sequence[str]) -> int:
    config = once(parse, ScoreConfig, words, "score", ABOUT, REPLACED)
    from megalm.cli.training import _devices, launcher_world  # After parsing, so that --help is quick.
    from megalm.tasks.score_job import prepare

    work = once(prepare, config, launcher_world())
    devices = once(_devices, work.job, False)
    bf16 = devices.bf16 and not (config.fp16 or config.fp32) if config.bf16 is None else config.bf16
    job = replace(work.job, settings=changed(work.job.settings, bf16=bf16), notices=tuple(devices.notices))
    return launch(job.layout.world, devices, config.layout.distributed_timeout_minutes, _run, replace(work, job=job))


def _run(device: Any, work: Any) -> None:
    from megalm.tasks.score import score

    score(device, work)
