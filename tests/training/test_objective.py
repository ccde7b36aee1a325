"""Per-sequence log-probabilities, through a loss that is not linear in them, against transformers."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from megalm.distributed.sharding import WEIGHT
from megalm.optim.optimizers import EXP_AVG
from megalm.training.loader import Loader
from megalm.training.objective import Loss, Objective, sequence_log_probs
from megalm.training.step import forward_only, read_sums, train_step
from support.models import tiny_model
from support.oracle import reference_steps
from support.training import Result, assemble, assert_same, build_model, on_ranks, pieces_here, random_examples, run_of

EXAMPLES = [replace(example, marks={"ends": np.array([len(example.tokens) - 1])}) for example in random_examples(16)]


def penalty(log_probs):
    return (log_probs / 100).square()


class Squares(Objective):
    def __init__(self):
        self.sums = {"loss": 1}

    def loss(self, head, hidden, batch, scales):
        loss = penalty(sequence_log_probs(head, hidden, batch, temperature=0.7)).sum()
        return Loss(loss * scales[0], {"loss": loss * (head.mesh.cp.rank == 0)})


def their_loss(model, examples):
    sums = []
    for example in examples:
        log_probs = (model(torch.from_numpy(example.tokens)[None]).logits[0] / 0.7).log_softmax(1)
        sums.append(log_probs[range(len(example.targets)), example.targets][example.weights != 0].sum())
    return penalty(torch.stack(sums)).mean()


def two_steps(run):
    model, objective = build_model(run), Squares()
    loader = Loader(model, objective, lambda indices: [EXAMPLES[index] for index in indices])
    # With one example, a second DP rank has only padding.
    (first,) = read_sums([forward_only(model, objective, loader.load(range(1)).batches)], objective, model.mesh)
    losses, norms, shards = [], [], []
    for step in range(2):
        load = loader.load(range(8 * step, 8 * step + 8))
        outcome = train_step(model, objective, load.batches, load.totals, step + 1, 1e-2)
        losses.append(float(read_sums([outcome.sums], objective, model.mesh)[0]["loss"][0]) / 8)
        norms.append(float(outcome.grad_norm))
        shards.append(pieces_here(model))
    return first["loss"][0], losses, norms, *shards


@pytest.mark.parametrize(
    "layout", ["", "--tp 2 --cp 2 --sequence-parallel --micro-batch-size 4", "--cp 2 --dp 2", "--cp 3"]
)
def test_sequence_log_probs_follow_transformers(tmp_path, layout):
    oracle = tiny_model("llama", tmp_path)
    expected = their_loss(oracle, EXAMPLES[:1]).item()
    alone, losses, norms, first, last = zip(
        *on_ranks(run_of(f"--init-from {tmp_path} {layout}"), two_steps), strict=True
    )
    gradients = {name: moment / 0.1 for name, moment in assemble(first)[EXP_AVG].items()}
    ours = Result(losses[0], norms[0], gradients, assemble(last)[WEIGHT])
    assert_same(ours, reference_steps(oracle, EXAMPLES, loss=their_loss))
    assert alone[0] == pytest.approx(expected, abs=1e-5)
