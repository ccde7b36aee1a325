"""The kernel benchmarks at tiny sizes: they run, and notice a contender that computes something else."""

import pytest

from benchmarks import kernels, loss


def test_loss_table():
    lines = loss.run([(8, 16, 64)], repeats=1, backend="eager").splitlines()
    assert [line.split(" | ")[1] for line in lines[2:4]] == ["megalm", "compiled cross entropy"]


def test_a_different_loss_is_an_error(monkeypatch):
    plain = loss.plain
    monkeypatch.setattr(loss, "plain", lambda *args: 1.1 * plain(*args))
    with pytest.raises(RuntimeError, match="gives a loss of"):
        loss.run([(8, 16, 64)], repeats=1, backend="eager")


def test_kernel_table():
    lines = kernels.table("cpu", tokens=4, hidden=128, repeats=1, calls=1, backend="eager").splitlines()
    assert len(lines) == 8 and {line.count("|") for line in lines} == {7}
