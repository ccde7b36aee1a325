# mypy: allow-untyped-defs, allow-incomplete-defs
"""Moves rows between the tokens' order and the sorted one, in Triton. Neither direction uses atomics."""

import triton
import triton.language as tl
from torch import Tensor

from megalm_kernels.gpu.launch import cdiv, launch, power_of_two, unit_stride
from megalm_kernels.routes import Routes

BLOCK = 1024


@triton.jit
def _permute_kernel(x, stride, places, out, width, PICKS: tl.constexpr, BLOCK: tl.constexpr):
    """Reads a token once, and writes it to each of its rows."""
    token = tl.program_id(0).to(tl.int64)
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + token * stride + cols, cols < width)
    for pick in tl.static_range(PICKS):
        row = tl.load(places + token * PICKS + pick).to(tl.int64)
        tl.store(out + row * width + cols, values, cols < tl.where(row >= 0, width, 0))


@triton.jit
def _combine_kernel(rows, stride, places, out, width, PICKS: tl.constexpr, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for pick in tl.static_range(PICKS):
        row = tl.load(places + token * PICKS + pick).to(tl.int64)
        total += tl.load(rows + row * stride + cols, cols < tl.where(row >= 0, width, 0), 0.0).to(tl.float32)
    tl.store(out + token * width + cols, total, cols < width)


def _run(kernel, source: Tensor, routes: Routes, length: int) -> Tensor:
    source = unit_stride(source)
    width = source.shape[1]
    out = source.new_empty((length, width))
    if not len(routes.order):  # An empty tensor has no address to give to a kernel.
        return out.zero_()
    tokens, picks = routes.picks.shape
    block = min(BLOCK, power_of_two(width))
    grid = (tokens, cdiv(width, block))
    launch(kernel, grid, source, source.stride(0), routes.places, out, width, PICKS=picks, BLOCK=block, num_warps=4)
    return out


def permute(x: Tensor, routes: Routes) -> Tensor:
    return _run(_permute_kernel, x, routes, len(routes.order))


def combine(rows: Tensor, routes: Routes) -> Tensor:
    return _run(_combine_kernel, rows, routes, len(routes.picks))
