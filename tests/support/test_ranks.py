import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

from support.ranks import RankFailure, run_ranks


def summed(start):
    value = torch.tensor([start + dist.get_rank()], dtype=torch.float32)
    dist.all_reduce(value)
    print("from a rank")
    return {"sum": value, "pid": os.getpid(), "seen": os.environ["SET_BY_TEST"]}


def second_rank_misbehaves(how):
    faults = {
        "raise": lambda: 1 / 0,
        "die": lambda: signal.raise_signal(signal.SIGKILL),
        "hang": lambda: time.sleep(60),
    }
    if dist.get_rank() == 1:
        faults[how]()
    dist.barrier()


def test_results_come_back_and_no_rank_is_left(monkeypatch, capfd):
    monkeypatch.setenv("SET_BY_TEST", "yes")
    results = run_ranks(3, summed, 1)
    assert [(result["sum"].item(), result["seen"]) for result in results] == [(6, "yes")] * 3
    assert capfd.readouterr().out.count("from a rank") == 3
    for result in results:
        with pytest.raises(ProcessLookupError):
            os.kill(result["pid"], 0)


@pytest.mark.parametrize(
    ("how", "timeout", "shown"),
    [
        ("raise", 60, "(?s)rank 1 failed.*ZeroDivisionError"),
        ("die", 60, "rank 1 died with exit code -9"),
        ("hang", 6, "(?s)still running.*rank 0.*barrier.*rank 1.*second_rank_misbehaves"),
    ],
)
def test_a_failure_shows_its_cause(how, timeout, shown):
    with pytest.raises(RankFailure, match=shown):
        run_ranks(2, second_rank_misbehaves, how, timeout=timeout)
