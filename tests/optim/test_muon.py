"""Muon gives one result on every layout: that of a plain Muon on transformers' model."""

import functools
import itertools
import math
import random
from collections import Counter

import pytest
import torch

from megalm.data.batch import pack
from megalm.optim.muon import owners, update
from megalm.optim.optimizers import MOMENTUM
from megalm.training.model import Model
from megalm.training.objective import NextToken
from megalm.training.step import train_step
from megalm.training.trainer import mesh_for
from support.models import tiny_model
from support.muon import TORCH_COEFFICIENTS, PlainMuon
from support.oracle import reference_steps
from support.training import (
    assemble,
    assert_same,
    build_model,
    on_ranks,
    pieces_here,
    random_examples,
    run_of,
    run_steps,
)

CLIP = 0.25
VARIANTS = {
    **{family: (family, {}) for family in ("gpt2", "llama", "qwen3", "mixtral", "qwen3_moe", "olmoe")},
    "tied": ("llama", dict(tie_word_embeddings=True, num_hidden_layers=5, attention_bias=True, mlp_bias=True)),
    "one-kv": ("llama", dict(num_key_value_heads=1)),
    "thin": ("llama", dict(intermediate_size=5)),  # At TP 4 the last rank has only padding of the MLP.
}
CUBE = "--tp 2 --pp 2 --dp 2 --sequence-parallel --micro-batch-size 1"
TINY = (
    "--optimizer muon --arch llama --num-layers 2 --hidden-size 24 --num-attention-heads 4 --num-query-groups 2 "
    "--ffn-hidden-size 37 --vocab-size 211 "
)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def skip_without_deepspeed(flags):
    if any(word in flags for word in ("deepspeed", "offload", "stage 2", "stage 3")):
        pytest.importorskip("deepspeed")


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    examples = random_examples(32, masks=True)

    @functools.cache
    def reference(variant, **rule):
        folder, (family, changes) = tmp_path_factory.mktemp(variant), VARIANTS[variant]
        optimizer = functools.partial(PlainMuon, **rule)
        expected = reference_steps(tiny_model(family, folder, **changes), examples, clip=CLIP, optimizer_for=optimizer)
        assert min(expected.norms) > CLIP
        return folder, expected

    def compare(variant, flags, device="cpu", **rule):
        skip_without_deepspeed(flags)
        folder, expected = reference(variant, **rule)
        flags = f"--optimizer muon --init-from {folder} --clip-grad {CLIP} {flags}"
        assert_same(run_steps(flags, examples, device=device), expected)

    return compare


@pytest.mark.parametrize(
    ("variant", "flags"),
    [
        ("llama", ""),
        ("llama", "--tp 4 --dp 2"),
        ("llama", "--zero-stage 3 --dp 2"),
        ("mixtral", "--ep 2 --dp 4"),
        slow("mixtral", ""),
        slow("mixtral", "--ep 8"),
        slow("mixtral", "--tp 2 --dp 2 --sequence-parallel"),
        slow("mixtral", "--zero-stage 3 --tp 2 --dp 4"),
        slow("mixtral", "--zero-stage 2 --dp 2 --offload-optimizer"),
        slow("olmoe", "--ep 2 --tp 2 --cp 2 --dp 2 --zero-stage 0"),
        slow("qwen3_moe", f"--ep 2 {CUBE}"),
        slow("qwen3_moe", "--ep 2 --pp 3 --pipeline-layers 1 1 1"),  # The middle stage has no experts.
        slow("gpt2", ""),
        slow("gpt2", "--tp 8 --sequence-parallel"),
        slow("thin", "--tp 4"),
        slow("llama", "--dp 8"),
        slow("llama", "--cp 2 --dp 2 --zero-stage 0"),
        slow("one-kv", "--tp 2 --cp 2 --dp 2 --sequence-parallel"),
        slow("qwen3", f"{CUBE} --pipeline-schedule zero-bubble"),
        slow("tied", f"{CUBE} --pipeline-schedule interleaved --checkpoint-activations"),
        slow("tied", "--pp 3 --dp 2 --pipeline-layers 0 5 0 --micro-batch-size 1"),
    ],
)
def test_layouts(check, variant, flags):
    check(variant, flags)


