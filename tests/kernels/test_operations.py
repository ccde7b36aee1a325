"""Norms, activations and rotary against their equations in float64."""

import math
import mmap
from functools import partial

import pytest
import torch

from support.kernel_backends import BACKENDS, DTYPES, assert_near

pytestmark = BACKENDS


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def norm_oracle(x, weight, bias, residual, center):
    summed = x if residual is None else x + residual
    spread = summed - summed.mean(-1, keepdim=True) if center else summed
    y = spread / (spread.square().mean(-1, keepdim=True) + 1e-3).sqrt() * weight
    return y if bias is None else y + bias, summed


def gelu_oracle(x, bias, tanh):
    x = x if bias is None else x + bias
    return x / 2 * (1 + ((math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh() if tanh else (x / math.sqrt(2)).erf()))


def geglu_oracle(x):
    gate, up = x.chunk(2, -1)
    return gelu_oracle(gate, None, tanh=True) * up


def swiglu_oracle(x):
    gate, up = x.chunk(2, -1)
    return gate / (1 + (-gate).exp()) * up


def rotary_oracle(qkv, angles, q_heads, kv_heads):
    half, turn = angles.shape[1], torch.polar(torch.ones_like(angles), angles).unsqueeze(1)
    turned = torch.complex(qkv[..., :half], qkv[..., half : 2 * half]) * turn
    q, k, _ = torch.cat([turned.real, turned.imag, qkv[..., 2 * half :]], -1).split([q_heads, kv_heads, kv_heads], 1)
    return q, k, qkv[:, q_heads + kv_heads :]


def case(name, backend, shape, dtype):
    """The operation, its oracle and their inputs. `shape` is that of the activations, with an even width."""
    k, draw = backend.kernels, partial(backend.randn, dtype=dtype)
    x, width = draw(*shape), shape[-1]
    if name == "rms_norm-offset":
        inputs = [x + 1, draw(width), draw(*shape)]
        return (
            lambda x, w, r: k.rms_norm(x, w, 1e-3, r, 1.0),
            lambda x, w, r: norm_oracle(x, w + 1, None, r, False),
            inputs,
        )
    if name.startswith("rms_norm"):
        inputs = [x + 1, draw(width), None, draw(*shape) if "residual" in name else None]
        return lambda x, w, _, r: k.rms_norm(x, w, 1e-3, r), partial(norm_oracle, center=False), inputs
    if name.startswith("layer_norm"):
        bias = None if "unbiased" in name else draw(width)
        inputs = [x + 1, draw(width), bias, draw(*shape) if "residual" in name else None]
        return lambda x, w, b, r: k.layer_norm(x, w, b, 1e-3, r), partial(norm_oracle, center=True), inputs
    if name.startswith("gelu"):
        tanh, inputs = "tanh" in name, [2 * x, draw(width) if "bias" in name else None]
        return lambda x, b: k.bias_gelu(x, b, tanh), partial(gelu_oracle, tanh=tanh), inputs
    if name == "swiglu":
        return k.swiglu, swiglu_oracle, [3 * draw(*shape[:-1], 2 * width)]
    if name == "geglu":
        return k.geglu, geglu_oracle, [3 * draw(*shape[:-1], 2 * width)]
    if name.startswith("qk_norm_rotary"):
        size, offset = min(width - width % 2, 260), float("offset" in name)
        return qk_norm_rotary_case(backend, math.prod(shape[:-1]), 3, 1, size, dtype, offset)
    return rotary_case(backend, math.prod(shape[:-1]), 3, 1, width, width // 4, dtype)


def rotary_tables(backend, tokens, half):
    positions = 100_000 + torch.arange(tokens, dtype=torch.float64)
    angles = torch.outer(positions, 1e4 ** -(torch.arange(half, dtype=torch.float64) / half))
    return angles, *(table.to(backend.device, torch.float32) for table in (angles.cos(), angles.sin()))


def qk_norm_rotary_case(backend, tokens, q_heads, kv_heads, size, dtype, offset=0.0):
    angles, cos, sin = rotary_tables(backend, tokens, size // 2)
    operation, draw = backend.kernels.qk_norm_rotary, partial(backend.randn, dtype=dtype)

    def oracle(qkv, q_weight, k_weight):
        q, k, v = qkv.split([q_heads, kv_heads, kv_heads], 1)
        q, k = (norm_oracle(x, weight + offset, None, None, False)[0] for x, weight in ((q, q_weight), (k, k_weight)))
        return rotary_oracle(torch.cat([q, k, v], 1), angles, q_heads, kv_heads)

    return (
        lambda qkv, *weights: operation(qkv, cos, sin, q_heads, kv_heads, *weights, 1e-3, offset),
        oracle,
        [draw(tokens, q_heads + 2 * kv_heads, size), draw(size), draw(size)],
    )


def rotary_case(backend, tokens, q_heads, kv_heads, size, half, dtype):
    angles, cos, sin = rotary_tables(backend, tokens, half)
    rotary = backend.kernels.rotary
    return (
        lambda qkv: rotary(qkv, cos, sin, q_heads, kv_heads),
        lambda qkv: rotary_oracle(qkv, angles, q_heads, kv_heads),
        [backend.randn(tokens, q_heads + 2 * kv_heads, size, dtype=dtype)],
    )


def results(function, inputs, arrange=lambda x: x):
    """Outputs, then gradients for a fixed random cotangent that every dtype holds exactly."""
    leaves = [None if x is None else arrange(x).detach().requires_grad_() for x in inputs]
    outputs = function(*leaves)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    generator = torch.Generator().manual_seed(1)
    cotangents = [arrange((torch.randint(-8, 9, y.shape, generator=generator) / 8).to(y)) for y in outputs]
    return [*outputs, *torch.autograd.grad(outputs, [x for x in leaves if x is not None], cotangents)]


def check(function, oracle, inputs, arrange=lambda x: x):
    dtype = inputs[0].dtype
    expected = results(oracle, [None if x is None else x.double().cpu() for x in inputs])
    for got, want in zip(results(function, inputs, arrange), expected, strict=True):
        assert got.dtype == dtype
        assert_near(got, want, dtype)


NORMS = ["rms_norm", "rms_norm-residual", "layer_norm", "layer_norm-residual", "layer_norm-unbiased"]
NAMES = [*NORMS, "gelu", "gelu-bias", "gelu-tanh", "gelu-tanh-bias", "swiglu", "rotary", "qk_norm_rotary"]
GEMMA = ["rms_norm-offset", "qk_norm_rotary-offset", "geglu"]
MAIN = ["rms_norm-residual", "layer_norm-residual", "gelu-tanh-bias", "swiglu", "rotary", "qk_norm_rotary"]


@DTYPES
@pytest.mark.parametrize("name", NAMES + GEMMA)
def test_values_and_gradients(backend, name, dtype):
    check(*case(name, backend, (2, 3, 37), dtype))


@pytest.mark.parametrize("name", MAIN)
@pytest.mark.parametrize("shape", [(1, 64), (19, 1025), (3, 8201), (0, 16)], ids=str)
def test_one_row_no_rows_and_rows_wider_than_a_block(backend, name, shape):
    check(*case(name, backend, shape, torch.float32))


def test_a_weight_offset_reaches_rows_wider_than_a_block(backend):
    check(*case("rms_norm-offset", backend, (3, 8201), torch.float32))


def test_a_weight_offset_does_not_round_a_small_weight_away(backend):
    x = backend.randn(16, 256, dtype=torch.bfloat16)
    weight = torch.full_like(x[0], 2**-8)  # In bf16, 1 + weight is 1.
    scaled, plain = (backend.kernels.rms_norm(x, w, 1e-6, None, 1.0)[0].double().norm() for w in (weight, 0 * weight))
    assert (scaled / plain).item() - 1 == pytest.approx(2**-8, rel=0.1)


def padded(x):
    wide = x.new_full((*x.shape[:-1], x.shape[-1] + 5), math.nan)
    return wide[..., 3:-2].copy_(x)


def transposed(x):
    order = tuple(reversed(range(x.dim())))
    return x.permute(order).contiguous().permute(order) if x.dim() > 1 else x.repeat_interleave(2)[::2]


@pytest.mark.parametrize("name", MAIN)
@pytest.mark.parametrize("arrange", [padded, transposed])
def test_strided_inputs_and_cotangents(backend, name, arrange):
    check(*case(name, backend, (5, 22), torch.float32), arrange)


def far_apart(x):
    """The same values with the last row beyond element 2^31, by a stride that itself fits in 32 bits."""
    if x.dim() == 1:
        return x
    stride = 2**30 + 16
    count = (len(x) - 1) * stride + x[0].numel()
    if x.is_cuda:
        memory = x.new_empty(count)
    else:  # Pages that are never touched take no memory.
        memory = torch.frombuffer(mmap.mmap(-1, count * x.itemsize, flags=mmap.MAP_PRIVATE), dtype=x.dtype)
    return memory.as_strided(x.shape, (stride, *x[0].contiguous().stride())).copy_(x)


@pytest.mark.parametrize("name", MAIN)
def test_rows_beyond_element_two_to_the_31(backend, name):
    if backend.device == "cuda" and torch.cuda.mem_get_info()[1] < 22 * 2**30:
        pytest.skip("needs 22 GiB of GPU memory")
    check(*case(name, backend, (3, 32), torch.float16), far_apart)


@pytest.mark.parametrize(
    ("q_heads", "kv_heads", "size", "half"), [(4, 4, 16, 8), (6, 2, 80, 10), (1, 1, 7, 3), (20, 5, 128, 64)]
)
def test_rotary_whole_and_partial(backend, q_heads, kv_heads, size, half):
    check(*rotary_case(backend, 3, q_heads, kv_heads, size, half, torch.float32))


def test_qk_norm_rotary_with_more_heads_than_a_block_and_more_tokens_than_programs(backend):
    check(*qk_norm_rotary_case(backend, 11, 10, 2, 128, torch.float32))


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
def test_norm_statistics_do_not_overflow_fp16(backend, name):
    function, oracle, (x, *others) = case(name, backend, (4, 64), torch.float16)
    check(function, oracle, [x * 1000, *others])


@pytest.mark.parametrize("name", ["rms_norm-residual", "layer_norm-residual"])
@pytest.mark.parametrize("used", [0, 1])
def test_norm_with_one_output_unused(backend, name, used):
    function, oracle, (x, weight, bias, residual) = case(name, backend, (4, 10), torch.float32)
    wide = [None if p is None else p.double().cpu() for p in (weight, bias)]
    check(lambda x, r: function(x, weight, bias, r)[used], lambda x, r: oracle(x, *wide, r)[used], [x, residual])


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm", "gelu-bias"])
def test_weight_gradients_of_many_rows_are_accurate_and_repeatable(backend, name):
    function, oracle, inputs = case(name, backend, (130 if "gelu" in name else 2100, 8), torch.float16)
    check(function, oracle, inputs)
    assert all(map(torch.equal, results(function, inputs), results(function, inputs)))


@pytest.mark.parametrize("name", ["rms_norm", "gelu", *MAIN, *GEMMA])
def test_compiles_to_one_graph(backend, name):
    function, oracle, inputs = case(name, backend, (5, 12), torch.float32)
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    check(compiled, oracle, inputs)
    if "rotary" not in name:  # Those cases hold tables of one length.
        check(compiled, oracle, case(name, backend, (7, 12), torch.float32)[2])
