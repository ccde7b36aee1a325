"""Frozen models, gathered weights, forward passes, the scalar head, and how much stage 3 holds at once."""

from dataclasses import replace

import pytest
import torch

from benchmarks import zero
from megalm.config.flags import with_flags_set
from megalm.distributed.sharding import WEIGHT
from megalm.tasks.pretrain.task import NextToken
from megalm.training.loader import Loader
from megalm.training.model import Model
from megalm.training.step import forward_only, read_sums, train_step
from megalm.training.task import Loss
from support.models import tiny_model
from support.oracle import canonical, loss_of, reference_steps
from support.training import assemble, build_model, on_ranks, pieces_here, random_examples, run_of

pytest.importorskip("deepspeed")

TINY = "--arch llama --num-layers 8 --hidden-size 16 --num-attention-heads 2 --vocab-size 211"
EXAMPLES = random_examples(8)


def load_for(model, count=8):
    return Loader(model, NextToken(32), lambda indices: [EXAMPLES[index] for index in indices]).load(range(count))


def evaluated(model, count=8):
    objective = NextToken(32)
    sums = forward_only(model, objective, load_for(model, count).batches)
    return objective.metrics(read_sums([sums], objective, model.mesh)[0])["loss"]


def present(model):
    """The share of this rank's matrices that are whole just now."""
    whole = sum(parameter.numel() for parameter in model.backend.module.parameters() if parameter.dim() > 1)
    return whole / sum(spec.numel for spec in model.specs.values() if len(spec.shape) > 1)


def _policy_and_reference(run):
    policy = build_model(run)
    frozen = Model(run.config, run.settings, policy.mesh, frozen=True)
    for piece in frozen.backend.shards():
        whole = torch.load(f"{run.settings.start.init_from}/wholes.pt")[piece.name]
        piece.view.copy_(
            whole[tuple(slice(at, at + n) for at, n in zip(piece.global_offset, piece.view.shape, strict=True))]
        )
    frozen.backend.after_load(0)
    load, losses, shares = load_for(policy), [], []
    for step in (1, 2):
        # With one example, the second replica has only padding.
        losses += [evaluated(frozen), evaluated(frozen, count=1), evaluated(policy)]
        with policy.backend.gathered(), frozen.backend.gathered():
            losses += [evaluated(policy), evaluated(frozen)]
            shares += [present(policy), present(frozen)]
        train_step(policy, NextToken(32), load.batches, load.totals, step, 1e-2)
    return losses, shares, present(frozen), pieces_here(frozen), pieces_here(policy)


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        ("--zero-stage 3 --dp 2 --pp 2", 0),
        ("--zero-stage 2 --dp 2", 1),
        pytest.param("--offload-parameters --offload-optimizer --dp 2 --tp 2", 0, marks=pytest.mark.slow),
        pytest.param("--zero-stage 1 --dp 2 --pp 2", 1, marks=pytest.mark.slow),
    ],
)
def test_a_frozen_model_beside_one_that_trains_and_is_gathered(tmp_path, flags, kept):
    oracle = tiny_model("gpt2", tmp_path)
    torch.save(canonical(oracle), tmp_path / "wholes.pt")
    expected, alone = reference_steps(oracle, EXAMPLES * 2), loss_of(oracle, EXAMPLES[:1]).item()
    run = run_of(f"--init-from {tmp_path} --micro-batch-size 2 {flags}")
    losses, shares, afterwards, frozen, policy = zip(*on_ranks(run, _policy_and_reference), strict=True)
    first = expected.losses[0]
    wanted = [value for loss in expected.losses for value in (first, alone, loss, loss, first)]
    assert losses[0] == pytest.approx(wanted, abs=1e-5)
    assert {share for rank in shares for share in rank} == {1} and set(afterwards) == {kept}
    torch.testing.assert_close(assemble(frozen), {WEIGHT: canonical(oracle)}, rtol=0, atol=0)
    torch.testing.assert_close(assemble(policy)[WEIGHT], expected.weights, rtol=0, atol=1e-5)


def _offloaded_reference(run):
    trained = build_model(run)
    frozen = Model(run.config, with_flags_set(run.settings, offload_parameters=True), trained.mesh, frozen=True)
    frozen.initialise()
    assert {piece.view.dtype for piece in frozen.backend.shards()} == {torch.bfloat16}
    return evaluated(trained), evaluated(frozen), present(frozen)


def test_a_frozen_model_can_wait_on_the_host_without_deepspeed():
    [(loss, frozen_loss, share)] = on_ranks(run_of(f"{TINY} --bf16"), _offloaded_reference)
    assert frozen_loss == loss and share == 0


def _largest_share(run):
    model, shares = build_model(run), []

    def watch(layer, inputs, output):
        shares.append(present(model))
        output[0].register_hook(lambda _: shares.append(present(model)))

    for layer in model.backend.module.layers.values():
        layer.register_forward_hook(watch)
    load = load_for(model)
    for step in (1, 2):
        train_step(model, NextToken(32), load.batches, load.totals, step, 1e-2)
    return max(shares), present(model)


def test_stage_three_holds_a_few_layers_at_a_time_even_in_a_pipeline():
    run = run_of(f"{TINY} --num-layers 16 --zero-stage 3 --pp 2 --dp 2 --micro-batch-size 2")
    for largest, between_steps in on_ranks(run, _largest_share):
        assert 0 < largest < 0.5 and between_steps == 0


class Squares(NextToken):
    def loss(self, head, hidden, batch, scales):
        value = head(hidden).square().sum() * scales[0]
        return Loss(value, dict.fromkeys(self.sums, value))


def _scored(run):
    model = build_model(replace(run, config=replace(run.config, num_labels=3, score_bias=True)))
    load = load_for(model)
    norms = [float(train_step(model, Squares(32), load.batches, load.totals, 1, 1e-2).grad_norm) for _ in range(2)]
    return norms, pieces_here(model)


def test_the_scalar_head_trains_as_on_the_native_back_end():
    layout = f"{TINY} --num-layers 2 --num-attention-heads 4 --tp 2 --cp 2 --sequence-parallel"
    (norms, pieces), (expected_norms, expected) = (
        zip(*on_ranks(run_of(f"{layout} --zero-stage {stage}"), _scored), strict=True) for stage in (3, 1)
    )
    assert norms[0] == pytest.approx(expected_norms[0], rel=1e-5)
    torch.testing.assert_close(assemble(pieces), assemble(expected), rtol=0, atol=1e-5)


@pytest.mark.slow
def test_memory_falls_as_zero_predicts():
    table = zero.run("--num-layers 16 --hidden-size 64 --num-attention-heads 4 --vocab-size 128")
    rows = [line.split("|") for line in table.splitlines()[2 : 2 + len(zero.ROWS)]]
    for row in rows:  # The rest is buckets, of a layer each.
        assert float(row[3]) == pytest.approx(float(row[2]), rel=0.15)
