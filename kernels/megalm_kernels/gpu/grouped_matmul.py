# mypy: allow-untyped-defs, allow-incomplete-defs
"""Grouped matmuls in Triton. They read the groups' sizes on the device, so the host never waits for them.

torch's grouped matmul does that only for bf16 on Hopper and later, and cannot add a weight gradient to fp32.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from megalm_kernels.gpu.launch import cdiv, launch, power_of_two, unit_stride
from megalm_kernels.routes import Routes

THIN_ROWS = 16  # Up to this many rows in an average group, as in decoding, reading the weights takes all the time.
BAND = tl.constexpr(8)  # So many row tiles go through the columns together, and share the weights in the L2 cache.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


class Tiles(NamedTuple):
    """A program computes M x N outputs, in steps of K."""

    M: int
    N: int
    K: int
    num_warps: int
    num_stages: int


THIN = Tiles(16, 64, 64, 4, 2)
FP32 = Tiles(64, 64, 16, 4, 2)
# For 16-bit operands. Each is the largest that fits the registers and shared memory of all the GPUs of its kind.
LARGE = {"hopper": Tiles(128, 256, 64, 8, 3), "nvidia": Tiles(128, 128, 32, 8, 3), "amd": Tiles(128, 128, 64, 8, 2)}


@functools.cache
def _architecture(device: torch.device) -> str:
    if torch.version.hip:
        return "amd"
    return "hopper" if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] in (9, 10) else "nvidia"


def _tiles(operand: Tensor) -> Tiles:
    return FP32 if operand.dtype == torch.float32 else LARGE[_architecture(operand.device)]


@triton.jit
def _dot(a, b, total):
    if INTERPRETED:  # The interpreter's bf16 dot is wrong.
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit(do_not_specialize=["groups", "row_tiles"])
def _grouped_matmul_kernel(
    a,
    a_stride,
    sources,
    b,
    b_group_stride,
    b_k_stride,
    b_n_stride,
    out,
    offsets,
    groups,
    row_tiles,
    width,
    depth,
    GROUPS: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
):
    """Each group's rows fill whole tiles. `row_tiles` is an upper bound, and a program beyond the last does nothing."""
    in_band = BAND * tl.cdiv(width, N)
    band_start = tl.program_id(0) // in_band * BAND
    band_size = tl.minimum(row_tiles - band_start, BAND)
    row_tile = band_start + tl.program_id(0) % in_band % band_size
    column_tile = tl.program_id(0) % in_band // band_size

    numbers = tl.arange(0, GROUPS)
    sizes = tl.load(offsets + numbers + 1, numbers < groups, 0) - tl.load(offsets + numbers, numbers < groups, 0)
    tiles = tl.cdiv(sizes, M)
    earlier = tl.cumsum(tiles, 0) <= row_tile
    group = tl.sum(earlier.to(tl.int32), 0)
    if group >= groups:
        return
    stop = tl.load(offsets + group + 1)
    rows = tl.load(offsets + group) + (row_tile - tl.sum(tl.where(earlier, tiles, 0), 0)) * M + tl.arange(0, M)
    columns = column_tile * N + tl.arange(0, N)

    read = tl.minimum(rows, stop - 1)  # A short tile repeats its group's last row, and does not store the repeats.
    if sources is not None:
        read = tl.load(sources + read)
    steps = tl.arange(0, K)
    a_tile = a + read.to(tl.int64)[:, None] * a_stride + steps[None, :]
    b_tile = b + group.to(tl.int64) * b_group_stride
    b_tile += steps[:, None] * b_k_stride + columns.to(tl.int64)[None, :] * b_n_stride
    total = tl.zeros([M, N], tl.float32)
    for done in range(0, depth, K):
        left = tl.load(a_tile, steps[None, :] < depth - done, 0.0)
        right = tl.load(b_tile, (steps[:, None] < depth - done) & (columns[None, :] < width), 0.0)
        total = _dot(left, right, total)
        a_tile += K
        b_tile += K * b_k_stride
    mask = (rows[:, None] < stop) & (columns[None, :] < width)
    tl.store(out + rows.to(tl.int64)[:, None] * width + columns[None, :], total.to(out.dtype.element_ty), mask)


@triton.jit
def _grouped_wgrad_kernel(out, a, b, offsets, height, width, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    """One program owns a tile of one group's gradient, so the sum has one order. An empty group is left untouched."""
    group = tl.program_id(1)
    start = tl.load(offsets + group)
    size = tl.load(offsets + group + 1) - start
    if size == 0:
        return
    rows = tl.program_id(0) // tl.cdiv(width, N) * M + tl.arange(0, M)
    columns = tl.program_id(0) % tl.cdiv(width, N) * N + tl.arange(0, N)
    steps = tl.arange(0, K)
    a_tile = a + start.to(tl.int64) * height + (steps[:, None] * height + rows[None, :])
    b_tile = b + start.to(tl.int64) * width + (steps[:, None] * width + columns[None, :])
    total = tl.zeros([M, N], tl.float32)
    for done in range(0, size, K):
        left = tl.load(a_tile, (steps[:, None] < size - done) & (rows[None, :] < height), 0.0)
        right = tl.load(b_tile, (steps[:, None] < size - done) & (columns[None, :] < width), 0.0)
        total = _dot(tl.trans(left), right, total)
        a_tile += K * height
        b_tile += K * width
    tile = out + (group.to(tl.int64) * height + rows[:, None]) * width + columns[None, :]
    mask = (rows[:, None] < height) & (columns[None, :] < width)
    tl.store(tile, tl.load(tile, mask) + total, mask)


def grouped_matmul(a: Tensor, b: Tensor, routes: Routes, by_token: bool = False) -> Tensor:
    """Multiplies each row by its group's matrix in `b` [groups, K, N]. `by_token` reads the rows from their tokens."""
    a = unit_stride(a)
    rows, (groups, depth, width) = len(routes.order), b.shape
    out = a.new_empty((rows, width))
    tiles = THIN if rows <= THIN_ROWS * groups else _tiles(a)
    row_tiles = min(rows, rows // tiles.M + groups)
    arguments = (a, a.stride(0), routes.tokens if by_token else None, b, *b.stride(), out, routes.offsets)
    grid = (row_tiles * cdiv(width, tiles.N),)
    sizes = (groups, row_tiles, width, depth)
    launch(_grouped_matmul_kernel, grid, *arguments, *sizes, GROUPS=power_of_two(max(groups, 2)), **tiles._asdict())
    return out


def add_grouped_products(out: Tensor, a: Tensor, b: Tensor, routes: Routes) -> None:
    """out[g] += a[rows of g].T @ b[rows of g], for an fp32 `out`. All three are contiguous."""
    groups, height, width = out.shape
    tiles = _tiles(a)
    tiles = tiles._replace(N=min(tiles.N, 128))  # The old gradient needs registers beside the new one.
    grid = (cdiv(height, tiles.M) * cdiv(width, tiles.N), groups if len(a) else 0)
    launch(_grouped_wgrad_kernel, grid, out, a, b, routes.offsets, height, width, **tiles._asdict())
