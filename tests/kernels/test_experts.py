"""The routed experts, and permuting and combining, against every expert on every token in float64."""

import pytest
import torch
import torch.nn.functional as F

from megalm_kernels.experts import WeightGrads
from megalm_kernels.routes import Routes
from support.kernel_backends import BACKENDS, DTYPES, assert_near

pytestmark = BACKENDS
EXPERTS, HIDDEN, WIDTH = 5, 70, 19


@pytest.fixture(autouse=True)
def poisoned(monkeypatch):
    """Uninitialised memory is NaN, so a row that no kernel wrote cannot pass for zeros."""
    torch.manual_seed(0)
    new_empty = torch.Tensor.new_empty

    def filled(self, *arguments, **options):
        tensor = new_empty(self, *arguments, **options)
        return tensor.fill_(torch.nan if tensor.is_floating_point() else 1 << 20)

    monkeypatch.setattr(torch.Tensor, "new_empty", filled)


def picks_of(tokens, device):
    """Two picks for each token. Expert 1 gets none, and about one pick in five is dropped."""
    picks = (torch.rand(tokens, EXPERTS) * (torch.arange(EXPERTS) != 1)).topk(2).indices
    return picks.masked_fill(torch.rand(tokens, 2) < 0.2, EXPERTS).to(device)


def inputs_of(backend, tokens, dtype):
    x = backend.randn(tokens, 2 * HIDDEN, dtype=dtype)[:, :HIDDEN]
    up = backend.randn(EXPERTS * 2 * WIDTH, HIDDEN, dtype=dtype) / 8
    down = backend.randn(EXPERTS * HIDDEN, WIDTH, dtype=dtype) / 4
    return [tensor.requires_grad_() for tensor in (x, backend.randn(tokens, 4)[:, :2], up, down)]


def oracle(inputs, picks, grad):
    x, weights, up, down = leaves = [tensor.detach().double().cpu().requires_grad_() for tensor in inputs]
    gate, linear = torch.einsum("th,eih->tei", x, up.view(EXPERTS, -1, HIDDEN)).chunk(2, 2)
    each = torch.einsum("tei,ehi->teh", F.silu(gate) * linear, down.view(EXPERTS, HIDDEN, -1))
    shares = (F.one_hot(picks.cpu(), EXPERTS + 1)[..., :EXPERTS] * weights[..., None]).sum(1)
    out = (each * shares[..., None]).sum(1)
    return out, *torch.autograd.grad(out, leaves, grad.double().cpu())


@DTYPES
@pytest.mark.parametrize(("tokens", "trimmed"), [(7, False), (0, True), (330, True)])
def test_outputs_and_gradients(backend, dtype, tokens, trimmed):
    inputs, picks = inputs_of(backend, tokens, dtype), picks_of(tokens, backend.device)
    routes = Routes.build(picks, EXPERTS)
    out = backend.kernels.experts(*inputs, routes.with_sizes(routes.sizes) if trimmed else routes)
    grad = backend.randn(1, HIDDEN, dtype=dtype).expand_as(out)
    for got, want in zip((out, *torch.autograd.grad(out, inputs, grad)), oracle(inputs, picks, grad), strict=True):
        assert_near(got, want, dtype)


def test_weight_gradients_are_added_in_fp32_when_their_work_is_run(backend):
    inputs, picks = inputs_of(backend, 9, torch.float16), picks_of(9, backend.device)
    buffers, deferred = [torch.full_like(weight, 4096, dtype=torch.float32) for weight in inputs[2:]], []
    out = backend.kernels.experts(*inputs, Routes.build(picks, EXPERTS), WeightGrads(*buffers, deferred.append))
    grad = torch.randn_like(out)
    out.backward(grad)
    assert all((buffer == 4096).all() for buffer in buffers) and all(weight.grad is None for weight in inputs[2:])
    with torch.no_grad():
        for work in deferred:
            work()
    for buffer, want in zip(buffers, oracle(inputs, picks, grad)[3:], strict=True):
        assert_near(buffer - 4096, want, torch.float16)  # At 4096, fp16 has steps of 4.
        assert (buffer.chunk(EXPERTS)[1] == 4096).all()


@pytest.mark.parametrize("width", [3, 1100])
def test_permute_and_combine(backend, width):
    picks = picks_of(6, backend.device)
    routes, x = Routes.build(picks, EXPERTS), backend.randn(6, width)
    expected = torch.cat([x[(picks == expert).any(1)] for expert in range(EXPERTS)])
    rows = backend.kernels.permute(x, routes)
    assert rows[: len(expected)].equal(expected)
    rows[len(expected) :] = torch.nan
    assert backend.kernels.combine(rows, routes).equal(x * (picks < EXPERTS).sum(1, keepdim=True))
