"""The kernel benchmarks at tiny sizes: they run, and reject an implementation whose results differ."""

import itertools
from dataclasses import replace

import pytest
import torch

from benchmarks import kernels, loss
from megalm_kernels import Kernels


def test_loss_table():
    lines = loss.run([(8, 16, 64)], repeats=1, backend="eager").splitlines()
    assert [line.split(" | ")[1] for line in lines[2:4]] == ["megalm", "compiled cross entropy"]


def test_stabilizers_table(monkeypatch):
    times = itertools.cycle([10, 11, 12, 13])
    monkeypatch.setattr(loss, "seconds", lambda step: step().isfinite().item() * next(times))
    row = loss.stabilizers([(8, 16, 64)], repeats=2).splitlines()[2]
    assert row == "| 8 x 16 x 64 | 1.10x (1.10 to 1.10) | 1.20x (1.20 to 1.20) | 1.30x (1.30 to 1.30) |"


def test_a_different_loss_is_an_error(monkeypatch):
    plain = loss.plain
    monkeypatch.setattr(loss, "plain", lambda *args: 1.1 * plain(*args))
    with pytest.raises(RuntimeError, match="gives a loss of"):
        loss.run([(8, 16, 64)], repeats=1, backend="eager")


def test_kernel_table(monkeypatch):
    times = itertools.cycle([10, 50, 20, 10, 30, 40, 20, 120, 130])  # Three repeats of megalm, eager and compiled.
    monkeypatch.setattr(kernels, "microseconds", lambda call, calls: next(times))
    lines = kernels.table("cpu", tokens=4, hidden=128, repeats=3, calls=1, backend="eager").splitlines()
    names = ["RMSNorm", "add + RMSNorm", "add + LayerNorm", "bias + GELU", "SwiGLU", "rotary", "QK-norm + rotary"]
    names.append("clip + AdamW + cast + zero")
    assert lines[2:] == [f"| {name} | 10 | 50 | 40 | - | 3.00x (2.00 to 6.00) |" for name in names]
    assert {line.count("|") for line in lines} == {7}


def test_a_different_optimizer_step_is_an_error():
    def without_zeroing(*arguments, zero_grad):
        Kernels().adamw(*arguments)

    with pytest.raises(RuntimeError, match="megalm differs from eager torch"):
        kernels.compare_adamw(without_zeroing, 64, "cpu", torch.bfloat16, repeats=1, calls=1, backend="eager")


@pytest.mark.parametrize(
    "corrupt", [lambda y: y + 1, lambda y: 1.1 * y - 0.1 * y.detach()], ids=["output only", "gradient only"]
)
def test_a_different_kernel_is_an_error(corrupt):
    case = kernels.cases(4, 128, "cpu", torch.float32)["SwiGLU"]
    arguments = {"device": "cpu", "dtype": torch.float32, "repeats": 1, "calls": 1, "backend": "eager"}
    assert kernels.compare(case, **arguments).count("|") == 4
    with pytest.raises(RuntimeError, match="megalm differs from eager torch"):
        kernels.compare(replace(case, ours=lambda x: corrupt(case.ours(x))), **arguments)
