"""16-bit training and skipped steps, on both back ends."""

import math

import pytest
import torch

from megalm.tasks.pretrain.task import NextToken
from megalm.training.loader import Loader
from megalm.training.step import train_step
from support.models import tiny_model
from support.oracle import reference_steps
from support.training import assemble, build_model, on_ranks, pieces_here, random_examples, run_of, run_steps

pytest.importorskip("deepspeed")

NATIVE, FIRST, SECOND, THIRD = "--zero-stage 1", "--deepspeed --zero-stage 1", "--zero-stage 2", "--zero-stage 3"
BACK_ENDS = [
    NATIVE,
    "--deepspeed --zero-stage 0",
    *(f"{stage}{offload}" for stage in (FIRST, SECOND, THIRD) for offload in ("", " --offload-optimizer")),
]
ROUNDING = {"bf16": 2**-8, "fp16": 2**-11}  # The largest relative error of rounding once.
SCALES = {"bf16": 1.0, "fp16": 1024.0}
TINY = (
    "--num-layers 2 --hidden-size 16 --num-attention-heads 2 --vocab-size 211 --hidden-dropout 0 --attention-dropout 0"
)


def cases(quick):
    return [
        pytest.param(precision, flags, marks=() if (precision, flags) in quick else pytest.mark.slow)
        for precision in ROUNDING
        for flags in BACK_ENDS
    ]


def distance(tensors, expected):
    ours, theirs = (torch.cat([group[name].flatten() for name in expected]) for group in (tensors, expected))
    return float((ours - theirs).norm() / theirs.norm())


def assert_near(result, expected, precision):
    """A gradient passes some 60 roundings in these three layers, there and back. Independent errors add as a root."""
    unit = ROUNDING[precision]
    assert result.losses == pytest.approx(expected.losses, rel=unit)
    assert result.norms == pytest.approx(expected.norms, rel=8 * unit)
    assert distance(result.gradients, expected.gradients) < 8 * unit


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder, examples = tmp_path_factory.mktemp("gpt2"), random_examples(8)
    return folder, examples, reference_steps(tiny_model("gpt2", folder), examples, clip=0.25)


@pytest.mark.parametrize(("precision", "flags"), cases({("bf16", FIRST), ("fp16", THIRD), ("fp16", NATIVE)}))
def test_sixteen_bits_follow_fp32(reference, precision, flags):
    folder, examples, expected = reference
    flags = f"--init-from {folder} --clip-grad 0.25 --{precision} {flags} --pp 2 --dp 2 --micro-batch-size 2"
    assert_near(run_steps(flags, examples, SCALES[precision]), expected, precision)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ROUNDING)
@pytest.mark.parametrize("flags", BACK_ENDS)
def test_sixteen_bits_on_a_gpu(reference, precision, flags):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    folder, examples, expected = reference
    flags = f"--init-from {folder} --clip-grad 0.25 --{precision} {flags} --micro-batch-size 2"
    assert_near(run_steps(flags, examples, SCALES[precision], device="cuda"), expected, precision)


@pytest.mark.parametrize(("precision", "flags"), cases({("bf16", SECOND)}))
def test_256_micro_batches_add_no_error(precision, flags):
    """Their gradients are equal, and exactly 1/256 of one alone. A 16-bit sum would be off by tens of roundings."""
    example, common = random_examples(1, longest=4), f"{TINY} --num-layers 1 --{precision} {flags} --micro-batch-size 1"
    one = run_steps(f"{common} --global-batch-size 1", example, 16.0)
    many = run_steps(f"{common} --global-batch-size 256", example * 256, 16.0 * 256)
    assert many.norms == pytest.approx(one.norms, rel=256 * 2**-24)
    assert distance(many.gradients, one.gradients) < 256 * 2**-24


class Spoiled(NextToken):
    """One rank's loss stays finite, but the gradient of its last norm does not."""

    def loss(self, head, hidden, batch, scales):
        if head.mesh.world.rank == head.mesh.world.size - 1:
            hidden.register_hook(lambda grad: grad * math.inf)
        return super().loss(head, hidden, batch, scales)


def _with_and_without_overflow(run, scale):
    examples, outcomes = random_examples(8), []
    for objectives in ([NextToken, Spoiled, NextToken], [NextToken, NextToken]):
        model = build_model(run)
        load = Loader(model, NextToken(32), lambda indices: [examples[index] for index in indices]).load(range(8))
        for objective in objectives:
            norm = train_step(model, objective(32), load.batches, load.totals, 1, 1e-2, scale).grad_norm
            outcomes.append((float(norm), model.backend.optimizer_step(), pieces_here(model)))
    return outcomes


@pytest.mark.parametrize(
    ("precision", "flags"),
    [
        *cases({("fp16", NATIVE), ("bf16", FIRST), ("fp16", f"{SECOND} --offload-optimizer"), ("bf16", THIRD)}),
        *(pytest.param("fp32", flags, marks=pytest.mark.slow) for flags in BACK_ENDS),
    ],
)
def test_an_overflow_on_one_rank_is_skipped_by_all_and_leaves_no_trace(precision, flags):
    run = run_of(f"{TINY} --{precision} {flags} --pp 2 --dp 2 --micro-batch-size 2")
    ranks = on_ranks(run, _with_and_without_overflow, SCALES.get(precision, 1.0))
    for outcomes in ranks:
        assert [math.isfinite(norm) for norm, _, _ in outcomes] == [True, False, True, True, True]
        assert [updates for _, updates, _ in outcomes] == [1, 1, 2, 1, 2]
    before, skipped, after, _, unspoiled = (assemble([rank[step][2] for rank in ranks]) for step in range(5))
    torch.testing.assert_close(skipped, before, rtol=0, atol=0)
    torch.testing.assert_close(after, unspoiled, rtol=0, atol=0)
