"""What the loop keeps off a step's critical path: host collectives, reading the first batch, and garbage collection."""

import gc
import os
import signal
import threading
import time
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

from benchmarks.gpu_check import tasks
from megalm.checkpoint.run_folder import saves_in
from megalm.cli.main import main, training_commands
from megalm.distributed.host import HostThread
from megalm.errors import UserError
from megalm.tasks.pretrain.task import Pretrain
from megalm.training.callbacks import garbage
from megalm.training.loop import Callback, Trainer
from support.corpora import write_pair
from support.ranks import RankFailure, run_ranks
from support.training import pretrain, stored

FLAGS = (
    "--num-layers 2 --hidden-size 16 --num-attention-heads 2 --vocab-size 64 --data-path data --split 100,0,0 "
    "--seq-length 8 --global-batch-size 4 --micro-batch-size 1 --data-cache-path cache --train-iters 8 "
)
slow = pytest.mark.slow


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_pair(Path("data"), np.random.default_rng(0).integers(0, 64, (20, 12)).tolist())


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A folder with every task's data, and the checkpoints that some tasks start from."""
    folder = tmp_path_factory.mktemp("tasks")
    with chdir(folder):
        tasks.write_inputs()
        for task in ("pretrain", "sft", "reward"):
            assert main(tasks.command_for(task)) == 0
    Path(folder, "lengths.py").write_text("def length(prompts, texts, **_): return list(map(len, texts))")
    return folder


def same_step_waits(words):
    """Runs a command on a host network that holds back whatever a step begins until the next step starts.

    Returns the waits that this exposed, and the number of collectives held back. The last step is logged, and exempt.
    """
    waits, held, now = [], [], {"trainer": None, "next step": None}
    step, submit = Trainer._step, HostThread.submit

    def gated_step(trainer):
        ended, last = now["next step"], trainer.progress.step + 1 == trainer.schedule.last_step
        now.update({"trainer": trainer, "next step": None if last else threading.Event()})
        if ended:
            ended.set()
        step(trainer)

    def gated_submit(thread, work):
        def later(host, gate=now["next step"]):
            if gate:
                held.append(work)
            if gate and not gate.wait(10):
                waits.append(threading.current_thread().name)
            return work(host)

        return submit(thread, later)

    def watched(name, function):
        def call(*args, **kwargs):
            on_host = now["next step"] and now["trainer"].mesh.host.handle in (*kwargs.values(), *args[1:])
            if on_host and threading.current_thread() is threading.main_thread():
                waits.append(name)
            return function(*args, **kwargs)

        return call

    Trainer._step, HostThread.submit = gated_step, gated_submit
    for name in ("send", "recv", "isend", "irecv", "all_reduce", "all_gather", "broadcast", "gather"):
        setattr(dist, name, watched(name, getattr(dist, name)))
    assert main(words) == 0
    return waits, len(held)


def test_no_pretraining_step_waits_for_a_host_collective_that_it_began(data):
    words = f"pretrain {FLAGS} --train-iters 5 --pp 2 --iterations-to-skip 3 --rampup-batch-size 2 2 4".split()
    assert run_ranks(2, same_step_waits, words) == [([], 4 + 3)] * 2  # A vote in each step, and the next three batches.


@slow
@pytest.mark.parametrize(
    "command",
    [
        *training_commands(),
        "ppo --reward-function lengths:length",
        "grpo --reward-function lengths:length",
        "pretrain --num-experts 4 --ep 2 --moe-aux-loss-coeff 0.01 --optimizer muon",
    ],
)
def test_no_tasks_step_waits_for_a_host_collective_that_it_began(models, tmp_path, monkeypatch, command):
    monkeypatch.chdir(models)
    task, *flags = command.split()
    words = [*tasks.command_for(task), *flags, "--save", f"{tmp_path}/run", "--metrics-file", f"{tmp_path}/log"]
    if "--reward-function" in flags:
        words = [word for word in words if word not in ("--reward-model", "reward")]
    for waits, held in run_ranks(2, same_step_waits, words):
        assert waits == [] and held >= 3


