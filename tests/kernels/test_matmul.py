import pytest
import torch

from megalm_kernels import VocabShard, select
from megalm_kernels.loss import blocked_loss
from megalm_kernels.matmul import add_product, linear, matmul, thin_linear
from support.kernel_backends import DTYPES, NEEDS_GPU, assert_near

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])


@DTYPES
@pytest.mark.parametrize("compiled", [False, True])
def test_products_are_added_in_fp32(device, dtype, compiled):
    torch.manual_seed(0)
    a, b = torch.randn(9, 5).to(device, dtype).T, torch.randn(9, 7).to(device, dtype)
    out = torch.zeros(5, 7, device=device)
    add = torch.compile(add_product, fullgraph=True, backend="aot_eager") if compiled else add_product
    for _ in range(50):
        add(out, a, b)
    assert_near(out, 50 * a.double() @ b.double(), torch.float32)


def test_forward_and_input_gradient(device):
    torch.manual_seed(0)
    x, weight, bias = (torch.randn(shape).to(device) for shape in [(4, 6), (3, 6), (3,)])
    want, out = x.double() @ weight.double().T, x.new_empty(4, 3)
    assert_near(linear(x, weight, bias), want + bias, torch.float32)
    assert matmul(x, weight.T, out=out) is out
    assert_near(out, want, torch.float32)


@pytest.mark.parametrize("rows", [1, 3, 4, 8, 33, 129])
@pytest.mark.parametrize("biased", [False, True])
def test_thin_linear_is_linear(device, rows, biased):
    torch.manual_seed(0)
    x, bias = torch.randn(rows, 80, device=device)[:, ::2], torch.randn(53, device=device) if biased else None
    weight = torch.randn(3 + 53 * 40, device=device)[3:].view(53, 40)  # As in a flat buffer.
    result = thin_linear(x, weight, bias)
    assert result.is_contiguous()
    torch.testing.assert_close(result, torch.nn.functional.linear(x, weight, bias))


class PretendsToBeOnGpu(torch.Tensor):
    """A CPU has no matmul with an fp32 result for 16-bit operands, so it stands for a GPU that has none."""

    is_cuda = True


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
def test_without_out_dtype_a_16_bit_product_is_added_in_fp32(device, dtype, monkeypatch):
    monkeypatch.setattr("megalm_kernels.matmul._accumulates_in_fp32", lambda *_: False)
    torch.manual_seed(0)
    a, b = torch.randn(5, 9).to(device, dtype), torch.randn(9, 7).to(device, dtype)
    out = torch.zeros(5, 7, device=device).as_subclass(PretendsToBeOnGpu)
    for _ in range(50):
        add_product(out, a, b)
    assert_near(out.as_subclass(torch.Tensor), 50 * (a @ b).double(), torch.float32)
    for mode in ("torch", "auto"):
        (notice,) = select(mode, "cuda", dtype, {}).notices
        assert f"rounded to {dtype}" in notice
    assert not select("auto", "cpu", dtype, {}).notices and not select("auto", "cuda", torch.float32, {}).notices


def test_without_out_dtype_the_fp16_loss_does_not_overflow(device, monkeypatch):
    monkeypatch.setattr("megalm_kernels.matmul._accumulates_in_fp32", lambda *_: False)
    hidden, weight = torch.full((64, 8), 4.0, device=device), 8 * torch.eye(8, device=device)
    targets, scales = torch.zeros(64, dtype=torch.long, device=device), torch.ones(64, device=device)
    inputs = [hidden.clone().requires_grad_(), weight.clone().requires_grad_()]
    loss = torch.nn.functional.cross_entropy(inputs[0] @ inputs[1].T, targets, reduction="sum")
    hidden, grad = hidden.half().as_subclass(PretendsToBeOnGpu), torch.zeros_like(weight).as_subclass(PretendsToBeOnGpu)
    _, grad_hidden = blocked_loss(hidden, weight.half(), targets, VocabShard(0, 8), scales=scales, grad_weight=grad)
    for got, want in zip((grad_hidden, grad), torch.autograd.grad(loss, inputs), strict=True):
        assert_near(got.as_subclass(torch.Tensor), want, torch.float16)
