"""The warm-up must make every NCCL communicator that training needs, and connect every algorithm. gloo stands in."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from megalm.tasks.rl.grpo.parts import Part, exchange
from megalm.training.loader import load_examples
from megalm.training.model import Model
from megalm.training.objective import NextToken
from megalm.training.step import read_sums, train_step
from megalm.training.trainer import mesh_for, warm_up_for
from support.training import on_ranks, random_examples, run_of

MODEL = "--arch llama --num-layers 6 --hidden-size 32 --num-attention-heads 4 --vocab-size 211 "
TIED = "--no-untie-embeddings-and-output-weights"
BALANCED = "--num-experts 4 --moe-aux-loss-coeff 0.01"


class Calls(TorchDispatchMode):
    """Records the group's role, the operation and any peer of each call to a process group, except the hosts'."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.namespace == "c10d":
            at = next(at for at, value in enumerate(args) if isinstance(value, torch.ScriptObject))
            role, name = dist.ProcessGroup.unbox(args[at]).group_desc, operation.__name__
            if role != "host":
                self.seen.add((role, name, args[at + 1] if name.startswith(("send", "recv")) else None))
        return operation(*args, **kwargs or {})


def warmed_and_used(run):
    mesh, objective = mesh_for(run, torch.device("cpu")), NextToken(32)
    with Calls() as warmed:
        warm_up_for(run, mesh)
    with Calls() as used:
        model = Model(run.config, run.settings, mesh)
        model.initialise()
        load = load_examples(model, objective, random_examples(run.settings.training.global_batch_size))
        read_sums([train_step(model, objective, load.batches, load.totals, 1, 1e-3).sums], objective, mesh)
    return warmed.seen, used.seen


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param("--cp 3", marks=pytest.mark.slow),
        f"--pp 3 --pipeline-schedule interleaved --global-batch-size 3 --micro-batch-size 1 {TIED}",
        pytest.param("--tp 2 --pp 2 --dp 2 --optimizer muon", marks=pytest.mark.slow),
        pytest.param("--tp 2 --dp 2 --ep 2 --num-experts 4 --optimizer muon", marks=pytest.mark.slow),
        pytest.param("--tp 2 --dp 4 --zero-group-size 2 --optimizer muon", marks=pytest.mark.slow),
        pytest.param("--dp 8 --ep 2 --num-experts 4 --zero-group-size 4", marks=pytest.mark.slow),
        pytest.param(f"--dp 4 --zero-group-size 2 {BALANCED} --global-batch-size 4", marks=pytest.mark.slow),
        pytest.param("--pp 3", marks=pytest.mark.slow),
        pytest.param("--tp 4 --num-query-groups 2 --dp 2 --sequence-parallel", marks=pytest.mark.slow),
        pytest.param("--tp 2 --cp 2 --dp 2 --zero-stage 0", marks=pytest.mark.slow),
    ],
)
def test_a_step_uses_only_what_was_warmed_up_and_no_idle_group_is(flags):
    for warmed, used in on_ranks(run_of(MODEL + flags), warmed_and_used):
        assert used <= warmed
        assert {call[0] for call in used} == {call[0] for call in warmed}
        assert {call for call in warmed if call[2] is not None} <= used


def warmed_and_used_by_rollouts(run):
    mesh = mesh_for(run, torch.device("cpu"))
    with Calls() as warmed:
        warm_up_for(run, mesh)
    with Calls() as used:
        exchange(mesh, [[], [Part(0, np.array([0]), 3, 1.0)]], {0: np.ones((3, 2))})
    return warmed.seen, used.seen


def test_grpo_also_warms_up_the_exchange_of_completions():
    for warmed, used in on_ranks(replace(run_of(MODEL + "--dp 2"), task="grpo"), warmed_and_used_by_rollouts):
        assert used and used <= warmed
