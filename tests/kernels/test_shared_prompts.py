"""Continuations of a shared prompt, on every attention kernel, against a dense mask."""

import functools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from megalm_kernels.attention import attention
from megalm_kernels.attention.batched import CPU_FLASH, CUDNN, EFFICIENT
from megalm_kernels.attention.blocked import BLOCKED
from megalm_kernels.attention.varlen import FLASH_2, FLASH_3, FLASH_4
from megalm_kernels.segments import Segments
from support.attention import (
    CONTINUES,
    GPU,
    WINDOWS,
    assert_matches_oracle,
    inputs,
    segments_of,
    shared_layouts,
    with_gradients,
)
from support.gpu_attention import stand_ins

PAIRS = [(9, 0), (4, CONTINUES), (7, CONTINUES), (5, 3), (5, CONTINUES), (5, CONTINUES), (2, 0)]


def using(kernel):
    return functools.partial(attention, kernels=f"{kernel.name},{BLOCKED.name}")


@pytest.mark.parametrize(
    ("kernel", "rate"),
    [
        *((kernel, 0.0) for kernel in (BLOCKED, CPU_FLASH, FLASH_2, EFFICIENT)),
        *(pytest.param(kernel, 0.3, marks=pytest.mark.slow) for kernel in (BLOCKED, FLASH_2, EFFICIENT)),
        *(pytest.param(kernel, 0.0, marks=pytest.mark.slow) for kernel in (FLASH_3, FLASH_4)),
    ],
    ids=lambda value: getattr(value, "name", value),
)
@settings(max_examples=12)
@given(layout=shared_layouts(), heads=st.sampled_from([(2, 2), (4, 2), (3, 1)]), window=WINDOWS)
def test_each_kernel_matches_a_dense_mask(kernel, rate, layout, heads, window):
    with stand_ins():
        tensors, segments = inputs(layout, *heads, 128 if rate else 8, torch.float64), segments_of(layout).to("cuda")
        assert_matches_oracle(tensors, layout, segments, rate, window, 0.2, using(kernel))


@pytest.mark.parametrize("kernel", [BLOCKED, FLASH_2], ids=lambda kernel: kernel.name)
def test_a_window_counts_from_the_end_of_the_prompt(kernel):
    """From 10 on, the window is longer than every segment, and still hides the start of a prompt."""
    with stand_ins():
        for window in range(2, 18):
            segments = segments_of(PAIRS).to("cuda")
            assert_matches_oracle(inputs(PAIRS), PAIRS, segments, window=window, attend=using(kernel))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=GPU)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("window", [None, 6])
def test_the_default_kernels(device, dtype, window):
    tensors = inputs(PAIRS, dtype=dtype, device=device)
    assert_matches_oracle(tensors, PAIRS, segments_of(PAIRS).to(device), window=window)


def test_continuations_as_long_as_their_prompt_are_no_ordinary_batch():
    layout = [(128, 0), (128, CONTINUES)]
    with stand_ins():
        for kernel in (CUDNN, FLASH_2, CPU_FLASH):
            assert_matches_oracle(inputs(layout), layout, segments_of(layout).to("cuda"), attend=using(kernel))


@pytest.mark.slow
def test_compiled():
    attend = torch.compile(attention, backend="aot_eager", fullgraph=True)
    assert_matches_oracle(inputs(PAIRS), PAIRS, segments_of(PAIRS), attend=attend)


def test_the_prompts_own_attention_is_computed_once():
    def flops(layout):
        with FlopCounterMode(display=False) as counter:
            with_gradients(functools.partial(using(BLOCKED), segments=segments_of(layout)), *inputs(layout, 1, 1))
        return counter.get_total_flops()

    assert flops([(512, 0), *[(4, CONTINUES)] * 8]) < 1.2 * flops([(516, 0)])


def test_continuations_of_an_empty_prompt_see_nothing_before_it():
    segments = Segments.build(np.array([0, 3, 3, 5, 9]), continues=np.array([False, False, True, True]))
    assert segments.lengths.tolist() == [3, 2, 4]
    assert not segments.shared_prompts


@pytest.mark.parametrize(
    ("prefixes", "continues"), [([0, 0], [True, True]), ([0, 2], [False, True]), ([0, 0], [False])]
)
def test_a_continuation_needs_a_prompt_and_no_prefix(prefixes, continues):
    with pytest.raises(ValueError, match="a continuation needs"):
        Segments.build(np.array([0, 3, 6]), np.array(prefixes), np.array(continues))
