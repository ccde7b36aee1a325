"""What LoRA saves in memory and work, its initial weights, its dropout, and the reference model that it gives."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from megalm.distributed.lora import dropout_keys
from megalm.distributed.sharding import WEIGHT
from megalm.inference.forward import forward_rows, is_output_rank
from megalm.models.lora import lora_trains
from megalm.models.spec import model_flops
from megalm.training.loader import load_examples
from megalm.training.objective import NextToken
from megalm.training.step import train_step
from megalm.training.task import Task
from support.lora import lora_steps
from support.models import tiny_model
from support.oracle import logits_of
from support.ranks import run_ranks
from support.training import assemble, assert_same, build_model, on_ranks, pieces_here, random_examples, run_of


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    return folder, tiny_model("qwen2", folder)


def step(model, examples):
    objective = NextToken(32)
    load = load_examples(model, objective, examples)
    train_step(model, objective, load.batches, load.totals, 1, 1e-2)


def _work(flags, examples):
    model = build_model(run_of(flags))
    before = assemble([pieces_here(model)])[WEIGHT]
    with FlopCounterMode(display=False, custom_mapping=IN_PLACE) as counter:
        step(model, examples)
    counts = counter.get_flop_counts()["Global"]
    return before, assemble([pieces_here(model)]), sum(n for op, n in counts.items() if "attention" not in str(op))


def _product(_, left, right, *__, **___):
    return 2 * int(np.prod(left)) * right[-1]


aten = torch.ops.aten
IN_PLACE = dict.fromkeys((aten.addmm_, aten.baddbmm_, aten.addbmm_), _product)


def test_frozen_weights_have_no_state_and_no_wgrad(base):
    flags, examples = f"--init-from {base[0]} --lora-rank 2", random_examples(8)
    ((before, after, flops),) = run_ranks(1, _work, flags, examples)
    for name, weight in before.items():
        assert after[WEIGHT][name].equal(weight) != lora_trains(name), name
        assert [name in state for kind, state in after.items() if kind != WEIGHT] == [lora_trains(name)] * 2
        if name.endswith("lora_A"):
            assert 0.8 < weight.abs().max() * weight.shape[1] ** 0.5 <= 1
        assert not (name.endswith("lora_B") and weight.any())
    tokens, scored = sum(len(e.tokens) for e in examples), sum(np.count_nonzero(e.weights) for e in examples)
    config = run_of(flags).config
    counted, full = (model_flops(each, [1] * tokens, scored) for each in (config, replace(config, lora=None)))
    assert 0.9 * counted < flops < 1.1 * counted < 0.85 * full


@pytest.mark.parametrize(
    ("flags", "layout"),
    [
        ("--lora-dropout 0.3", "--tp 2 --micro-batch-size 1"),
        pytest.param("--optimizer muon", "--tp 2 --pp 2 --dp 2 --sequence-parallel", marks=pytest.mark.slow),
        pytest.param("--lora-dropout 0.3", "--compile", marks=[pytest.mark.slow, pytest.mark.timeout(900)]),
    ],
)
def test_new_adapters_and_their_dropout_do_not_depend_on_the_layout(base, flags, layout):
    flags, examples = f"--init-from {base[0]} --lora-rank 4 {flags}", random_examples(24, masks=True)
    alone = lora_steps(flags, examples)
    assert_same(lora_steps(f"{flags} {layout}", examples, timeout=800), alone)
    if "dropout" in flags:
        assert lora_steps(f"{flags} --lora-dropout 0", examples).losses[1:] != pytest.approx(alone.losses[1:], abs=1e-4)


def _dropped(flags):
    """For two steps and the three adapters of Q, K and V: which inputs of 4,096 tokens reach A."""
    passes = build_model(run_of(flags)).backend.module.layers["0"].attention.qkv.adapters.passes
    passes = replace(passes, rank=40, scale=1)
    keys = [dropout_keys(torch.arange(4096), seed) for seed in (1, 2)]
    return torch.cat(
        [passes.start_forward(torch.ones(4096, 40), torch.eye(40).repeat(3, 1), k).wait() for k in keys], 1
    )


def test_dropout_has_its_rate_and_no_correlation(base):
    (kept,) = run_ranks(1, _dropped, f"--init-from {base[0]} --lora-rank 2 --lora-dropout 0.25")
    assert kept.unique().tolist() == pytest.approx([0, 1 / 0.75]) and kept.mean() == pytest.approx(1, abs=0.003)
    for samples in (kept.T, kept[:64]):  # Between channels, adapters and steps; and between tokens.
        correlations = torch.corrcoef(samples) - torch.eye(len(samples))
        assert correlations.abs().max() < 5 / samples.shape[1] ** 0.5


def _reference_log_probs(run, examples):
    task = Task(run, None)
    task.model = build_model(run)
    reference = task.reference_model()
    step(task.model, examples)
    found = [np.concatenate(forward_rows(model, [examples])) for model in (reference, task.model)]
    step(task.model, examples)
    return found if is_output_rank(task.model.mesh) else None, len(list(reference.backend.shards()))


@pytest.mark.parametrize(
    "layout", ["--pp 2", pytest.param("--zero-stage 3 --dp 2 --tp 2 --sequence-parallel", marks=pytest.mark.slow)]
)
def test_the_reference_model_is_the_policy_without_adapters_and_holds_no_weights(base, layout):
    examples = random_examples(8)
    results = on_ranks(run_of(f"--init-from {base[0]} --lora-rank 2 {layout}"), _reference_log_probs, examples)
    with torch.no_grad():
        every = [logits_of(base[1], e).log_softmax(1)[range(len(e.targets)), e.targets] for e in examples]
    expected = np.concatenate([row[e.weights != 0] for row, e in zip(every, examples, strict=True)])
    reference, policy = next(found for found, _ in results if found)
    np.testing.assert_allclose(reference, expected, atol=1e-5)
    assert np.abs(policy - expected).max() > 1e-3 and not any(shards for _, shards in results)
