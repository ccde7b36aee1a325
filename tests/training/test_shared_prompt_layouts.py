"""A prompt that is computed once gives what transformers gives for each continuation as a sequence of its own."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from megalm.data.example import shared_prompt
from megalm.training.loader import example_flops
from support.models import VOCAB, tiny_model
from support.oracle import reference_steps
from support.training import assert_same, run_of, run_steps

RNG = np.random.default_rng(0)
GROUPS = [
    (RNG.integers(VOCAB, size=length), [RNG.integers(VOCAB, size=n) for n in RNG.integers(1, 12, RNG.integers(1, 5))])
    for length in [1, 2, *RNG.integers(1, 20, 14)]
]


def their_loss(model, groups):
    losses = []
    for prompt, continuations in groups:
        for tokens in continuations:
            logits = model(torch.from_numpy(np.concatenate([prompt, tokens]))[None]).logits[0]
            losses.append(F.cross_entropy(logits[len(prompt) - 1 : -1], torch.from_numpy(tokens), reduction="none"))
    return torch.cat(losses).mean()


@pytest.mark.parametrize(
    ("family", "changes", "layout"),
    [
        ("mistral", {"sliding_window": 7}, "--micro-batch-size 4"),
        pytest.param("mistral", {"sliding_window": 7}, "--cp 3 --micro-batch-size 4", marks=pytest.mark.slow),
        pytest.param("gpt2", {}, "--cp 2 --dp 2 --recompute-granularity full", marks=pytest.mark.slow),
        pytest.param(
            "mistral",
            {"sliding_window": 7},
            "--tp 2 --sequence-parallel --cp 2 --pp 2 --micro-batch-size 2",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_loss_and_gradients_follow_transformers(tmp_path, family, changes, layout):
    oracle = tiny_model(family, tmp_path, **changes)
    ours = run_steps(f"--init-from {tmp_path} {layout}", [shared_prompt(*group) for group in GROUPS])
    assert_same(ours, reference_steps(oracle, GROUPS, loss=their_loss))


def test_extras_and_ends_line_up_with_the_scored_tokens():
    continuations = [np.array([7, 8]), np.array([9])]
    example = shared_prompt(np.array([1, 2, 3]), continuations, {"old": [np.array([0.7, 0.8]), np.array([0.9])]})
    assert example.tokens.tolist() == [1, 2, 3, 7, 3]
    assert example.positions.tolist() == [0, 1, 2, 3, 2]
    assert example.targets[example.weights != 0].tolist() == [7, 8, 9]
    assert example.extras["old"].tolist() == [0, 0, 0.7, 0.8, 0.9]
    assert example.marks["ends"].tolist() == [3, 4]


def test_the_prompts_flops_count_once():
    config = run_of("--arch llama --num-layers 2 --hidden-size 32 --num-attention-heads 2 --vocab-size 64").config
    prompt, answer = np.arange(20), np.arange(5)
    one, two, four = (example_flops(config, shared_prompt(prompt, [answer] * count)) for count in (1, 2, 4))
    assert four - one == pytest.approx(3 * (two - one))
    assert 0 < two - one < one / 2
