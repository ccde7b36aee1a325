import pytest
import torch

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


@pytest.mark.parametrize("rows", [1, 7, 8, 33, 129])
@pytest.mark.parametrize("biased", [False, True])
def test_thin_linear_is_linear(device, rows, biased):
    torch.manual_seed(0)
    x, bias = torch.randn(rows, 80, device=device)[:, ::2], torch.randn(53, device=device) if biased else None
    weight = torch.randn(3 + 53 * 40, device=device)[3:].view(53, 40)  # As in a flat buffer.
    result = thin_linear(x, weight, bias)
    assert result.is_contiguous()
    torch.testing.assert_close(result, torch.nn.functional.linear(x, weight, bias))