@pytest.mark.slow
@pytest.mark.parametrize(
    "stage",
    [
        "--deepspeed --zero-stage 0",
        "--deepspeed --zero-stage 1",
        "--zero-stage 2",
        "--zero-stage 3",
        "--zero-stage 1 --offload-optimizer",
        "--zero-stage 2 --offload-optimizer",
        "--zero-stage 3 --offload-optimizer --offload-parameters",
    ],
)
@pytest.mark.parametrize(
    ("variant", "layout"), [("llama", CUBE), ("tied", "--pp 3 --cp 2 --pipeline-layers 0 5 0 --micro-batch-size 2")]
)
def test_deepspeed_stages_and_offload(check, variant, layout, stage):
    check(variant, f"{layout} {stage}")


@pytest.mark.slow
def test_deepspeed_sub_groups(check, tmp_path):
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 3, "sub_group_size": 1000}}')
    check("llama", f"--dp 4 --deepspeed-config {tmp_path}/ds.json")


QUINTIC = (
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "rule"),
    [
        ("--muon-momentum 0.6 --no-muon-nesterov", dict(momentum=0.6, nesterov=False)),
        ("--muon-num-ns-steps 3", dict(coefficients=tuple(TORCH_COEFFICIENTS[:3]))),
        ("--muon-coefficient-type quintic", dict(coefficients=QUINTIC)),
        ("--muon-extra-scale-factor 0.1", dict(scale=lambda rows, columns: 0.1 * max(rows, columns) ** 0.5)),
        ("--muon-scale-mode shape_scaling", dict(scale=lambda rows, columns: max(1, rows / columns) ** 0.5)),
        ("--muon-scale-mode unit_rms_norm", dict(scale=lambda rows, columns: (rows / columns) ** 0.5)),
    ],
)
def test_each_flag(check, flags, rule):
    check("llama", f"--tp 2 {flags}", **rule)


@pytest.mark.gpu
@pytest.mark.parametrize("stage", ["", "--zero-stage 3", "--zero-stage 2 --offload-optimizer"])
@pytest.mark.parametrize(("ranks", "layout"), [(1, ""), (2, "--dp 2"), (2, "--tp 2")])
def test_on_gpus(check, stage, ranks, layout):
    if torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPU(s)")
    check("llama", f"{stage} {layout}", device="cuda")


def states_of_steps(run, loss_scales, round_elements=None):
    """The state before the first step and after each, and the shapes of the batches that this rank orthogonalised."""
    owners.ROUND_ELEMENTS = round_elements or owners.ROUND_ELEMENTS
    batches, newton_schulz = [], update.newton_schulz
    update.newton_schulz = lambda batch, **rest: batches.append(tuple(batch.shape)) or newton_schulz(batch, **rest)
    model = build_model(run)
    states = [pieces_here(model)]
    for step, scale in enumerate(loss_scales, 1):
        batch = pack(random_examples(4, seed=step + 10 * model.mesh.dp.rank), model.mesh)
        train_step(model, NextToken(32), [batch], [200.0], step, 1e-2, scale)
        states.append(pieces_here(model))
    return states, batches, model.backend.optimizer_step()


def run_states(flags, *arguments):
    skip_without_deepspeed(flags)
    states, batches, steps = zip(*on_ranks(run_of(TINY + flags), states_of_steps, *arguments), strict=True)
    return [assemble(pieces) for pieces in zip(*states, strict=True)], batches, steps


