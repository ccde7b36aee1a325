import contextlib
import functools
import gc
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode

from megalm_kernels.attention import attention, blocked, cpu
from megalm_kernels.attention.batched import CPU_FLASH
from megalm_kernels.attention.dropout import NO_DROPOUT
from megalm_kernels.attention.kernel import Options
from megalm_kernels.segments import Segments
from support.attention import (
    GPU,
    WINDOWS,
    assert_matches_oracle,
    dense_mask,
    inputs,
    layouts,
    segments_of,
    with_gradients,
)

devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=GPU)])
rates = pytest.mark.parametrize("rate", [0.0, 0.3])
SEED = torch.tensor(5)
MIXED = [(70, 9), (1, 1), (20, 0), (20, 0), (5, 5), (3, 0)]


@devices
@rates
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16], ids=str)
@settings(max_examples=12)
@given(layout=layouts(), heads=st.sampled_from([(1, 1), (2, 2), (4, 2), (3, 1)]), size=st.sampled_from([13, 32]))
def test_output_and_gradients_match_a_dense_mask(device, rate, dtype, layout, heads, size):
    assert_matches_oracle(inputs(layout, *heads, size, dtype, device), layout, segments_of(layout).to(device), rate)


@devices
@rates
@settings(max_examples=25)
@given(layout=layouts(), window=WINDOWS, scale=st.sampled_from([None, 0.07]))
def test_a_window_and_a_scale_match_a_dense_mask(device, rate, layout, window, scale):
    tensors = inputs(layout, 2, 1, 64, device=device)
    assert_matches_oracle(tensors, layout, segments_of(layout).to(device), rate, window, scale)


@pytest.mark.parametrize(("batch_scores", "block"), [(1, 5), (2**16, 64)])
@settings(max_examples=10)
@given(layout=layouts(), window=WINDOWS)
def test_the_blocked_kernel_batches_equal_segments(batch_scores, block, layout, window):
    layout = [segment for segment in layout[:2] for _ in range(3)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocked, "BATCH_SCORES", batch_scores)
        patch.setattr(blocked, "BLOCKS", (block,))
        attend = functools.partial(attention, kernels=blocked.BLOCKED.name)
        assert_matches_oracle(inputs(layout), layout, segments_of(layout), window=window, attend=attend)


@rates
@pytest.mark.parametrize("prefix_share", [0, 0.5])
def test_a_window_skips_the_work_outside_it(rate, prefix_share):
    def flops_per_token(length):
        layout = [(length, int(length * prefix_share))]
        with FlopCounterMode(display=False) as counter:
            attend = functools.partial(attention, segments=segments_of(layout), dropout=rate, seed=SEED, window=32)
            with_gradients(attend, *inputs(layout, 1, 1))
        return counter.get_total_flops() / length

    assert 0 < flops_per_token(1536) < 1.1 * flops_per_token(768)


@pytest.mark.parametrize(("size", "passes"), [(16, ["backward"]), (64, ["forward", "backward"])])
@pytest.mark.parametrize("layout", [[(200, 0)] * 2, MIXED], ids=["rows", "mixed"])
def test_large_calls_on_a_cpu_take_the_blocked_kernel_for_one_pass_or_both(monkeypatch, layout, size, passes):
    def recorded(name):
        return lambda *arguments: ran.append(name) or getattr(blocked, name)(*arguments)

    ran = []
    monkeypatch.setattr(
        cpu, "BLOCKED", cpu.BLOCKED._replace(forward=recorded("forward"), backward=recorded("backward"))
    )
    monkeypatch.setattr(cpu, "MOST_THREADS", torch.get_num_threads())
    for least_work, expected in ((cpu.LEAST_WORK, []), (1, passes)):
        monkeypatch.setattr(cpu, "LEAST_WORK", least_work)
        assert_matches_oracle(inputs(layout, 2, 1, size), layout, segments_of(layout))
        assert ran == expected


