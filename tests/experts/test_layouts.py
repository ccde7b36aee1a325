"""Sparse models on every layout, with each kind of balancing, against transformers in one process."""

import functools
import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from megalm.models.hf_config import from_hf, to_hf
from megalm.training.loader import Loader
from megalm.training.objective import NextToken
from megalm.training.step import train_step
from support.experts import DEEPSEEK_LIKE, balanced_steps, deepseek_like
from support.models import SPARSE_FAMILIES, tiny_model
from support.oracle import logits_of
from support.training import assert_same, build_model, on_ranks, random_examples, run_of, run_steps, token_logits

slow = pytest.mark.slow
# The coefficients are large, so that a wrongly scaled auxiliary gradient is far beyond the tolerance.
BALANCING = {
    "none": ("", {}),
    "global": (
        "--moe-aux-loss-coeff 0.5 --moe-z-loss-coeff 0.05 --moe-aux-loss-exact-iters 2",
        dict(balance=0.5, z=0.05, exact=2),
    ),
    "sequence": (
        "--moe-aux-loss-coeff 0.5 --moe-router-load-balancing-type seq_aux_loss",
        dict(balance=0.5, per_sequence=True),
    ),
}
EXAMPLES = random_examples(24, masks=True)


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    @functools.cache
    def start(family):
        if family == "deepseek":
            return DEEPSEEK_LIKE, deepseek_like()
        folder = tmp_path_factory.mktemp(family)
        return f"--init-from {folder}", tiny_model(family, folder)

    @functools.cache
    def expected(family, balancing):
        (origin, model), (flags, options) = start(family), BALANCING[balancing]
        rate = 0.05 if family == "deepseek" else None
        return f"{origin} {flags}", *balanced_steps(model, EXAMPLES, bias_rate=rate, **options)

    return expected


def check(oracle, family, balancing, layout, **options):
    flags, expected, _ = oracle(family, balancing)
    assert_same(run_steps(f"{flags} {layout}", EXAMPLES, **options), expected)


@pytest.mark.parametrize("family", SPARSE_FAMILIES)
def test_logits_follow_transformers(family, tmp_path):
    model = tiny_model(family, tmp_path)
    (ours,) = on_ranks(run_of(f"--init-from {tmp_path}"), token_logits, EXAMPLES[:3])
    theirs = torch.cat([logits_of(model, example) for example in EXAMPLES[:3]])
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)


@slow
@pytest.mark.parametrize(("family", "switch"), [("mixtral", {}), ("qwen3_moe", {"use_sliding_window": True})])
def test_a_sliding_window_follows_transformers(family, switch, tmp_path):
    model, (example,) = tiny_model(family, tmp_path, sliding_window=5, **switch), random_examples(1)
    run = run_of(f"--init-from {tmp_path}")
    assert from_hf(to_hf(run.config, "float32")) == run.config
    (ours,) = on_ranks(run, token_logits, [example])
    torch.testing.assert_close(ours, model(torch.from_numpy(example.tokens)[None]).logits[0], atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("family", "balancing", "layout"),
    [
        ("mixtral", "global", "--ep 2 --micro-batch-size 1 --checkpoint-activations"),
        ("olmoe", "sequence", "--tp 2 --ep 2"),
        pytest.param("deepseek", "global", "--tp 2 --pp 2 --dp 2 --ep 2 --sequence-parallel", marks=slow),
    ],
)
def test_some_layouts(oracle, family, balancing, layout):
    check(oracle, family, balancing, layout)


@slow
@pytest.mark.parametrize("family", [*SPARSE_FAMILIES, "deepseek"])
@pytest.mark.parametrize("balancing", BALANCING)
def test_one_process(oracle, family, balancing):
    check(oracle, family, balancing, "--micro-batch-size 2")


@slow
@pytest.mark.parametrize(
    ("family", "balancing", "layout"),
    [
        ("mixtral", "global", "--ep 8"),  # One expert on each rank, and one replica has nothing to score.
        ("mixtral", "global", "--tp 4"),  # The experts are replicated, and each TP rank routes a quarter.
        ("mixtral", "sequence", "--tp 2 --cp 2 --dp 2 --ep 4 --sequence-parallel"),
        ("mixtral", "global", "--tp 4 --ep 2 --zero-stage 1"),  # ZeRO shards the experts over TP ranks.
        ("qwen3_moe", "global", "--dp 4 --ep 2 --zero-stage 0 --micro-batch-size 1"),
        ("qwen3_moe", "sequence", "--pp 3 --ep 2 --micro-batch-size 1"),  # The middle stage has no experts.
        ("qwen3_moe", "global", "--pp 2 --dp 4 --ep 2 --pipeline-schedule zero-bubble --micro-batch-size 1"),
        ("olmoe", "global", "--tp 4 --ep 4 --sequence-parallel"),  # Two ranks share each KV head of the QK-norm.
        ("olmoe", "sequence", "--cp 4 --ep 2 --mlp-tiles 3"),
        ("olmoe", "sequence", "--tp 2 --cp 3 --ep 3 --sequence-parallel"),
        ("deepseek", "sequence", "--tp 2 --ep 4 --mlp-tiles 2 --checkpoint-activations"),
        ("deepseek", "global", "--tp 2 --ep 2 --sequence-parallel --recompute-granularity selective"),
        ("deepseek", "none", "--pp 2 --ep 2 --pipeline-schedule zero-bubble --checkpoint-activations"),
        ("mixtral", "global", "--dp 2 --deepspeed --zero-stage 0"),
        ("mixtral", "sequence", "--dp 2 --tp 2 --zero-stage 2"),
        ("deepseek", "global", "--dp 2 --pp 2 --zero-stage 3 --micro-batch-size 1"),
        ("qwen3_moe", "global", "--dp 2 --tp 2 --sequence-parallel --zero-stage 3 --offload-optimizer"),
    ],
)
def test_layouts(oracle, family, balancing, layout):
    check(oracle, family, balancing, layout)