@pytest.mark.parametrize(
    "flags",
    [
        "--bf16 --tp 2 --dp 2",
        slow("--bf16"),
        slow("--fp16 --dp 2"),
        slow("--bf16 --dp 2 --zero-stage 2"),
        slow("--bf16 --dp 2 --zero-stage 3"),
    ],
)
def test_16_bit_runs_follow_torchs_muon(flags):
    """torch gets the run's own gradients, which the change in the momentum gives."""
    states, _, _ = run_states(flags, [1.0] * 3)
    for before, after in itertools.pairwise(states):
        for name, momentum in before[MOMENTUM].items():
            weight = before["weight"][name].clone()
            weight.grad = ((after[MOMENTUM][name].double() - 0.95 * momentum.double()) / 0.05).float()
            optimizer = torch.optim.Muon([weight], lr=1e-2, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
            optimizer.state[weight]["momentum_buffer"] = momentum.clone()
            optimizer.step()
            error = (after["weight"][name] - weight).norm() / (weight - before["weight"][name]).norm()
            assert error < 8 * 2**-8, name  # One flipped bf16 rounding of the input grows to a few in the result.


@pytest.mark.parametrize("flags", ["--dp 2", slow("--dp 2 --no-muon-nesterov"), slow("--dp 2 --zero-stage 3")])
def test_an_overflow_changes_nothing(flags):
    (_, before, skipped, after), _, steps = run_states(f"--fp16 {flags}", [1.0, 2.0**40, 1.0])
    torch.testing.assert_close(skipped, before, atol=0, rtol=0)
    assert steps == (2, 2)
    assert not any(torch.equal(after[kind][name], before[kind][name]) for kind in after for name in after[kind])


@pytest.mark.parametrize(
    "flags", ["--tp 2 --dp 2", slow("--tp 2 --dp 2 --zero-stage 0"), slow("--dp 4 --zero-stage 3")]
)
def test_each_matrix_is_orthogonalised_once_in_a_batch_of_its_shape(flags):
    (_, result), batches, _ = run_states(flags, [1.0])
    (_, in_rounds), small_batches, _ = run_states(flags, [1.0], 600)
    for by_rank in (batches, small_batches):
        counts = Counter(tuple(shape) for mine in by_rank for count, *shape in mine for _ in range(count))
        assert counts == {(24, 37): 6, (24, 24): 4, (12, 24): 4}
    assert all(len(mine) == len({batch[1:] for batch in mine}) for mine in batches)
    assert max(map(len, small_batches)) > max(map(len, batches))
    torch.testing.assert_close(in_rounds, result, atol=1e-6, rtol=0)


@pytest.mark.slow
def test_experts_are_shared_out_evenly_among_the_ranks_that_hold_them():
    _, batches, _ = run_states("--num-experts 4 --moe-ffn-hidden-size 9 --ep 2 --dp 4", [1.0])
    assert [[batch for batch in mine if batch[1] == 9] for mine in batches] == [[(6, 9, 24)]] * 4


def step_on_the_meta_device(run):
    model = Model(run.config, run.settings, mesh_for(run, torch.device("meta")))
    batch = pack(random_examples(1), model.mesh)
    return train_step(model, NextToken(32), [batch], [20.0], 1, 1e-2, 1024.0).grad_norm.is_meta


def test_the_host_reads_nothing_in_a_step():
    """The meta device has no numbers, so a read is an error."""
    assert on_ranks(run_of(TINY + "--fp16"), step_on_the_meta_device) == [True]


@pytest.mark.parametrize("seed", range(20))
def test_owners_get_even_work_in_bounded_rounds(seed):
    rng = random.Random(seed)
    kinds = [(rng.randint(1, 12000), rng.randint(1, 12000)) for _ in range(rng.randint(1, 5))]
    shapes, ranks = rng.choices(kinds, k=rng.randint(1, 300)), rng.choice([1, 2, 3, 8, 64, 500])
    assigned = owners.assign_owners(shapes, ranks)
    flops, taken = [0] * ranks, {}
    for shape, owner in zip(shapes, assigned, strict=True):
        flops[owner.rank] += 4 * min(shape) * math.prod(shape) + 2 * min(shape) ** 3
        taken.setdefault(owner, []).append(math.prod(shape))
    assert max(flops) - min(flops) <= max(map(owners.iteration_flops, shapes))
    assert all(len(sizes) == 1 or sum(sizes) <= owners.ROUND_ELEMENTS for sizes in taken.values())
    assert {owner.round for owner in assigned} == set(range(1 + max(owner.round for owner in assigned)))