@pytest.mark.parametrize("kernel", [CPU_FLASH, blocked.BLOCKED], ids=lambda kernel: kernel.name)
def test_kernels_give_the_same_log_sum_exp(kernel):
    q, k, v, _ = inputs(MIXED, 2, 2)
    _, lse = kernel.forward(q, k, v, segments_of(MIXED), Options(0.3, None, NO_DROPOUT))
    scores = 0.3 * torch.einsum("qhd,khd->hqk", q, k).masked_fill(~dense_mask(MIXED), -torch.inf)
    torch.testing.assert_close(lse, scores.logsumexp(2).T)


@devices
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("layout", [[(128, 0)] * 3, [(1, 0)] * 5, [(1, 0)], [(600, 0)], [(600, 77)]], ids=str)
def test_equal_rows(device, dtype, layout):
    assert_matches_oracle(inputs(layout, dtype=dtype, device=device), layout, segments_of(layout).to(device))


@devices
@rates
def test_any_strides(device, rate):
    q, k, v, grad = inputs(MIXED, size=32, dtype=torch.float16, device=device)
    tensors = q.mT.contiguous().mT, torch.cat([k, k], 2)[:, :, 1:33], v[:, :1].expand_as(v), grad[:1].expand_as(grad)
    assert_matches_oracle(tensors, MIXED, segments_of(MIXED).to(device), rate)


@rates
def test_large_scores_do_not_overflow(rate):
    q, k, v, grad = inputs(MIXED, size=32, dtype=torch.float64)
    assert_matches_oracle((q * 500, k, v, grad), MIXED, segments_of(MIXED), rate)


@rates
def test_autocast_changes_nothing(rate):
    with torch.autocast("cpu", torch.bfloat16):
        assert_matches_oracle(inputs(MIXED, size=32), MIXED, segments_of(MIXED), rate)


@devices
@rates
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_one_document_never_moves_another(device, rate, dtype):
    segments, tensors = segments_of(MIXED).to(device), inputs(MIXED, dtype=dtype, device=device)
    others = torch.ones(len(tensors[0]), dtype=torch.bool, device=device)
    others[71:91] = False
    changed = [torch.where(others[:, None, None], x, 3 - x) for x in tensors]
    before, after = (with_gradients(lambda *x: attention(*x, segments, rate, SEED), *t) for t in (tensors, changed))
    for old, new in zip(before, after, strict=True):
        assert torch.equal(old[others], new[others])
        assert not torch.equal(old[~others], new[~others])


@devices
@rates
def test_new_boundaries_and_seeds_do_not_recompile(device, rate):
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(attention, backend=counter, fullgraph=True)
    for number, layout in enumerate([[(24, 0)], [(12, 0)] * 2, [(5, 3), (18, 18), (1, 0)], [(1, 0)] * 24]):
        rest = segments_of(layout).to(device), rate, torch.tensor(number)
        tensors = inputs(layout, device=device)
        found, expected = (with_gradients(lambda *x, f=f, r=rest: f(*x, *r), *tensors) for f in (compiled, attention))
        torch.testing.assert_close(found, expected)
    assert counter.frame_count == 1


def test_compiled_layers_share_one_plan_that_dies_with_the_micro_batch(monkeypatch):
    def counted(self, *fields):
        made.append(weakref.ref(self))
        initialise(self, *fields)

    torch._dynamo.reset()
    layer = torch.compile(functools.partial(attention, window=9, scale=0.2), backend="aot_eager", fullgraph=True)
    assert_matches_oracle(inputs(MIXED), MIXED, segments_of(MIXED), window=9, scale=0.2, attend=layer)
    segments, made, initialise = segments_of(MIXED), [], Segments.__init__
    monkeypatch.setattr(Segments, "__init__", counted)
    gc.disable()
    try:
        for _ in range(3):
            with_gradients(lambda *x, s=segments: layer(*x, s, 0.0, SEED), *inputs(MIXED))
        del segments
        assert [plan() for plan in made] == [None]
    finally:
        gc.enable()


