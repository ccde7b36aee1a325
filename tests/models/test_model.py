import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megalm.data.batch import pack
from megalm.models.rope import Rotary
from megalm.models.spec import model_spec
from megalm.tasks.pretrain.task import NextToken
from megalm.training.step import train_step
from support.models import tiny_model
from support.oracle import logits_of
from support.training import (
    assemble,
    assert_same,
    build_model,
    on_ranks,
    pieces_here,
    random_examples,
    run_of,
    run_steps,
    token_logits,
)

SMALL = "--num-layers 4 --hidden-size 32 --num-attention-heads 4 --vocab-size 211 "


@pytest.mark.parametrize("family", ["gpt2", "neox", "llama"])
def test_logits_are_transformers(tmp_path, family):
    oracle, examples = tiny_model(family, tmp_path), random_examples(3, masks=True)
    (ours,) = on_ranks(run_of(f"--init-from {tmp_path}"), token_logits, examples)
    torch.testing.assert_close(ours, torch.cat([logits_of(oracle, example) for example in examples]), atol=1e-5, rtol=0)


def fresh(run):
    return pieces_here(build_model(run))


def test_fresh_weights_depend_on_seed_and_name_alone():
    model = SMALL + "--hidden-size 520 --num-layers 2 --ffn-hidden-size 601 --vocab-size 1100 "
    one, split, other = (
        assemble(on_ranks(run_of(model + flags), fresh))["weight"] for flags in ("", "--tp 2 --pp 2 --dp 2", "--seed 1")
    )
    torch.testing.assert_close(split, one, atol=0, rtol=0)
    matrices = {name: tensor for name, tensor in one.items() if tensor.dim() == 2}
    corners = [tensor[:8, :8] for tensor in matrices.values()] + [other["embedding.weight"][:8, :8]]
    corners += [one["embedding.weight"][512:520, :8], one["embedding.weight"][:8, 512:520]]
    assert not any(torch.equal(a, b) for a, b in itertools.combinations(corners, 2))
    for name, tensor in matrices.items():
        assert tensor.std() == pytest.approx(0.01 if name.endswith(("out.weight", "down.weight")) else 0.02, rel=0.03)
    assert (one["norm.weight"] == 1).all() and (one["norm.bias"] == 0).all()


@pytest.mark.parametrize("flags", ["--tp 2 --pp 2", "--tp 2 --pp 2 --dp 2 --sequence-parallel"])
def test_copies_stay_bitwise_equal_with_dropout_and_clipping(flags):
    result = run_steps(SMALL + f"--clip-grad 0.1 {flags}", random_examples(48))  # Assembling compares every copy.
    assert min(result.norms) > 0.1 and result.weights["norm.weight"].std() > 0


@pytest.mark.parametrize(
    "change",
    [
        "--checkpoint-activations",
        "--recompute-granularity selective",
        "--pipeline-schedule zero-bubble",
        "--pipeline-schedule interleaved",
    ],
)
def test_dropout_repeats_under_recomputation_and_any_schedule(change):
    flags, examples = SMALL + "--tp 2 --pp 2 --sequence-parallel ", random_examples(16, masks=True)
    assert_same(run_steps(flags + change, examples), run_steps(flags, examples), 1e-6)


def dropped(run):
    """Where the embedding's dropout struck, and attention's seeds, for two micro-batches in each of two steps."""
    model, masks, seeds = build_model(run), [], []
    for layer in model.backend.module.layers.values():
        layer.register_forward_pre_hook(lambda _, inputs: seeds.append(int(inputs[1].dropout_seed)))
    model.backend.module.layers["0"].register_forward_pre_hook(lambda _, inputs: masks.append(inputs[0] == 0))
    for step in (1, 2):
        train_step(model, NextToken(32), [pack(random_examples(1), model.mesh)] * 2, [1.0], step, 0.0)
    return [mask.numpy().tobytes() for mask in masks], seeds


@pytest.mark.parametrize(("flags", "streams"), [("", 2), ("--sequence-parallel", 4)])
def test_dropout_agrees_where_the_stream_is_shared_and_nowhere_else(flags, streams):
    masks, seeds = zip(*on_ranks(run_of(SMALL + f"--tp 2 --dp 2 {flags}"), dropped), strict=True)
    assert (masks[0] == masks[1]) == (streams == 2)
    assert len(set(itertools.chain(*masks))) == 4 * streams
    assert len(set(itertools.chain(*seeds))) == 4 * 4 * 4


def test_rotary_angles_at_half_a_million():
    config = replace(run_of(SMALL + "--arch llama --kv-channels 128").config, rotary_base=128e6)
    positions = np.array([0, 100_001, 524_287])
    cos, sin = Rotary(model_spec(config).layers[0].attention.rope, torch.device("cpu"))(torch.from_numpy(positions))
    angles = positions[:, None].astype(np.longdouble) * np.longdouble(128e6) ** (
        -np.arange(0, 128, 2) / np.longdouble(128)
    )
    assert cos.dtype == torch.float32
    assert np.abs(cos.numpy() - np.cos(angles)).max() < 1e-7 and np.abs(sin.numpy() - np.sin(angles)).max() < 1e-7


class Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.size = max([self.size, *(leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))])
        return result


def largest(run, examples):
    model = build_model(run)
    with Largest() as mode:
        train_step(model, NextToken(run.seq_length), [pack(examples, model.mesh)], [1.0], 1, 0.0)
    return mode.size


def test_neither_the_logits_nor_a_mask_ever_exist_whole():
    examples = random_examples(1, 4096, longest=4096, masks=True)
    run = run_of(SMALL + "--num-layers 1 --vocab-size 4096 --seq-length 4096 --tp 2 --logit-block-size 64 --prefix-lm")
    assert max(on_ranks(run, largest, examples)) <= len(examples[0].tokens) * 4 * 32


def kept(run):
    """The bytes that a forward pass leaves allocated."""
    model = build_model(run)
    batch = pack(random_examples(8), model.mesh)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        output = model.backend.forward(
            model.stages[0], batch.tokens, batch.positions, batch.segments, 0, lambda _, hidden: hidden
        )
    assert output.requires_grad
    return sum(event.nbytes() for event in profile.kineto_results.events() if event.name() == "[memory]")


def test_each_way_to_keep_less_does():
    ways = ("", "--recompute-granularity selective", "--mlp-tiles 4", "--checkpoint-activations")
    plain, selective, tiled, full = (
        on_ranks(run_of(SMALL + f"--arch llama --ffn-hidden-size 112 {way}"), kept)[0] for way in ways
    )
    assert selective < 0.75 * plain and tiled < 0.5 * plain and full < 0.15 * plain
