"""The default micro-batch size, on a CPU and on GPUs."""

import shlex

import pytest

from megalm.cli import train
from megalm.cli.parser import parse
from megalm.launch.devices import Devices
from megalm.tasks.pretrain.config import PretrainSettings
from megalm.tasks.pretrain.data import outline
from megalm.training.start import find_start

GPT2 = "--arch gpt2 --num-layers 12 --hidden-size 768 --num-attention-heads 12 --seq-length 1024"
LLAMA = "--arch llama --num-attention-heads 32 --num-query-groups 8 --seq-length 4096"
LLAMA_1B = f"{LLAMA} --num-layers 16 --hidden-size 2048 --ffn-hidden-size 8192"
LLAMA_8B = f"{LLAMA} --num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336"


def run_of(flags):
    words = shlex.split(f"--vocab-size 32000 --train-iters 1 --global-batch-size 64 {flags}")
    settings = parse(PretrainSettings, words, "pretrain", "")
    return outline(settings, find_start(settings), None)


@pytest.mark.parametrize(
    ("flags", "on_cpu", "on_gpu"),
    [
        (GPT2, 4, 16),
        (f"{GPT2} --fp32", 4, 8),
        (f"{GPT2} --micro-batch-size 2", 2, 2),
        (f"{GPT2} --dp 8", 4, 8),
        (f"{GPT2} --pp 4", 4, 4),
        (f"{GPT2} --pp 4 --global-batch-size 256", 4, 8),
        (f"{GPT2} --rampup-batch-size 4 4 100", 4, 4),
        (LLAMA_1B, 1, 1),
        (f"{LLAMA_1B} --cp 4", 1, 2),
        (LLAMA_8B, 1, 1),
        (f"{LLAMA_8B} --tp 8 --sequence-parallel", 1, 2),
        (f"{LLAMA_8B} --tp 8", 1, 1),  # Without SP the activations of two sequences are too large.
    ],
)
def test_small_layers_get_a_larger_micro_batch_on_a_gpu(flags, on_cpu, on_gpu):
    run = run_of(flags)
    assert (run.micro_batch_size, run.gpu_micro_batch_size) == (on_cpu, on_gpu)


@pytest.mark.parametrize(("kind", "size"), [("cpu", 4), ("cuda", 16)])
def test_the_ranks_get_their_devices_default(monkeypatch, kind, size):
    launched = []
    monkeypatch.setattr(train, "choose_device", lambda *_: Devices(kind))
    monkeypatch.setattr(train, "_launch", lambda run, *_: launched.append(run.micro_batch_size) or 1)
    train.start(run_of(GPT2), "megalm.tasks.pretrain.task:Pretrain")
    assert launched == [size]
