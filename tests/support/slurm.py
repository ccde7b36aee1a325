"""A two-node Slurm for tests. A test module that imports the `cluster` fixture gets one of its own."""

import os
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
TOOL = runpy.run_path(str(ROOT / "tools" / "slurm_cluster.py"))
ENDED = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL")


@dataclass(frozen=True)
class Cluster:
    environment: dict

    def run(self, *command, cwd=ROOT, check=True, **variables):
        done = subprocess.run(
            list(map(str, command)), cwd=cwd, env=self.environment | variables, capture_output=True, text=True
        )
        assert not (check and done.returncode), done.stdout + done.stderr
        return done

    def sbatch(self, *words, cwd, **variables):
        return self.run("sbatch", "--parsable", *words, cwd=cwd, **variables).stdout.strip()

    def job(self, number):
        """The fields of `scontrol show job`: JobState, ExitCode, Restarts, Reason and others."""
        return dict(re.findall(r"(\w+)=(\S*)", self.run("scontrol", "show", "job", number).stdout))

    def release(self, number):
        """Shortens the two minutes for which Slurm holds a requeued job back. Its last run must have time to end."""
        time.sleep(2)
        self.run("scontrol", "update", f"JobId={number}", "StartTime=now", check=False)

    def wait(self, number, seconds=240):
        """The job's fields, once it has ended."""

        def ended():
            job = self.job(number)
            if job["Reason"] == "BeginTime":
                self.release(number)
            return job["JobState"] in ENDED and job

        return until(ended, seconds)


def until(found, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := found()):
        assert time.monotonic() < deadline, f"nothing happened in {seconds} s"
        time.sleep(0.2)
    return result


@pytest.fixture(scope="module")
def cluster():
    if missing := TOOL["missing_programs"]():
        pytest.skip(f"Slurm is not installed ({', '.join(missing)}): run tools/slurm_install.sh")
    folder = Path(tempfile.mkdtemp(prefix="slurm-", dir="/tmp"))  # pytest's own folders are too long for sockets.
    try:
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM_", "SBATCH_"))}
        ours = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": f"{ROOT}:{ROOT / 'kernels'}:{ROOT / 'tests'}",
            "OMP_NUM_THREADS": "1",
        }
        yield Cluster(inherited | ours | TOOL["start"](folder))
        TOOL["stop"](folder)
    finally:
        shutil.rmtree(folder)
