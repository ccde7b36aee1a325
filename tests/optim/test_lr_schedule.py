import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megalm.config.settings import OptimizerFlags, RunFlags
from megalm.optim.lr_schedule import build_lr_schedule
from megalm.training.progress import batch_size, run_end

PREFIX_LM = RunFlags(global_batch_size=512, rampup_batch_size=(32, 32, 2_000_000), train_samples=73_242_187)


def rates(steps=100, **flags):
    return build_lr_schedule(OptimizerFlags(**flags), RunFlags(train_iters=steps), steps, 32 * steps)


def test_bigsciences_ramp():
    sizes, samples = [], 0
    while (size := batch_size(PREFIX_LM, samples)) < 512:
        sizes.append(size)
        samples += size
    assert (sizes.count(32), len(sizes), samples) == (4167, 13828, 2_000_320)
    assert run_end(PREFIX_LM)[0] == 152_972


def test_bigsciences_rates_count_samples():
    flags = OptimizerFlags(min_lr=1e-5, lr_decay_style="cosine", lr_warmup_samples=183_105, lr_decay_samples=73_242_187)
    schedule = build_lr_schedule(flags, PREFIX_LM, *run_end(PREFIX_LM))
    assert [schedule.at(7, n) for n in (0, 183_105, 10**9)] == pytest.approx([0, 3e-4, 1e-5])
    expected = 1e-5 + 2.9e-4 * (1 + math.cos(math.pi * (3e7 - 183_105) / (73_242_187 - 183_105))) / 2
    assert schedule.at(7, 30_000_000) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (dict(lr_decay_style="constant"), {0: 0, 5: 0.5, 10: 1, 99: 1, 500: 1}),
        (dict(min_lr=0.1), {10: 1, 55: 0.55, 100: 0.1, 500: 0.1}),
        (dict(lr_decay_style="cosine", lr_decay_iters=70), {30: 0.75, 40: 0.5, 80: 0}),
        (dict(lr_decay_style="WSD", lr_wsd_decay_iters=20), {10: 1, 80: 1, 90: 2**0.5 - 1, 100: 0}),
        (dict(lr_decay_style="WSD", lr_wsd_decay_iters=20, lr_wsd_decay_style="linear"), {80: 1, 85: 0.75}),
    ],
)
def test_shapes(flags, expected):
    schedule = rates(lr=1, lr_warmup_iters=10, **flags)
    assert {step: schedule.at(step, 0) for step in expected} == pytest.approx(expected)


@given(st.integers(1, 5), st.integers(1, 5), st.integers(0, 4), st.integers(1, 200), st.integers(5, 400))
def test_the_end_is_the_same_from_every_step_on_the_way(start, increment, rises, ramp, length):
    run = RunFlags(
        global_batch_size=start + increment * rises, rampup_batch_size=(start, increment, ramp), train_samples=length
    )
    step = samples = 0
    ends = set()
    while samples + batch_size(run, samples) <= length:
        ends.add(run_end(run, step, samples))
        step, samples = step + 1, samples + batch_size(run, samples)
    assert ends == {(step, samples)}
