"""SIGKILL at random moments of a run that saves every step."""

import os
import random
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

from megalm.tasks.pretrain.task import Pretrain
from support.corpora import write_pair
from support.ranks import RankFailure
from support.training import pretrain, stored


class Doomed(Pretrain):
    """Kills one rank after a delay from the start of its second step. The harness then kills the rest."""

    calls = 0

    def loss(self, *arguments):
        victim, delay = os.environ["KILL"].split()
        self.calls += 1
        if self.calls == 2 and dist.get_rank() == int(victim):
            threading.Timer(float(delay), os.kill, (os.getpid(), signal.SIGKILL)).start()
        if self.calls == 8:
            threading.Event().wait()  # So that a fast machine does not finish the run.
        return super().loss(*arguments)


def newest(folder):
    return max((int(path.name[5:]) for path in Path(folder).glob("step-*")), default=0)


@pytest.mark.parametrize(
    ("layout", "ranks", "kills"),
    [("--tp 2", 2, 3), *(pytest.param(*case, 25, marks=pytest.mark.slow) for case in [("", 1), ("--tp 2 --dp 2", 4)])],
)
def test_kills_lose_no_finished_save(tmp_path, monkeypatch, capfd, layout, ranks, kills):
    data, rng = write_pair(tmp_path / "data", np.random.default_rng(0).integers(0, 50, (50, 30))), random.Random(0)
    flags = f"--num-layers 1 --hidden-size 16 --num-attention-heads 2 --vocab-size 50 --data-path {data} "
    flags += "--split 1 --seq-length 16 "
    flags += f"--global-batch-size 4 --lr-decay-iters 200 --train-iters 200 --log-interval 1 {layout}"
    killed = f"{flags} --save {tmp_path}/b --save-interval 1 --keep-last 1 --metrics-file {tmp_path}/b.jsonl"
    for _ in range(kills):
        before = newest(tmp_path / "b")
        monkeypatch.setenv("KILL", f"{rng.randrange(ranks)} {rng.uniform(0, 0.03 * ranks)}")
        with pytest.raises(RankFailure):
            pretrain(killed, Doomed)
        said = capfd.readouterr().out
        assert newest(tmp_path / "b") >= before
        assert not before or f"resuming from {tmp_path}/b/step-{before:08d}" in said
    end = f"--train-iters {newest(tmp_path / 'b') + 9}"
    resumed, unbroken = (
        pretrain(f"{killed} {end}"),
        pretrain(f"{flags} {end} --save {tmp_path}/a --metrics-file {tmp_path}/a.jsonl"),
    )
    assert [(line["step"], line["loss"]) for line in resumed] == [(line["step"], line["loss"]) for line in unbroken]
    torch.testing.assert_close(stored(tmp_path / "b"), stored(tmp_path / "a"), atol=0, rtol=0)
