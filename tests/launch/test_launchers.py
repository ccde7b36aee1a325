"""Two replicas under each of the other launchers follow one process."""

import importlib.util
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from support.training import metrics_in

ROOT = Path(__file__).resolve().parents[2]
FLAGS = "--cpu --seq-length 16 --global-batch-size 4 --log-interval 1 --eval-iters 0 --train-iters 3"
pytestmark = pytest.mark.slow


def trained(launcher, folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        words = launcher.format(port=free.getsockname()[1]).split()
    command = [sys.executable, *words, str(ROOT / "pretrain.py"), *FLAGS.split(), "--metrics-file", "m.jsonl"]
    variables = {"OMP_NUM_THREADS": "1", "PYTHONPATH": f"{ROOT}:{ROOT / 'kernels'}", "HF_HOME": str(folder)}
    done = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return metrics_in(folder / "m.jsonl")


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return [record["loss"] for record in trained("", tmp_path_factory.mktemp("alone"))]


@pytest.mark.parametrize(
    "launcher",
    [
        "-m torch.distributed.launch --nproc_per_node 2 --master_port {port}",
        "-m deepspeed.launcher.runner --num_accelerators 2 --master_port {port}",
        pytest.param(
            "-m accelerate.commands.launch --use_deepspeed --num_processes 2 --main_process_port {port}",
            marks=pytest.mark.peers,
        ),
    ],
    ids=lambda launcher: launcher.split()[1],
)
def test_an_external_launchers_ranks_are_used(launcher, alone, tmp_path):
    if importlib.util.find_spec(package := launcher.split()[1].partition(".")[0]) is None:
        pytest.skip(f"{package} is not installed")
    records = trained(launcher, tmp_path)
    assert "comm_wait" in records[0] and [record["loss"] for record in records] == pytest.approx(alone, abs=1e-5)
