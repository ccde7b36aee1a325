"""Real launchers and real signals. Each start imports torch afresh, so the less central cases are marked slow."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from megalm.distributed.environ import LOOPBACK
from megalm.errors import UserError
from megalm.launch.devices import Devices
from megalm.launch.start import fail_together, launch
from support.launched import entry
from support.ranks import run_ranks

TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
slow = pytest.mark.slow


@pytest.fixture
def start(tmp_path):
    started = []

    def start(*words, launcher=(), **variables):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": LOOPBACK}
        process = subprocess.Popen(
            [sys.executable, *launcher, "-m", "support.launched", *map(str, words)],
            env=environment | {"TMPDIR": str(tmp_path)} | {name: str(value) for name, value in variables.items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        process.kill()
    assert not list(tmp_path.glob("megalm-*"))


def greetings(process, world):
    return sorted((json.loads(process.stdout.readline()) for _ in range(world)), key=lambda line: line["rank"])


def ended(process):
    """Every process of the job holds the pipes, so they close only when none is left."""
    out, err = process.communicate(timeout=120)
    return process.returncode, out, err


def test_one_process_runs_in_place_and_leaves_no_trace(capfd):
    before = dict(os.environ), torch.get_num_threads()
    assert launch(1, Devices("cpu"), 1, entry, "refuse") == 2
    out, err = capfd.readouterr()
    seen = json.loads(out)
    assert (seen["pids"][0], seen["place"], seen["flushed"]) == (os.getpid(), ["0", "1", "0"], True)
    assert err == "error: every rank refuses\n"
    assert not dist.is_initialized() and (dict(os.environ), torch.get_num_threads()) == before
    assert (torch.tensor(1e-30) * 1e-10).item() > 0


def test_a_group_that_exists_is_used(capfd):
    assert run_ranks(2, launch, 2, Devices("cpu"), 1, entry, "work") == [0, 0]
    assert [json.loads(line)["total"] for line in capfd.readouterr().out.splitlines()] == [2, 2]


def refuse():
    raise UserError("no")


def test_once_only_raises_in_a_single_process():
    assert fail_together(max, 1, 2) == 2
    with pytest.raises(UserError):
        fail_together(refuse)


@pytest.mark.parametrize("number", [signal.SIGUSR1, pytest.param(signal.SIGTERM, marks=slow)])
def test_local_ranks_rendezvous_and_are_waited_for_after_a_signal(start, number):
    process = start(3, "wait", RANK=0, WORLD_SIZE=1, TORCHELASTIC_RUN_ID="x", MASTER_PORT=1)
    seen = greetings(process, 3)
    assert [(line["total"], line["place"], line["elastic"]) for line in seen] == [
        (3, [str(rank), "3", str(rank)], False) for rank in range(3)
    ]
    if sys.platform == "linux":
        assert {address for line in seen for address in listening(line["pids"][0])} == {"0100007F"}
    process.send_signal(number)
    status, out, err = ended(process)
    assert (status, err) == (0, "")
    assert sorted(tuple(json.loads(line).values()) for line in out.splitlines()) == [(n, number) for n in range(3)]


def listening(pid):
    sockets = set()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):  # The watchdog opens and closes a file every second.
            sockets.add(os.readlink(link))
    rows = [
        row.split() for table in Path(f"/proc/{pid}/net").glob("tcp*") for row in table.read_text().splitlines()[1:]
    ]
    return [row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]


def test_one_ranks_exception_ends_all_and_is_shown_once(start):
    status, _, err = ended(start(3, "raise"))
    assert status == 1 and err.startswith("rank 1 failed:") and err.endswith("ZeroDivisionError: the cause\n")
    assert err.count("Traceback") == 1


@pytest.mark.parametrize(
    ("behaviour", "status", "line"),
    [
        ("refuse", 2, "error: every rank refuses"),
        pytest.param("die", 137, "error: rank 1 was ended by SIGKILL", marks=slow),
    ],
)
def test_a_refusal_or_a_death_is_one_line(start, behaviour, status, line):
    code, _, err = ended(start(3, behaviour))
    assert code == status and err.startswith(line) and err.count("\n") == 1


@pytest.mark.parametrize("how", ["kill", pytest.param("ctrl-c", marks=slow), pytest.param("interrupt", marks=slow)])
def test_no_rank_outlives_the_launcher(start, how):
    process = start(2, "wait")
    seen = greetings(process, 2)
    if how == "ctrl-c":
        os.killpg(process.pid, signal.SIGINT)
    else:
        process.send_signal(signal.SIGKILL if how == "kill" else signal.SIGINT)
    assert ended(process) == (-9 if how == "kill" else 130, "", "")
    for line in seen:
        with pytest.raises(ProcessLookupError):
            os.kill(line["pids"][0], 0)


@slow
def test_a_warning_to_the_whole_process_group_ends_nothing_early(start):
    process = start(2, "wait")
    greetings(process, 2)
    os.killpg(process.pid, signal.SIGUSR1)
    status, out, err = ended(process)
    assert (status, out.count("saved"), err) == (0, 2, "")


@slow
@pytest.mark.parametrize("behaviour", ["hang", "freeze"])
def test_a_hung_rank_is_named_with_its_stack(start, behaviour):
    status, _, err = ended(start(3, behaviour, MINUTES=0.05))
    assert status == 1 and "waited 0.05 minutes" in err and "in entry" in err
    assert ("Hung: rank 1 (" if behaviour == "hang" else "No answer from rank 1:") in err


def free_port():
    """One below the range that the system gives out, where another test's ranks could take it before it is bound."""
    for port in range(10_000 + os.getpid() % 5000, 16_000):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is free")


