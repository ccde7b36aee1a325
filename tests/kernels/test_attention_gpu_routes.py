"""Tests the choice among the GPU attention kernels and the indexing around them, on the CPU."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megalm_kernels.attention import attention, batched, candidates, varlen
from megalm_kernels.attention.batched import CUDNN, EFFICIENT
from megalm_kernels.attention.blocked import BLOCKED
from megalm_kernels.attention.dropout import NO_DROPOUT
from megalm_kernels.attention.kernel import Options
from megalm_kernels.attention.selection import AttentionChoice, AttentionNeeds, checked_choice, select_attention
from megalm_kernels.attention.varlen import FLASH_2, FLASH_3, FLASH_4
from support import gpu_attention
from support.attention import GPU, WINDOWS, assert_matches_oracle, inputs, layouts, segments_of
from support.gpu_attention import stand_ins

HOPPER = (CUDNN, FLASH_3, FLASH_4, FLASH_2, EFFICIENT, BLOCKED)


def using(*kernels):
    return functools.partial(attention, kernels=",".join(kernel.name for kernel in kernels))


def compiled(attend):
    torch._dynamo.reset()
    return torch.compile(attend, backend="aot_eager", fullgraph=True)


@pytest.mark.parametrize(
    ("kernel", "hip", "rate"),
    [
        *((kernel, None, rate) for kernel in (FLASH_2, EFFICIENT) for rate in (0.0, 0.3)),
        *((kernel, None, 0.0) for kernel in (FLASH_3, FLASH_4)),
        *((EFFICIENT, "7.0", rate) for rate in (0.0, 0.3)),
    ],
    ids=lambda value: getattr(value, "name", value),
)
@settings(max_examples=15)
@given(layout=layouts(), heads=st.sampled_from([(2, 2), (4, 2), (3, 1)]), window=WINDOWS)
def test_routes_match_a_dense_mask(kernel, hip, rate, layout, heads, window):
    state = torch.get_rng_state()
    with stand_ins() as patch:
        patch.setattr(torch.version, "hip", hip)
        tensors, segments = inputs(layout, *heads, 96, torch.float64), segments_of(layout).to("cuda")
        assert_matches_oracle(tensors, layout, segments, rate, window, 0.2, using(kernel, BLOCKED))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("window", [2, 3, 8])
@pytest.mark.parametrize("layout", [[(12, 9), (5, 0), (2, 2)], [(12, 0)] * 2, [(1, 0)] * 3], ids=str)
def test_flash_attentions_window_ends_at_the_right_key(layout, window):
    with stand_ins():
        segments = segments_of(layout).to("cuda")
        assert_matches_oracle(inputs(layout), layout, segments, window=window, attend=using(FLASH_2))


@pytest.mark.parametrize("how", [lambda attend: attend, compiled], ids=["eager", "compiled"])
def test_each_mask_gets_the_fastest_kernel_that_takes_it(how):
    def recorded(name):
        return lambda *args, **kwargs: ran.append(name) or getattr(gpu_attention, name)(*args, **kwargs)

    ran, attend = [], how(using(*HOPPER))
    with stand_ins(**{name: recorded(name) for name in ("cudnn_forward", "flash3_forward", "flash_forward")}):
        for layout, rate, window, expected in [
            ([(128, 0)] * 2, 0.0, None, "cudnn_forward"),
            ([(200, 0), (56, 0)], 0.0, None, "flash3_forward"),
            ([(128, 9)] * 2, 0.0, None, "flash3_forward"),
            ([(64, 0)] * 4, 0.0, None, "flash3_forward"),
            ([(128, 0)] * 2, 0.0, 128, "cudnn_forward"),
            ([(256, 0)], 0.0, 128, "flash3_forward"),
            ([(128, 0)] * 2, 0.3, None, "flash_forward"),
        ]:
            ran.clear()
            tensors, segments = inputs(layout, size=128), segments_of(layout).to("cuda")
            assert_matches_oracle(tensors, layout, segments, rate, window, attend=attend)
            assert set(ran) == {expected}


@pytest.mark.parametrize("kernel", [CUDNN, FLASH_2], ids=lambda kernel: kernel.name)
def test_the_calls_fit_torchs_own_meta_kernels(kernel):
    """The meta kernel of memory-efficient attention's backward pass does not match its own schema."""
    with stand_ins():
        segments = segments_of([(128, 0)] * 2).to("cuda")
    q, k, v, grad = inputs([(256, 0)], size=64, dtype=torch.bfloat16, device="meta")
    options = Options(0.1, None if kernel is CUDNN else 16, NO_DROPOUT)
    out, lse = kernel.forward(q, k, v, segments, options)
    grads = kernel.backward(grad.contiguous(), q, k, v, out, lse, segments, options)
    assert (lse.shape, lse.dtype) == ((256, 4), torch.float32)
    assert [x.shape for x in (out, *grads)] == [x.shape for x in (q, q, k, v)]