class Signalled(Pretrain):
    def train_step(self, samples, next_samples, step, *rest):
        if step == 3 and dist.get_rank() == dist.get_world_size() - 1:
            os.kill(os.getpid(), signal.SIGUSR1)
        return super().train_step(samples, next_samples, step, *rest)


@pytest.mark.parametrize(
    ("flags", "step"),
    [
        ("--dp 2", 4),
        pytest.param("--dp 2 --log-interval 3", 3, marks=slow),
        pytest.param("--dp 2 --exit-interval 3", 3, marks=slow),
        pytest.param("", 3, marks=slow),
    ],
)
def test_ranks_stop_together_at_most_a_step_after_a_signal_and_resume_exactly(data, capfd, flags, step):
    pretrain(f"{FLAGS} {flags} --save broken", Signalled)
    assert f"stopped at step {step} of 8 by SIGUSR1" in capfd.readouterr().out
    assert [saved for saved, _ in saves_in(Path("broken"))] == [step]
    for name in ("broken", "whole"):
        pretrain(f"{FLAGS} {flags.partition(' --exit')[0]} --save {name}")
    torch.testing.assert_close(stored("broken"), stored("whole"), atol=0, rtol=0)


class Unreadable(Pretrain):
    def examples(self, samples):
        if 9 in samples:  # In the third step, and the second DP rank's to read.
            raise UserError("sample 9 is damaged")
        return super().examples(samples)


@slow
def test_a_failed_read_ends_the_run_only_if_its_step_is_taken(data):
    pretrain(f"{FLAGS} --dp 2 --exit-interval 2 --save run", Unreadable, timeout=30)
    with pytest.raises(RankFailure, match="sample 9 is damaged"):
        pretrain(f"{FLAGS} --dp 2 --save run", Unreadable, timeout=30)


class SlowToOpen(Pretrain):
    def examples(self, samples):
        time.sleep(0.05 * (samples[0] == 0))
        self.opened = True
        return super().examples(samples)

    def train_step(self, *arguments):
        assert self.opened
        return super().train_step(*arguments)


def test_the_first_batch_is_read_before_the_first_step_is_timed(data):
    assert len(pretrain(f"{FLAGS} --train-iters 1 --metrics-file log", SlowToOpen)) == 1


class Collections(Callback):
    """Records the collections after the first step, and the tensors that each step leaves in reference cycles."""

    def on_train_start(self, trainer):
        garbage.FULL_COLLECTION_INTERVAL = 3
        self.seen = []
        gc.callbacks.append(lambda phase, info: self.seen.append((trainer.progress.step, info["generation"], phase)))

    def on_log(self, trainer, metrics):
        self.kept = [[] for _ in range(10_000)]  # Enough new objects to set off automatic collections.

    def on_step_end(self, trainer):
        if trainer.finished:
            later = [(step, generation) for step, generation, phase in self.seen if step > 1 and phase == "stop"]
            assert later == [(2, 1), (3, 2), (4, 1)]

    def on_train_end(self, trainer):
        assert gc.isenabled() and not gc.get_freeze_count()


def test_garbage_is_collected_only_between_steps(data):
    pretrain(f"{FLAGS} --train-iters 4 --log-interval 1", callbacks=[Collections()])


class NoCycles(Pretrain):
    def train_step(self, samples, next_samples, step, *rest):
        gc.collect()
        gc.set_debug(gc.DEBUG_SAVEALL)
        output = super().train_step(samples, next_samples, step, *rest)
        gc.collect()
        gc.set_debug(0)
        assert step == 1 or not [each.shape for each in gc.garbage if isinstance(each, torch.Tensor)]
        gc.garbage.clear()
        return output


@slow
@pytest.mark.parametrize(
    "flags",
    [
        "--checkpoint-activations --hidden-dropout 0.1 --attention-dropout 0.1",
        "--recompute-granularity selective --mlp-tiles 2 --tp 2 --sequence-parallel",
        "--pp 2 --pipeline-schedule zero-bubble",
        "--cp 2 --zero-stage 3",
        "--arch llama --num-experts 4 --ep 2 --dp 2 --optimizer muon",
    ],
)
def test_a_step_frees_its_tensors_without_the_garbage_collector(data, flags):
    pretrain(f"{FLAGS} --train-iters 2 {flags}", NoCycles)
