"""The choice between the torch and the Triton version of each operation."""

import importlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megalm_kernels import adamw, decode, experts, gelu, loss, matmul, norms, rotary, routes, swiglu
from megalm_kernels.attention import attention
from megalm_kernels.probes import cause_of, check_close, run_probe
from megalm_kernels.rotary import qk_norm_rotary
from megalm_kernels.swiglu import geglu

MODES = ("auto", "triton", "torch")

# Operation name (a key of select's `widths`): its module in megalm_kernels.gpu, and its function and field of Kernels.
OPERATIONS = {
    "rms_norm": ("norms", "rms_norm"),
    "layer_norm": ("norms", "layer_norm"),
    "bias_gelu": ("gelu", "bias_gelu"),
    "swiglu": ("swiglu", "swiglu"),
    "geglu": ("swiglu", "geglu"),
    "rotary": ("rotary", "rotary"),
    "decode_attention": ("decode", "decode_attention"),
    "qk_norm_rotary": ("qk_norm_rotary", "qk_norm_rotary"),
    "loss": ("loss", "blocked_loss"),
    "adamw": ("adamw", "adamw"),
    "experts": ("experts", "experts"),
    "permute": ("routes", "permute"),
    "combine": ("routes", "combine"),
}

Failures = dict[str, str]  # For each operation whose Triton version failed, where and why.


class KernelError(RuntimeError):
    """The kernels that were asked for cannot run here."""


@dataclass(frozen=True)
class Kernels:
    """The operations that a model calls. The defaults are the torch versions, which run anywhere."""

    rms_norm: Callable[..., tuple[Tensor, Tensor]] = norms.rms_norm
    layer_norm: Callable[..., tuple[Tensor, Tensor]] = norms.layer_norm
    bias_gelu: Callable[..., Tensor] = gelu.bias_gelu
    swiglu: Callable[..., Tensor] = swiglu.swiglu
    rotary: Callable[..., tuple[Tensor, Tensor, Tensor]] = rotary.rotary
    blocked_loss: Callable[..., tuple[Tensor, Tensor | None]] = loss.blocked_loss
    linear: Callable[..., Tensor] = matmul.linear
    summary: str = "torch"
    notices: tuple[str, ...] = ()
    adamw: Callable[..., None] = adamw.adamw
    decode_attention: Callable[..., Tensor] = decode.decode_attention
    attention: Callable[..., Tensor] = attention
    qk_norm_rotary: Callable[..., tuple[Tensor, Tensor, Tensor]] = qk_norm_rotary
    experts: Callable[..., Tensor] = experts.experts
    permute: Callable[..., Tensor] = routes.permute
    combine: Callable[..., Tensor] = routes.combine
    geglu: Callable[..., Tensor] = geglu


def select(
    mode: str,
    device: torch.device | str,
    dtype: torch.dtype,
    widths: Mapping[str, int],
    agree: Callable[[Failures], Failures] = lambda failures: failures,
) -> Kernels:
    """Choose the Triton or torch version of each operation in `widths`, by testing Triton's at that width on `device`.

    If the test fails, mode "auto" falls back to torch with a notice, and mode "triton" raises KernelError.
    In mode "auto" on a GPU, `agree` turns this process's failures into those of all that must compute the same bits.
    """
    if mode not in MODES:
        raise ValueError(f"unknown kernel mode {mode!r}: use one of {', '.join(MODES)}")
    if unknown := sorted(set(widths) - set(OPERATIONS)):
        raise ValueError(f"unknown operations {', '.join(unknown)}: use any of {', '.join(OPERATIONS)}")
    device = torch.device(device)
    notices = matmul.accumulation_notices(dtype, device)
    if mode == "torch" or (mode == "auto" and device.type != "cuda"):
        return Kernels(notices=notices)
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise KernelError(
            f"--kernels triton needs a GPU, and this run is on {device.type}. "
            "Use --kernels auto, or set TRITON_INTERPRET=1 to run them slowly in Triton's interpreter."
        )
    passed: dict[str, Any] = {}
    failures: Failures = {}
    for name, width in widths.items():
        try:
            passed[name] = _checked_triton_version(name, width, device, dtype)
        except Exception as error:  # Triton's compiler, its C compiler and the driver share no exception class.
            cause = cause_of(error)
            if mode == "triton":
                raise KernelError(
                    f"Triton's {name} (width {width}, {dtype}) cannot run on {device} ({cause}). "
                    "Use --kernels auto to run it in torch."
                ) from error
            failures[name] = f"on {device} ({cause})"
    if mode == "auto":
        failures = agree(failures)
    for failure in dict.fromkeys(failures.values()):
        names = ", ".join(name for name in failures if failures[name] == failure)
        notices += (f"Using torch for {names}: Triton failed {failure}.",)
    versions = {"Triton": [name for name in widths if name not in failures], "torch": list(failures)}
    return Kernels(
        **{OPERATIONS[name][1]: passed[name] for name in versions["Triton"]},
        summary="; ".join(f"{kind} for {', '.join(names)}" for kind, names in versions.items() if names) or "torch",
        notices=notices,
    )


def _checked_triton_version(name: str, width: int, device: torch.device, dtype: torch.dtype) -> Callable[..., Any]:
    module, function = OPERATIONS[name]
    candidate = getattr(importlib.import_module(f"megalm_kernels.gpu.{module}"), function)
    results = run_probe(name, candidate, width, device, dtype)
    expected = run_probe(name, getattr(Kernels(), function), width, device, dtype)
    check_close(results, expected)
    return candidate