@devices
@rates
@pytest.mark.parametrize("layout", [MIXED, [(16, 0)] * 2], ids=["mixed", "rows"])
def test_the_operator_agrees_with_its_fake(device, rate, layout):
    segments = segments_of(layout).to(device)
    q, k, v, grad = inputs(layout, dtype=torch.float16, device=device)
    rest = segments.host, segments.index, SEED, 0.3, rate, None, ""
    checks = ("test_schema", "test_faketensor")
    torch.library.opcheck(torch.ops.megalm.attention, (q, k, v, *rest), test_utils=checks)
    saved = torch.ops.megalm.attention(q, k, v, *rest)
    torch.library.opcheck(torch.ops.megalm.attention_backward, (grad, q, k, v, *saved, *rest), test_utils=checks)


@pytest.mark.parametrize(("device", "mode"), [("meta", contextlib.nullcontext), ("cpu", FakeTensorMode)])
def test_shapes_without_data(device, mode):
    with mode():
        segments = Segments.build(np.array([0, 1000, 2**19]), np.array([10, 0])).to(device)
        tensors = [torch.empty(2**19, heads, 128, dtype=torch.bfloat16, device=device) for heads in (32, 8, 8, 32)]
        found = with_gradients(lambda *x: attention(*x, segments, 0.1, torch.tensor(1)), *tensors)
    assert [(x.shape[1], x.device.type) for x in found] == [(heads, device) for heads in (32, 32, 8, 8)]


@rates
@pytest.mark.parametrize("prefix_share", [0, 0.4])
def test_the_largest_allocation_is_linear(rate, prefix_share):
    def largest(length):
        layout = [(length, int(length * prefix_share))]
        tensors, segments = inputs(layout, 1, 1), segments_of(layout)
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
            with_gradients(lambda *x: attention(*x, segments, rate, SEED), *tensors)
        return max(event.nbytes() for event in trace.profiler.kineto_results.events() if event.name() == "[memory]")

    assert 0 < largest(4096) <= 2.1 * largest(2048)


def test_empty_segments_and_prefixes_of_one_are_dropped():
    segments = Segments.build(np.array([0, 0, 4, 4, 8, 11]), np.array([0, 1, 0, 0, 2]))
    assert list(segments.runs()) == [(0, 2, 4, 0), (8, 1, 3, 2)]


@pytest.mark.parametrize(
    ("offsets", "prefixes", "message"),
    [
        ([1, 4], None, "from 0"),
        ([0], None, "from 0"),
        ([0, 2**31], None, "from 0"),
        ([0, 5, 4], None, "not decrease"),
        ([0, 4], [5], "prefix"),
        ([0, 4], [-1], "prefix"),
        ([0, 4], [1, 1], "prefix"),
    ],
)
def test_bad_segments_are_refused(offsets, prefixes, message):
    with pytest.raises(ValueError, match=message):
        Segments.build(offsets, prefixes)


def test_bad_calls_are_refused():
    (q, k, v, _), segments = inputs([(6, 0)]), segments_of([(6, 0)])
    for arguments, message in [
        ((q, k, v, segments_of([(5, 0)])), "cover 5 tokens"),
        ((q[:, :3], k, v, segments), "need q"),
        ((q, k, v, segments, 0.1), "needs a seed"),
        ((q, k, v, segments, 1.0, SEED), "below 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            attention(*arguments)
    for keywords, message in [
        ({"window": 0}, "at least 1"),
        ({"scale": float("nan")}, "positive"),
        ({"kernels": "fastest"}, "unknown attention kernel"),
        ({"kernels": CPU_FLASH.name, "window": 2}, "needs another"),
    ]:
        with pytest.raises(ValueError, match=message):
            attention(q, k, v, segments, **keywords)