@slow
def test_the_interleaved_schedule(tmp_path):
    expected, _ = balanced_steps(tiny_model("mixtral", tmp_path, num_hidden_layers=4), EXAMPLES, balance=0.5)
    layout = "--pp 2 --tp 2 --dp 2 --ep 4 --pipeline-schedule interleaved --micro-batch-size 1"
    assert_same(run_steps(f"--init-from {tmp_path} --moe-aux-loss-coeff 0.5 {layout}", EXAMPLES), expected)


@slow
@pytest.mark.parametrize("seed", range(12))
def test_random_layouts(oracle, seed):
    draw = random.Random(seed)
    while True:
        tp, cp, dp, pp = (draw.choice([1, 2, 4]) for _ in range(4))
        if 1 < tp * cp * dp * pp <= 8 and pp < 4 and tp * cp * dp > 1:
            break
    ep = draw.choice([n for n in (2, 4) if tp * cp * dp % n == 0])
    flags = [f"--tp {tp} --cp {cp} --dp {dp} --pp {pp} --ep {ep} --zero-stage {draw.randrange(2)}"]
    flags.append(f"--micro-batch-size {draw.choice([1, 2])} --mlp-tiles {draw.choice([1, 1, 2])}")
    flags.append(draw.choice(["", "--sequence-parallel"]))
    flags.append(draw.choice(["", "--checkpoint-activations", "--recompute-granularity selective"]))
    flags.append(draw.choice(["", "--pipeline-schedule zero-bubble"]) if pp > 1 else "")
    check(oracle, draw.choice([*SPARSE_FAMILIES, "deepseek"]), draw.choice(["global", "sequence"]), " ".join(flags))


@slow
@pytest.mark.parametrize("layout", ["--ep 8", "--tp 4 --cp 2 --ep 4 --sequence-parallel --micro-batch-size 1"])
def test_ranks_and_experts_without_tokens(tmp_path, layout):
    """Examples of one repeated token leave most experts idle, and most TP x CP ranks with padding alone."""
    one = np.ones(1, np.int64)
    example = replace(EXAMPLES[0], tokens=one, targets=one, weights=np.ones(1, np.float32), positions=one - 1)
    examples = [replace(example, offsets=np.array([0, 1]), prefixes=one - 1)] * 16
    expected, logged = balanced_steps(tiny_model("mixtral", tmp_path), examples, balance=0.5)
    assert all((counts == 0).sum() == 6 for counts in logged[0][1].values())
    result = run_steps(f"--init-from {tmp_path} --moe-aux-loss-coeff 0.5 {layout}", examples)
    assert_same(result, expected)
    idle = int(logged[0][1][0].argmin())
    assert not result.gradients[f"layers.0.mlp.experts.{idle}.down.weight"].any()


def _logged(run):
    model, objective, found = build_model(run), NextToken(32), []
    loader = Loader(model, objective, lambda indices: [EXAMPLES[index] for index in indices])
    for step in range(2):
        load = loader.load(range(8 * step, 8 * step + 8))
        outcome = train_step(model, objective, load.batches, load.totals, step + 1, 1e-2)
        found.append((model.balancer.metrics(outcome.router_sums), outcome.router_sums))
    return found


@pytest.mark.parametrize("balancing", ["global", pytest.param("sequence", marks=slow)])
def test_the_counts_are_those_of_the_real_routes(oracle, balancing):
    """Neither padding nor recomputation is counted, and TP ranks do not count each other's tokens."""
    flags, _, expected = oracle("mixtral", balancing)
    layout = "--tp 2 --ep 2 --checkpoint-activations --mlp-tiles 2 --micro-batch-size 1"
    for (metrics, sums), (balance, counts) in zip(
        on_ranks(run_of(f"{flags} {layout}"), _logged)[1], expected, strict=False
    ):
        table = torch.stack(list(counts.values())).double()
        assert sums[:, :8].equal(table)
        assert metrics["aux_loss"] == pytest.approx(balance, abs=1e-5)
        assert metrics["expert_load_max"] == pytest.approx(float(table.max() / table.mean()))
        assert metrics["idle_experts"] == (table == 0).sum()


@slow
def test_a_loss_scale_does_not_change_the_auxiliary_gradient(oracle):
    check(oracle, "mixtral", "global", "--ep 2", loss_scale=1024.0)
