import subprocess
import sys
from pathlib import Path

import pytest
import torch

import megalm_kernels
from megalm_kernels import Kernels, choice, select
from megalm_kernels.choice import KernelError
from support.kernel_backends import BACKENDS, DTYPES, triton_kernels

WIDTHS = {"rms_norm": 24, "layer_norm": 24, "bias_gelu": 40, "swiglu": 40, "rotary": 8, "loss": 50, "adamw": 64}
WIDTHS |= {"decode_attention": 8, "qk_norm_rotary": 8, "experts": 8, "permute": 8, "combine": 8, "geglu": 8}


@BACKENDS
@DTYPES
def test_each_mode_gives_its_version(backend, dtype):
    state = torch.get_rng_state()
    with torch.no_grad():
        kernels = select(backend.version, backend.device, dtype, WIDTHS)
    assert kernels == Kernels(**{**vars(backend.kernels), "summary": kernels.summary})
    assert kernels.summary.lower().startswith(backend.version)
    assert torch.equal(state, torch.get_rng_state())


def test_the_cpu_path_never_imports_triton():
    code = (
        "import sys, torch, megalm_kernels\n"
        "assert megalm_kernels.select('auto', 'cpu', torch.float32, {'loss': 8}).summary == 'torch'\n"
        "assert not any(name.startswith(('triton', 'megalm_kernels.gpu')) for name in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=Path(megalm_kernels.__file__).parents[1], check=True)


def test_triton_on_a_cpu_is_refused(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(KernelError, match=r"needs a GPU.*--kernels auto"):
        select("triton", "cpu", torch.float32, WIDTHS)


@pytest.mark.parametrize(("mode", "widths"), [("fast", {}), ("auto", {"softmax": 4})])
def test_unknown_names_are_refused(mode, widths):
    with pytest.raises(ValueError, match="unknown"):
        select(mode, "cpu", torch.float32, widths)


@pytest.fixture
def pretend_gpu(monkeypatch):
    """Probes run on the CPU, where a working rms_norm stands in for Triton's."""
    triton_kernels()
    run_probe = choice.run_probe
    monkeypatch.setattr(choice, "run_probe", lambda name, op, width, _, dtype: run_probe(name, op, width, "cpu", dtype))
    monkeypatch.setattr("megalm_kernels.gpu.norms.rms_norm", lambda *args: Kernels().rms_norm(*args))


def fails_to_compile(gate_up):
    raise OSError("at 3:4\nout of shared memory")


def wrong_backward(gate_up):
    y = Kernels().swiglu(gate_up)
    return 2 * y - y.detach()


@pytest.mark.parametrize(("broken", "cause"), [(fails_to_compile, "out of shared memory"), (wrong_backward, "differs")])
def test_a_failing_kernel_falls_back_alone_or_is_an_error(pretend_gpu, monkeypatch, broken, cause):
    monkeypatch.setattr("megalm_kernels.gpu.swiglu.swiglu", broken)
    widths = {"rms_norm": 8, "swiglu": 8}
    kernels = select("auto", "cuda", torch.float32, widths)
    assert kernels.swiglu is Kernels().swiglu and kernels.rms_norm is not Kernels().rms_norm
    assert kernels.summary == "Triton for rms_norm; torch for swiglu"
    (notice,) = kernels.notices
    assert "swiglu" in notice and cause in notice and "\n" not in notice
    with pytest.raises(KernelError, match=f"swiglu.*{cause}.*--kernels auto"):
        select("triton", "cuda", torch.float32, widths)
