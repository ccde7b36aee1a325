"""Compiles every kernel for real GPUs, with the arguments of a real launch, and checks for register spills."""

import importlib
import re
import subprocess

import pytest
import torch

from megalm_kernels.choice import OPERATIONS
from megalm_kernels.probes import PROBES
from support.kernel_backends import INTERPRETED, triton_kernels

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(INTERPRETED, reason="TRITON_INTERPRET is set")

TARGETS = {"sm_80": ("cuda", 80, 32), "sm_90": ("cuda", 90, 32), "gfx942": ("hip", "gfx942", 64)}
TYPES = {torch.float32: "*fp32", torch.float16: "*fp16", torch.bfloat16: "*bf16", torch.int64: "*i64"}
TYPES[torch.int32] = "*i32"
# Each target's name in the grouped matmuls' table of tiles, and the least shared memory of a GPU with those tiles.
ARCHITECTURES = {"sm_80": ("nvidia", 64 << 10), "sm_90": ("hopper", 227 << 10), "gfx942": ("amd", 64 << 10)}
MODULES = {*(module for module, _ in OPERATIONS.values()), "grouped_matmul"}

# The widths with the highest register pressure (Llama 70B, GPT-3), which also reach every kernel.
HARDEST = {
    "rms_norm": [8192],
    "layer_norm": [8192, 12288],
    "bias_gelu": [3072],
    "swiglu": [14336],
    "geglu": [21504],
    "rotary": [(32, 8, 128, 64)],
    "decode_attention": [128],
    "qk_norm_rotary": [(64, 8, 128, 64)],
    "loss": [128256],
    "adamw": [1 << 28, (1 << 32) + 64],
    "experts": [14336],
    "permute": [4096],
    "combine": [4096],
}
OTHERS = {
    "rms_norm": [576, 2048, 4096, 5120, 16384],
    "layer_norm": [128, 768, 1600, 2560, 6144],
    "bias_gelu": [6400],
    "swiglu": [1376],
    "geglu": [6912],
    "rotary": [(9, 3, 64, 32), (32, 32, 80, 10), (8, 8, 256, 32)],
    "decode_attention": [64, 80, 256],
    "qk_norm_rotary": [(16, 8, 64, 32), (5, 1, 80, 40), (16, 8, 256, 128)],
    "loss": [4000, 50304, 50257],
    "adamw": [12345],
    "experts": [768, 176],
    "permute": [16, 2880],
    "combine": [16, 2880],
}


def launches(monkeypatch, name, width, dtype):
    """The kernels and arguments of one forward and backward pass, recorded on the meta device."""
    operation, seen = getattr(triton_kernels(), OPERATIONS[name][1]), []
    for module in MODULES:
        monkeypatch.setattr(f"megalm_kernels.gpu.{module}.launch", lambda run, _, *a, **k: seen.append((run, a, k)))

    def draw(*shape):
        return torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)

    if name.endswith("rotary"):
        q_heads, kv_heads, size, half = width
        table = torch.empty(16, half, device="meta")
        norm = () if name == "rotary" else (draw(size), draw(size), 1e-6)
        outputs = operation(draw(16, q_heads + 2 * kv_heads, size), table, table, q_heads, kv_heads, *norm)
        torch.autograd.backward(outputs, [torch.empty_like(y) for y in outputs])
    else:
        PROBES[name](operation, draw, width)
    return seen


def compile_kernel(kernel, args, keywords, target):
    """Specialises as a launch does: None and 1 become constants, and multiples of 16 are known to be aligned."""
    keywords = dict(keywords)
    options = {name: keywords.pop(name) for name in ("num_warps", "num_stages") if name in keywords}
    values = dict(zip(kernel.arg_names, args, strict=False)) | keywords
    signature, constants, attributes = {}, {}, {}
    for index, parameter in enumerate(kernel.params):
        name, value, special = parameter.name, values[parameter.name], not parameter.do_not_specialize
        if parameter.is_constexpr or value is None or (type(value) is int and value == 1 and special):
            signature[name], constants[name] = "constexpr", value
        elif isinstance(value, float):
            signature[name] = "fp32"
        else:
            pointer = isinstance(value, torch.Tensor)
            signature[name] = TYPES[value.dtype] if pointer else "i32" if value < 2**31 else "i64"
            if special and not parameter.do_not_specialize_on_alignment and (pointer or value % 16 == 0):
                attributes[(index,)] = [["tt.divisibility", 16]]
    source = triton.compiler.ASTSource(kernel, signature, constants, attributes)
    return triton.compile(source, triton.backends.compiler.GPUTarget(*TARGETS[target]), options)


def spilled_bytes(compiled, folder):
    if "amdgcn" in compiled.asm:
        return int(re.search(r"\.private_segment_fixed_size:\s*(\d+)", compiled.asm["amdgcn"])[1])
    (folder / "kernel.cubin").write_bytes(compiled.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", folder / "kernel.cubin"]
    usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return sum(int(re.search(rf"{kind}:(\d+)", usage)[1]) for kind in ("STACK", "LOCAL"))


def spills(monkeypatch, folder, name, widths, dtype, target):
    found, (architecture, shared_memory) = {}, ARCHITECTURES[target]
    monkeypatch.setattr("megalm_kernels.gpu.grouped_matmul._architecture", lambda _: architecture)
    for width in widths:
        for index, (kernel, args, keywords) in enumerate(launches(monkeypatch, name, width, dtype)):
            compiled = compile_kernel(kernel, args, keywords, target)
            assert compiled.metadata.shared <= shared_memory, kernel.__name__
            if count := spilled_bytes(compiled, folder):
                found[kernel.__name__, width, index] = count
    return found


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n == "experts")) for n in OPERATIONS])
def test_no_spills_at_the_hardest_widths(monkeypatch, tmp_path, name, target):
    assert not spills(monkeypatch, tmp_path, name, HARDEST[name], torch.bfloat16, target)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", OPERATIONS)
def test_no_spills_at_other_widths_and_dtypes(monkeypatch, tmp_path, name, target):
    assert not spills(monkeypatch, tmp_path, name, OTHERS[name], torch.bfloat16, target)
    for dtype in (torch.float16, torch.float32):
        assert not spills(monkeypatch, tmp_path, name, HARDEST[name][:1], dtype, target)


def test_those_widths_reach_every_kernel(monkeypatch):
    modules = [importlib.import_module(f"megalm_kernels.gpu.{module}") for module in MODULES]
    defined = {name for module in modules for name in vars(module) if name.endswith("_kernel")}
    calls = [launches(monkeypatch, name, width, torch.bfloat16) for name in HARDEST for width in HARDEST[name]]
    assert {kernel.__name__ for call in calls for kernel, _, _ in call} == defined


def test_a_spill_is_noticed(monkeypatch, tmp_path):
    kernel, args, keywords = launches(monkeypatch, "layer_norm", 2048, torch.bfloat16)[-1]
    assert spilled_bytes(compile_kernel(kernel, args, keywords | {"num_warps": 1}, "sm_80"), tmp_path) > 0
