"""Real jobs on a real Slurm of two nodes."""

import re
import socket
import sys
import time
from pathlib import Path

import pytest

from support.slurm import cluster, until  # noqa: F401
from support.training import metrics_in

pytestmark = pytest.mark.slurm
MEGALM = (sys.executable, "-m", "megalm")
LAUNCHED = (sys.executable, "-m", "support.launched")
TINY = ("--cpu", "--seq-length", 16, "--global-batch-size", 4, "--log-interval", 1, "--eval-iters", 0)
SHORT = (*TINY, "--train-iters", 6)


@pytest.fixture(scope="module")
def slurm(cluster):  # noqa: F811
    return cluster


@pytest.fixture(scope="module")
def unbroken(slurm, tmp_path_factory):
    """The losses of one process, which sbatch starts without srun."""
    folder = tmp_path_factory.mktemp("one")
    command = " ".join(map(str, [*MEGALM, "pretrain", *SHORT, "--metrics-file", "m.jsonl"]))
    job = slurm.sbatch("--ntasks", 4, "--wrap", command, cwd=folder)
    assert slurm.wait(job)["JobState"] == "COMPLETED", logs(folder)
    return pytest.approx(losses(folder / "m.jsonl"), abs=1e-5)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "it's a $folder").mkdir()
    return tmp_path / "it's a $folder"


def losses(path):
    records = metrics_in(path)
    assert [record["step"] for record in records] == list(range(1, len(records) + 1))
    return [record["loss"] for record in records]


def logs(folder):
    return "".join(path.read_text() for path in sorted(folder.glob("*.out")))


def submit(slurm, folder, *words):
    return re.findall(r"as job (\d+)", slurm.run(*MEGALM, "submit", *words, cwd=folder).stdout)


def test_two_nodes_follow_one_process(slurm, unbroken, folder):
    name = "a \"b\" \\ 'c' #d"
    shape = ("--nodes", 2, "--gpus-per-node", 2, "--job-name", name, "--tp", 2, "--pp", 2)
    (job,) = submit(slurm, folder, *shape, *SHORT, "--save", "a run", "--metrics-file", "a run/$m.jsonl")
    ended = slurm.wait(job)
    assert (ended["JobState"], ended["Restarts"], ended["NumNodes"]) == ("COMPLETED", "0", "2"), logs(folder)
    assert losses(folder / "a run/$m.jsonl") == unbroken and "warning" not in logs(folder)
    assert f"JobName={name}\n" in slurm.run("scontrol", "show", "job", job).stdout
    assert not list(folder.glob(".megalm-*"))


def test_a_warned_job_requeues_and_its_next_stage_waits(slurm, unbroken, folder):
    first = ("pretrain", "--pp", 2, *SHORT, "--save", "a", "--metrics-file", "a/m.jsonl")
    second = ("pretrain", "--nodes", 1, *SHORT, "--train-iters", 1, "--save", "b")
    job, follower = submit(slurm, folder, "--nodes", 2, "--seeds", 1234, *first, "--then", *second)
    until(lambda: list(folder.glob(".megalm-*")))
    time.sleep(0.2)
    slurm.run("scancel", "--batch", "--signal", "USR1", job)
    ended = slurm.wait(job)
    assert (ended["JobState"], ended["Restarts"]) == ("COMPLETED", "1"), logs(folder)
    assert losses(folder / "a/seed-1234/m.jsonl") == unbroken
    log = (folder / f"slurm-{job}_0.out").read_text()
    assert log.index("by the job's warning") < log.index("requeueing") < log.index("resuming from")
    followed = slurm.wait(follower)
    assert followed["JobState"] == "COMPLETED" and followed["StartTime"] >= ended["EndTime"], logs(folder)
    assert "saved step 1 in b/seed-1234" in logs(folder)


@pytest.mark.parametrize("partition", ["main", "grace"])
def test_pre_emption_resumes_and_scancel_does_not(slurm, folder, partition):
    (job,) = submit(slurm, folder, "-p", partition, "--exclusive", *TINY, "--train-iters", 10**5, "--save", "a")
    until(lambda: re.search(r"step +2\b", logs(folder)))
    slurm.run("srun", "-p", "urgent", "--nodes", 2, "--exclusive", "true")
    assert re.search(r"stopped at step \d+ of \d+ by SIGTERM", logs(folder))
    until(lambda: slurm.job(job)["JobState"] == "PENDING")
    slurm.release(job)
    until(lambda: "resuming from" in logs(folder))
    slurm.run("scancel", job)
    ended = slurm.wait(job)
    assert (ended["JobState"], ended["Restarts"]) == ("CANCELLED", "1") and logs(folder).count("saved step") == 2


def test_a_killed_rank_fails_its_job_and_the_chain(slurm, folder):
    stage = ("pretrain", *TINY, "--train-iters", 10**5, "--save")
    job, follower = submit(slurm, folder, "--nodes", 2, "--tp=2", *stage[1:], "a", "--then", *stage, "b")
    until(lambda: re.search(r"step +2\b", logs(folder)))
    ranks = [
        int(number)
        for number in re.findall(r"(?m)^(\d+) +\d+ +0 +\d+ +1 *$", listed(slurm, job, "localhost"))
        if b"pretrain" in Path(f"/proc/{number}/cmdline").read_bytes()
    ]
    slurm.run("sh", "-c", f"kill -9 {ranks[0]}")
    ended = slurm.wait(job, seconds=45)
    assert (ended["JobState"], ended["Restarts"]) == ("FAILED", "0")
    assert "task 1: Killed" in logs(folder) and "spans the nodes 127.0.0.1, localhost" in logs(folder)
    assert slurm.wait(follower)["JobState"] == "CANCELLED"


def listed(slurm, job, node):
    return slurm.run("scontrol", "listpids", job, node).stdout


def test_two_jobs_share_a_node_and_name_their_dead_and_hung(slurm, folder):
    def start(behaviour, minutes):
        command = f"srun {' '.join(LAUNCHED)} 2 {behaviour}"
        words = ("-w", "localhost", "-N", 1, "-n", 2, "-o", behaviour, "--wrap", command)
        return slurm.sbatch(*words, cwd=folder, MINUTES=minutes)

    ended = [slurm.wait(job) for job in (start("die", "1"), start("hang", "0.1"))]
    assert [job["JobState"] for job in ended] == ["FAILED"] * 2
    assert max(job["StartTime"] for job in ended) < min(job["EndTime"] for job in ended)
    died, hung = (folder / "die").read_text(), (folder / "hang").read_text()
    assert "error: rank 1 died" in died and "Traceback" not in died
    assert hung.count("Hung: rank 1 (localhost)") == 1 and "# The hung line." in hung


def test_srun_torchrun(slurm, unbroken, folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        rendezvous = f"--master-addr $(scontrol show hostnames | head -1) --master-port {free.getsockname()[1]}"
    torchrun = f"{sys.executable} -m torch.distributed.run --nnodes 2 --node-rank \\$SLURM_NODEID {rendezvous}"
    flags = " ".join(map(str, SHORT))
    command = f'srun sh -c "{torchrun} -m megalm pretrain {flags} --metrics-file m.jsonl"'
    job = slurm.sbatch("--nodes", 2, "--wrap", command, cwd=folder)
    assert slurm.wait(job)["JobState"] == "COMPLETED", logs(folder)
    assert losses(folder / "m.jsonl") == unbroken and "comm_wait" in metrics_in(folder / "m.jsonl")[0]
