"""Runs a Slurm job's command, forwards the time-limit signal to its ranks, and requeues an unfinished job."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from megalm.errors import UserError
from megalm.launch.environment import STOP_SIGNALS
from megalm.metrics.streams import survive_lost_output
from megalm.training.mailbox import CALLBACK, SIGTERM, STOP_FILE, VARIABLE, WARNING, Stop, collect

UNFINISHED = 75  # The exit status of an unfinished run. 0 would start the jobs that depend on this one.
# torchrun kills its workers so many seconds after SIGTERM. Its default of 30 is too short to save a large model.
TORCHRUN_GRACE, GRACE_SECONDS = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT", 1800


def run_and_requeue(command: Sequence[str]) -> int:
    survive_lost_output()
    job = _job_id()
    signals = set()
    with tempfile.TemporaryDirectory(prefix=f".megalm-{job}-", dir=".") as folder:
        mailbox = Path(folder).resolve()

        def warn(number: int, _: object) -> None:
            signals.add(number)
            if mailbox.exists():
                (mailbox / WARNING).touch()

        for number in STOP_SIGNALS:
            signal.signal(number, warn)
        environment = {TORCHRUN_GRACE: str(GRACE_SECONDS), **os.environ, VARIABLE: str(mailbox)}
        status = subprocess.run(command, env=environment, check=False).returncode
        stop = collect(mailbox)
    if status or stop is None:
        return 128 - status if status < 0 else status
    fields = dict(re.findall(r"\b(JobState|PreemptTime)=(\S+)", _scontrol("show", "job", job)))
    if obstacle := requeue_obstacle(stop, signal.SIGTERM in signals, fields):
        message = f"The run is unfinished at step {stop.step}, and megalm does not requeue it: {obstacle}."
        print(message, file=sys.stderr)
    else:
        print(f"requeueing job {job} to go on from step {stop.step}", file=sys.stderr, flush=True)
        _scontrol("requeue", job)
    return UNFINISHED


def requeue_obstacle(stop: Stop, terminated: bool, job: Mapping[str, str]) -> str | None:
    """Why the job must not be requeued, or None. `job` has the fields of `scontrol show job`."""
    # During a pre-emption's grace time the job still runs, and would count as complete if it just exited.
    pre_empted = job.get("PreemptTime", "None") != "None"
    obstacles = {
        "Slurm is already ending or requeueing the job": job.get("JobState") != "RUNNING",
        "it has no --save to go on from": not stop.saved,
        "it was stopped on purpose": stop.reason in (STOP_FILE, CALLBACK)
        or ((terminated or stop.reason == SIGTERM) and not pre_empted),
    }
    return next((obstacle for obstacle, applies in obstacles.items() if applies), None)


def _job_id() -> str:
    if "SLURM_JOB_ID" not in os.environ:
        raise UserError("`megalm requeue` belongs in an sbatch file. `megalm submit --dry-run` shows one.")
    if "SLURM_ARRAY_TASK_ID" in os.environ:  # One task's SLURM_JOB_ID also names the whole array.
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ["SLURM_JOB_ID"]


def _scontrol(*words: str) -> str:
    done = subprocess.run(["scontrol", *words], capture_output=True, text=True, check=False)
    if done.returncode > 0:  # Death by signal is normal: a requeue kills this job's processes, scontrol included.
        raise UserError(f"`scontrol {' '.join(words)}` failed ({done.stderr.strip()}). Submit the job again to go on.")
    return done.stdout
