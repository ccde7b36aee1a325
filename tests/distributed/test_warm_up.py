"""The warm-up must make every NCCL communicator that training needs, and connect every algorithm. gloo stands in."""

import pytest
import torch
import torch.distributed as dist

from megalm.distributed import collectives
from megalm.distributed.warm_up import warm_up
from megalm.training.loader import load_examples
from megalm.training.model import Model
from megalm.training.objective import NextToken
from megalm.training.step import read_sums, train_step
from megalm.training.trainer import mesh_for
from support.training import job_of, on_ranks, random_examples

MODEL = "--arch llama --num-layers 6 --hidden-size 32 --num-attention-heads 4 --vocab-size 211 "
TIED = "--no-untie-embeddings-and-output-weights"


def warmed_and_used(job):
    """The role, the operation and any peer of the calls in the warm-up, and of those in a step."""
    calls, start = [], collectives._start

    def recording_start(operation, group, *tensors):
        calls.append((group.role, operation.__name__))
        return start(operation, group, *tensors)

    def recording(name, function):
        return lambda tensor, peer, group: calls.append((group.group_desc, name, peer)) or function(tensor, peer, group)

    collectives._start = recording_start
    dist.isend, dist.irecv = recording("send", dist.isend), recording("receive", dist.irecv)
    mesh, objective = mesh_for(job, torch.device("cpu")), NextToken(32)
    warm_up(mesh, job.config.tied, circular=job.settings.layout.pipeline_chunks > 1)
    warmed = set(calls)
    calls.clear()
    model = Model(job.config, job.settings, mesh)
    model.initialise()
    load = load_examples(model, objective, random_examples(job.settings.training.global_batch_size))
    read_sums([train_step(model, objective, load.batches, load.totals, 1, 1e-3).sums], objective, mesh)
    return warmed, set(calls)


@pytest.mark.parametrize(
    "flags",
    [
        f"--pp 3 --pipeline-schedule interleaved --global-batch-size 3 --micro-batch-size 1 {TIED}",
        pytest.param("--pp 3", marks=pytest.mark.slow),
        pytest.param("--tp 4 --num-query-groups 2 --dp 2 --sequence-parallel", marks=pytest.mark.slow),
        pytest.param("--tp 2 --cp 2 --dp 2 --zero-stage 0", marks=pytest.mark.slow),
    ],
)
def test_a_step_uses_only_what_was_warmed_up_and_no_idle_group_is(flags):
    for warmed, used in on_ranks(job_of(MODEL + flags), warmed_and_used):
        assert used <= warmed
        assert {call[0] for call in used} == {call[0] for call in warmed}
        assert {call for call in warmed if call[0] == "pp"} <= used
