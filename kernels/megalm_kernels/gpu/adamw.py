# mypy: allow-untyped-defs, allow-incomplete-defs
"""Gradient clipping, AdamW, the cast to the compute dtype and zeroing, in one pass over memory in Triton."""

import math

import triton
import triton.language as tl
from torch import Tensor

from megalm_kernels.adamw import AdamWStep
from megalm_kernels.gpu.launch import cdiv, launch

BLOCK = 1024


@triton.jit
def _bias_correction(log_beta, number):
    """1 - beta^number. Where the subtraction would cancel most of fp32's digits, it is a Taylor series."""
    x = tl.maximum(log_beta * number, -100.0)
    series = -x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4 * (1 + x / 5 * (1 + x / 6)))))
    return tl.where(x > -0.25, series, 1 - tl.exp(x))


@triton.jit
def _adamw_kernel(
    master,
    grad,
    exp_avg,
    exp_avg_sq,
    weights,
    number,
    divisor,
    found_inf,
    size,
    lr,
    decay,
    eps,
    beta1,
    one_minus_beta1,
    log_beta1,
    beta2,
    one_minus_beta2,
    log_beta2,
    ZERO_GRAD: tl.constexpr,
    BLOCK: tl.constexpr,
):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = at < size
    if tl.load(found_inf) == 0:
        g = tl.load(grad + at, mask) / tl.load(divisor)
        mean = beta1 * tl.load(exp_avg + at, mask) + one_minus_beta1 * g
        square = beta2 * tl.load(exp_avg_sq + at, mask) + one_minus_beta2 * g * g
        count = tl.load(number)
        denominator = tl.sqrt(square) / tl.sqrt(_bias_correction(log_beta2, count)) + eps
        updated = decay * tl.load(master + at, mask) - lr / _bias_correction(log_beta1, count) * (mean / denominator)
        tl.store(exp_avg + at, mean, mask)
        tl.store(exp_avg_sq + at, square, mask)
        tl.store(master + at, updated, mask)
        if weights is not None:
            tl.store(weights + at, updated, mask)
    if ZERO_GRAD:
        tl.debug_barrier()  # The compiler may give this store's elements to other threads than those that load them.
        tl.store(grad + at, 0.0, mask)


def _forms(beta: float) -> tuple[float, float, float]:
    """beta, 1 - beta and log(beta), each rounded to fp32 only after it is computed."""
    return float(beta), 1.0 - beta, math.log(max(beta, 1e-30))


def adamw(
    master: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    step: AdamWStep,
    weights: Tensor | None = None,
    zero_grad: bool = False,
) -> None:
    tensors = (master, grad, exp_avg, exp_avg_sq, weights)
    if not all(tensor is None or (tensor.shape == master.shape and tensor.is_contiguous()) for tensor in tensors):
        raise ValueError("adamw needs contiguous tensors of one shape")
    launch(
        _adamw_kernel,
        (cdiv(master.numel(), BLOCK),),
        *tensors,
        step.number,
        step.divisor,
        step.found_inf,
        master.numel(),
        float(step.lr),
        1.0 - step.lr * step.weight_decay,
        float(step.eps),
        *_forms(step.beta1),
        *_forms(step.beta2),
        ZERO_GRAD=zero_grad,
        BLOCK=BLOCK,
        num_warps=4,
    )
