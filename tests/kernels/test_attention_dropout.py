import itertools

import numpy as np
import pytest
import torch

from megalm_kernels.attention import attention, blocked
from megalm_kernels.attention.dropout import Dropout, KeepMasks
from support.attention import GPU, dense_mask, inputs, kept, oracle, segments_of

targets = pytest.mark.parametrize(
    ("device", "dtype"),
    [("cpu", torch.float32), *(pytest.param("cuda", dtype, marks=GPU) for dtype in (torch.float32, torch.float16))],
    ids=str,
)


def assert_rate(events, rate):
    """Asserts that the frequency of `events` is within five standard errors of `rate`, for independent draws."""
    assert abs(events.double().mean().item() - rate) < 5 * (rate * (1 - rate) / events.numel()) ** 0.5


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.5, 0.7, 0.999])
def test_the_rate_is_exact_and_neighbours_are_independent(rate):
    masks = KeepMasks(Dropout(rate, 3))
    dropped = torch.cat([masks.fill(torch.empty(100_001)) == 0 for _ in range(40)])
    assert_rate(dropped, rate)
    for lag in (1, 8, 100_001):
        pairs = dropped[: len(dropped) // (2 * lag) * 2 * lag].view(-1, 2, lag)
        assert_rate(pairs.all(1), rate**2)


@targets
@pytest.mark.parametrize("prefix", [0, 100])
def test_heads_blocks_segments_and_seeds_draw_independently(monkeypatch, device, dtype, prefix):
    monkeypatch.setattr(blocked, "DROPOUT_BLOCK", 64)
    layout = [(192, prefix), (192, prefix), (3, 0), (192, prefix)]
    tensors, segments = inputs(layout, size=128, dtype=dtype, device=device), segments_of(layout).to(device)
    first, second = (kept(tensors, segments, 0.25, torch.tensor(seed)) for seed in (0, 1))
    assert not first[:, ~dense_mask(layout)].any()
    assert_rate(first[:, dense_mask(layout)], 0.75)
    corners = [(start + row, start + key) for start in (0, 192, 387) for row, key in ((64, 0), (128, 0), (128, 64))]
    tiles = [head[row : row + 64, key : key + 64] for head in (*first, *second) for row, key in corners]
    for one, other in itertools.combinations(tiles, 2):
        assert_rate(one & other, 0.75**2)


@targets
def test_the_mean_over_seeds_is_attention_without_dropout(device, dtype):
    layout = [(9, 4), (5, 0)]
    tensors, segments = inputs(layout, dtype=dtype, device=device), segments_of(layout).to(device)
    draws = torch.stack([attention(*tensors[:3], segments, 0.3, torch.tensor(seed)) for seed in range(400)])
    draws = draws.cpu().double()
    assert ((draws.mean(0) - oracle(tensors, layout)[0]).abs() < 5 * draws.std(0) / len(draws) ** 0.5).all()


@targets
def test_the_seed_alone_decides_and_no_generator_moves(device, dtype):
    layout = [(70, 20), (30, 0)]
    (q, k, v, grad), segments = inputs(layout, dtype=dtype, device=device), segments_of(layout).to(device)
    generator = torch.cuda.default_generators[q.device.index] if q.is_cuda else torch.default_generator
    outs = []
    for ambient in (1, 2):
        state, numpy_state = generator.manual_seed(ambient).get_state(), np.random.get_state()
        outs.append(attention(q.detach().requires_grad_(), k, v, segments, 0.1, torch.tensor(2**63 - 1)))
        outs[-1].backward(grad)
        assert torch.equal(generator.get_state(), state)
        np.testing.assert_equal(np.random.get_state(), numpy_state)
    assert torch.equal(*outs)