@pytest.mark.parametrize("size", [13, 16])
def test_heads_are_padded_and_aligned(size):
    def checked(q, k, v, *args, **kwargs):
        seen.extend(n % 8 for x in (q, k, v) for n in (x.shape[2], x.storage_offset(), *x.stride()[:2]))
        return gpu_attention.flash_forward(q, k, v, *args, **kwargs)

    seen, layout = [], [(20, 0), (12, 9)]
    with stand_ins(flash_forward=checked) as patch:
        patch.setattr(torch.Tensor, "is_cuda", True)
        misaligned = [x[:, :, 1:] for x in inputs(layout, size=size + 1, dtype=torch.float64)]
        assert_matches_oracle(misaligned, layout, segments_of(layout).to("cuda"), attend=using(FLASH_2))
    assert set(seen) == {0}


def test_a_run_too_large_for_one_launch_is_cut():
    layout = [(6, 3)] * 5
    with stand_ins() as patch:
        patch.setattr(batched, "MAX_GRID", 2)
        tensors = inputs(layout, size=32, dtype=torch.float64)
        assert_matches_oracle(tensors, layout, segments_of(layout), 0.3, attend=using(EFFICIENT))


def test_a_micro_batch_that_a_kernel_cannot_index_is_warned_of(monkeypatch):
    monkeypatch.setattr(varlen, "MAX_GRID", 2)
    layout = [(6, 3)] * 3
    with pytest.warns(UserWarning, match="FlashAttention-2 cannot index"):
        assert_matches_oracle(inputs(layout), layout, segments_of(layout), attend=using(FLASH_2, BLOCKED))


def test_segments_left_on_the_host_are_refused():
    with pytest.raises(ValueError, match=r"segments\.to\(device\)"):
        using(FLASH_2)(*inputs([(5, 0)])[:3], segments_of([(4, 0), (1, 0)]))


def needs(window=None, dropout=0.0):
    return AttentionNeeds(heads=4, group=2, head_size=64, windows={None, window}, dropout=dropout)


