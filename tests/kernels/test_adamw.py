"""The fused optimizer step against torch.optim.AdamW in float64."""

import itertools
import math
import mmap

import pytest
import torch

from megalm_kernels.adamw import AdamWStep
from support.kernel_backends import BACKENDS, DTYPES, assert_near

pytestmark = BACKENDS


def step_of(backend, number, divisor=1.0, found_inf=0.0, betas=(0.9, 0.999)):
    scalars = (torch.tensor(float(value), device=backend.device) for value in (number, divisor, found_inf))
    return AdamWStep(0.5, *betas, 1e-8, 0.1, *scalars)


@DTYPES
@pytest.mark.parametrize(("betas", "done"), [((0.5, 0.99999), 0), ((0.9, 0.999), 248), ((0.0, 0.0), 10**6)], ids=str)
def test_updates_and_skipped_steps_follow_torch(backend, dtype, betas, done):
    torch.manual_seed(0)
    master, mean, square = backend.randn(1100), backend.randn(1100) * bool(done), backend.randn(1100) ** 2 * bool(done)
    weights = None if dtype == torch.float32 else master.to(dtype)
    oracle = torch.nn.Parameter(master.double().cpu())
    optimizer = torch.optim.AdamW([oracle], lr=0.5, betas=betas, eps=1e-8, weight_decay=0.1)
    state = {"step": torch.tensor(float(done)), "exp_avg": mean.double().cpu(), "exp_avg_sq": square.double().cpu()}
    optimizer.state[oracle] = state
    for skipped, divisor in [(True, math.nan), (False, 3.0), (True, math.inf), (False, 65536.0), (False, 1.0)]:
        grad = backend.randn(1100) * divisor
        before = [master.clone(), mean.clone(), square.clone()]
        if not skipped:
            oracle.grad = grad.double().cpu() / divisor
            optimizer.step()
        step = step_of(backend, state["step"], divisor, skipped, betas)
        backend.kernels.adamw(master, grad, mean, square, step, weights, zero_grad=True)
        assert not grad.any()
        assert not skipped or all(map(torch.equal, before, (master, mean, square)))
        for got, want in ((master, oracle), (mean, state["exp_avg"]), (square, state["exp_avg_sq"])):
            assert_near(got, want, torch.float32)
        if weights is not None:
            assert_near(weights, oracle, dtype)


@pytest.mark.parametrize(("start", "size"), [(64, 1024), (3, 1), (5, 2049), (7, 0)])
def test_a_shard_leaves_its_neighbours_alone(backend, start, size):
    wholes = [torch.ones(3000, dtype=dtype, device=backend.device) for dtype in [torch.float32] * 4 + [torch.float16]]
    *state, weights = (whole[start : start + size] for whole in wholes)
    backend.kernels.adamw(*state, step_of(backend, 2, divisor=4), weights, zero_grad=True)
    for whole in wholes:
        assert (whole != 1).nonzero().flatten().tolist() == list(range(start, start + size))


def test_elements_beyond_two_to_the_31(backend, monkeypatch):
    size = 2**31 + 1500
    if backend.device == "cuda":
        if torch.cuda.mem_get_info()[0] < 17 * size:
            pytest.skip("needs 34 GiB of free GPU memory")
        tensors = [torch.zeros(size, device="cuda") for _ in range(4)]
    elif backend.version == "triton":  # Only the last programs run, and pages that are never touched take no memory.
        from triton.runtime.interpreter import interpreter_builder

        from megalm_kernels.gpu import adamw

        flags = mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000)
        tensors = [torch.frombuffer(mmap.mmap(-1, 4 * size, flags=flags), dtype=torch.float32) for _ in range(4)]
        programs = itertools.count(2**31 // adamw.BLOCK)
        monkeypatch.setattr(adamw, "cdiv", lambda *_: 2)
        monkeypatch.setattr(
            interpreter_builder,
            "set_grid_idx",
            lambda *_: setattr(interpreter_builder, "grid_idx", (next(programs), 0, 0)),
        )
    else:
        pytest.skip("would need 32 GiB of host memory")
    master, grad, *moments = tensors
    grad[-1500:] = 1
    backend.kernels.adamw(master, grad, *moments, step_of(backend, 1), zero_grad=True)
    assert_near(master[-1501:], torch.tensor([0] + [-0.5] * 1500), torch.float32)
    assert not grad[-1500:].any()
