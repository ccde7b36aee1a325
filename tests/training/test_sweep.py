"""Seeded random combinations of model and layout flags, each against one fp32 process with the same model flags.

A new feature adds a line to MODEL or LAYOUT. Combinations that megalm refuses are drawn again.
"""

import functools
import itertools
import math
import random

import pytest

from megalm.cli.parser import given_flags
from megalm.config.flags import build_settings
from megalm.errors import UserError
from megalm.tasks.pretrain.config import PretrainSettings
from megalm.tasks.pretrain.data import outline
from megalm.training.start import find_start
from support.training import COMMON, assert_same, random_examples, run_each

pytest.importorskip("deepspeed")
pytestmark = pytest.mark.slow

RANKS, LAUNCHES, CASES_PER_LAUNCH = 8, 3, 8
DRAWS = 300  # For each case. The valid draw with the most pairs of choices that no earlier case has is taken.
BASE = (
    "--num-layers 4 --hidden-size 48 --num-attention-heads 8 --kv-channels 8 --ffn-hidden-size 53 --vocab-size 211 "
    "--init-method-std 0.1 --hidden-dropout 0 --attention-dropout 0 --clip-grad 0.25"
)
SPARSE = "--num-experts 4 --moe-ffn-hidden-size 9 --moe-aux-loss-coeff 0.5"

# A case takes one choice from each line. These change the result, so the one process gets them too.
MODEL = [
    [f"--arch {family}" for family in ("gpt2", "neox", "llama", "qwen2", "qwen3", "gemma3", "olmo2", "smollm3")],
    ["", "--num-query-groups 2", "--num-query-groups 1"],
    ["--untie-embeddings-and-output-weights", "--no-untie-embeddings-and-output-weights"],
    ["", "--sliding-window 5"],
    ["", SPARSE, f"{SPARSE} --moe-layer-freq 2 --moe-shared-expert-intermediate-size 11"],
    ["", "--optimizer muon"],
    ["", "--final-logit-softcapping 2"],
    ["", "--lora-rank 3"],
]
# These must not change the result. DP takes the ranks that are left.
LAYOUT = [
    ["", "--tp 2", "--tp 2 --sequence-parallel", "--tp 4 --sequence-parallel", "--tp 2 --tp-comm-chunks 2"],
    ["", "--pp 2", "--pp 2 --pipeline-schedule interleaved", "--pp 2 --pipeline-schedule zero-bubble"],
    ["", "--cp 2", "--cp 4", "--cp 2 --cp-comm-type p2p", "--cp 4 --cp-comm-type a2a+p2p"],
    ["", "--ep 2", "--ep 4"],
    ["--zero-stage 0", "--zero-stage 1", "--zero-stage 1 --deepspeed", "--zero-stage 2", "--zero-stage 3"],
    ["", "--zero-group-size 1", "--zero-group-size 2", "--zero-group-size 4"],
    ["", "--offload-optimizer", "--offload-parameters"],
    ["", "--recompute-granularity selective", "--checkpoint-activations", "--mlp-tiles 3"],
    ["--micro-batch-size 1", "--micro-batch-size 2 --logit-block-size 7"],
]
LINES = MODEL + LAYOUT


@functools.cache
def parsed(flags):
    """Parsing takes far longer than validating, so each choice is parsed once."""
    return given_flags(PretrainSettings, flags.split(), "pretrain", "")


def flags_of(choices):
    """The flags of the one process and of the ranks, or None if megalm refuses them."""
    values = {name: value for flags in (COMMON, BASE, *choices) for name, value in parsed(flags).items()}
    dp = RANKS // math.prod(values.get(axis, 1) for axis in ("tp", "pp", "cp"))
    if not dp:
        return None
    try:
        settings = build_settings(PretrainSettings, values | {"dp": dp})
        outline(settings, find_start(settings), None)
    except UserError:
        return None
    return " ".join([BASE, *choices[: len(MODEL)]]), " ".join([BASE, *choices, f"--dp {dp}"])


@functools.cache
def cases():
    """{choices: flags}. Each case has a choice that no earlier one has, for as long as there are such choices."""
    draw, chosen, pairs = random.Random(0), {}, set()

    def pairs_of(choices):
        return set(itertools.combinations(enumerate(choices), 2))

    for _ in range(LAUNCHES * CASES_PER_LAUNCH):
        used = {choice for choices in chosen for choice in enumerate(choices)}
        draws = [tuple(map(draw.choice, LINES)) for _ in range(DRAWS)]
        draws.sort(key=lambda choices: (set(enumerate(choices)) <= used, -len(pairs_of(choices) - pairs)))
        choices = next(choices for choices in draws if flags_of(choices))
        chosen[choices] = flags_of(choices)
        pairs |= pairs_of(choices)
    return chosen


def test_every_choice_is_in_some_case():
    for line, taken in zip(LINES, zip(*cases(), strict=True), strict=True):
        assert set(taken) == set(line)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("launch", range(LAUNCHES))
def test_the_layout_does_not_change_the_result(launch):
    alone, parallel = zip(*list(cases().values())[launch::LAUNCHES], strict=True)
    examples = random_examples(24, masks=True)
    expected, results = run_each(alone, examples), run_each(parallel, examples, timeout=500)
    for model_flags, flags in zip(alone, parallel, strict=True):
        print(flags)  # pytest shows it if the comparison fails.
        assert_same(results[flags], expected[model_flags])