@pytest.mark.parametrize(
    ("major", "dtype", "installed", "model", "packed", "described"),
    [
        (9, torch.bfloat16, "", needs(), False, "cuDNN"),
        (9, torch.bfloat16, "", needs(), True, "FlashAttention-2"),
        (9, torch.bfloat16, "34", needs(), True, "FlashAttention-3"),
        (9, torch.bfloat16, "4", needs(), True, "FlashAttention-4"),
        (9, torch.bfloat16, "3", needs(512), False, "cuDNN, and FlashAttention-3 in sliding windows"),
        (9, torch.bfloat16, "3", needs(4096), False, "cuDNN"),
        (9, torch.bfloat16, "3", needs(dropout=0.1), False, "FlashAttention-2"),
        (10, torch.bfloat16, "34", needs(), True, "FlashAttention-4"),
        (8, torch.float16, "34", needs(), False, "FlashAttention-2"),
        (9, torch.float32, "34", needs(), True, "memory-efficient attention"),
        (
            7,
            torch.float16,
            "",
            needs(512),
            True,
            "memory-efficient attention, and blocked attention in sliding windows with prefixes",
        ),
        (7, torch.bfloat16, "", needs(), False, "blocked attention"),
        (
            None,
            torch.bfloat16,
            "34",
            needs(512),
            False,
            "memory-efficient attention, and FlashAttention-2 in sliding windows",
        ),
    ],
)
def test_the_choice_of_gpu_kernel(monkeypatch, major, dtype, installed, model, packed, described):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major, 0))
    monkeypatch.setattr(torch.version, "hip", None if major else "7.0")
    monkeypatch.setattr(candidates, "_torch_offers_cudnn", lambda *_: True)
    monkeypatch.setattr(candidates, "find_spec", lambda name: "3" in installed)
    monkeypatch.setattr(candidates, "distributions", lambda name: ["4" in installed])
    ranked = functools.partial(candidates.candidates.__wrapped__, torch.device("cuda"), dtype, 64, bool(model.dropout))
    assert AttentionChoice(model, ranked(packages=True)).describe(4096, packed) == described
    assert not {FLASH_3, FLASH_4} & set(ranked(packages=False))


@pytest.mark.skipif(torch.backends.cuda.is_built() and not torch.cuda.is_available(), reason="needs a CUDA driver")
def test_torch_is_asked_about_cudnn_in_a_form_that_it_takes():
    assert not candidates._torch_offers_cudnn(torch.device("cpu"), torch.float16, 64)


def without(keyword, function):
    return lambda *args, **kwargs: function(*args, **kwargs | {keyword: None})


def not_built(*args, **kwargs):
    raise ImportError("undefined symbol")


def another_mask(*args, **kwargs):
    return gpu_attention.flash_backward(*args[:12], torch.zeros(2, dtype=torch.uint64), *args[13:], **kwargs)


def default_scale(q, *args, scale):
    return gpu_attention.cudnn_forward(q, *args, scale=q.shape[3] ** -0.5)


@pytest.mark.parametrize(
    ("model", "faults", "chosen", "failed"),
    [
        (needs(512, 0.1), {}, [CUDNN, FLASH_3, FLASH_2], []),
        (needs(), {"cudnn_forward": default_scale}, [FLASH_3], [CUDNN]),
        (needs(), {"flash3_forward": not_built}, [CUDNN, FLASH_4], [FLASH_3]),
        (
            needs(512),
            {
                "flash3_forward": not_built,
                "flash4_backward": without("window_size_left", gpu_attention.flash4_backward),
            },
            [CUDNN, FLASH_2],
            [FLASH_3, FLASH_4],
        ),
        (needs(dropout=0.1), {"flash_backward": another_mask}, [CUDNN, FLASH_3, EFFICIENT], [FLASH_2]),
    ],
)
def test_a_kernel_that_fails_its_probe_is_dropped_with_a_notice(model, faults, chosen, failed):
    with stand_ins(**faults), torch.no_grad():
        choice = checked_choice(model, HOPPER, torch.randn(512, 12, 16, generator=torch.Generator().manual_seed(0)))
    assert choice.kernels == (*chosen, BLOCKED)
    assert [notice.split(":")[0] for notice in choice.notices] == [f"Not using {kernel.name}" for kernel in failed]


@pytest.mark.parametrize(
    "dtype", [pytest.param(dtype, marks=GPU) for dtype in (torch.bfloat16, torch.float32)], ids=str
)
def test_this_gpus_kernels_pass_their_probes(dtype):
    choice = select_attention(needs(512, 0.1), torch.device("cuda", 0), dtype, packages=True)
    assert not choice.notices
    for layout in ([(1024, 0)] * 2, [(700, 0), (1348, 600)]):
        tensors, segments = inputs(layout, size=64, dtype=dtype, device="cuda"), segments_of(layout).to("cuda")
        for window in (None, 512):
            assert_matches_oracle(tensors, layout, segments, window=window, attend=using(*choice.kernels))