def srun(start, tasks, *words, **variables):
    step = {
        "SLURM_STEP_NUM_TASKS": tasks,
        "SLURM_STEP_NUM_NODES": 1,
        "SLURM_STEP_NODELIST": "here",
        "MASTER_PORT": free_port(),
    }
    processes = [start(*words, SLURM_PROCID=rank, SLURM_LOCALID=rank, **step | variables) for rank in range(tasks)]
    statuses, _, errors = zip(*map(ended, processes), strict=True)
    return set(statuses), "".join(errors)


@pytest.mark.parametrize(
    ("words", "status", "shown"),
    [
        ((2, "invalid"), 2, "error: bad flag"),
        pytest.param((2, "invalid-on-one"), 2, "error: bad flag", marks=slow),
        pytest.param((4, "work"), 2, "error: the launcher started 2 ranks", marks=slow),
        pytest.param((2, "work"), 0, "", marks=slow),
    ],
)
def test_external_ranks_print_an_error_once(start, words, status, shown):
    statuses, err = srun(start, 2, *words)
    assert statuses == {status} and err.startswith(shown) and err.count("\n") == bool(shown)


@slow
@pytest.mark.parametrize("behaviour", ["slow-0", "slow-1"])
def test_a_rank_may_prepare_for_longer_than_the_time_out(start, behaviour):
    assert srun(start, 2, 2, behaviour, MINUTES=0.07) == ({0}, "")


@slow
def test_a_rank_that_dies_while_preparing_is_not_waited_for(start):
    statuses, err = srun(start, 2, 2, "die-early", MINUTES=0.07)
    assert statuses == {2, -9} and err.startswith("error: rank 1 did not start, or died")


@slow
def test_external_ranks_exit_without_help_from_their_launcher(start):
    statuses, err = srun(start, 3, 3, "raise")
    assert statuses == {1} and err.count("Traceback") == 1 and "the cause" in err


@slow
@pytest.mark.parametrize(("behaviour", "line"), [("invalid", "error: bad flag"), ("refuse", "error: every rank")])
def test_torchrun_shows_a_refusal_once(start, behaviour, line):
    status, _, err = ended(start(2, behaviour, launcher=[*TORCHRUN, "--nproc-per-node", "2"]))
    assert status and err.count(line) == 1


@slow
@pytest.mark.parametrize("workers", ["1", "2"])
def test_ranks_are_told_to_stop_when_torchrun_is_killed(start, workers):
    process = start(2, "wait", launcher=[*TORCHRUN, "--nproc-per-node", workers])
    greetings(process, 2)
    process.kill()
    assert ended(process)[1].count("saved") == 2
