"""The planner's collectives: against the counts that real ranks give, and by which way each flag moves them."""

from collections import Counter
from dataclasses import replace
from unittest import mock

import pytest
import torch.distributed as dist

from megalm.data.batch import pack
from megalm.plan.candidate import Candidate, Problem
from megalm.plan.communication import gradient_reduction, layer_collectives, tp_collectives
from megalm.plan.machine import PASSES, find_gpu, machine_of
from megalm.training.objective import NextToken
from megalm.training.step import train_step
from support.fake import LLAMA_8B
from support.training import build_model, on_ranks, random_examples, run_of

H100 = machine_of(find_gpu("H100"), 2, 8)


def candidate_of(run, machine):
    layout = run.settings.layout
    problem = Problem(run.settings, frozenset(), run.config, run.seq_length, machine)
    return Candidate(problem, run.layout, layout.pipeline_schedule, layout.pipeline_layers, 1, layout.zero_stage, None)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--no-tp-comm-overlap", 6),
        ("--tp-comm-chunks 1", 4),
        ("--tp-comm-chunks 4", 1),
        ("--tp-comm-chunks 4 --compile", 1.5),
        ("--seq-length 512", 4),
        ("--seq-length 32768", 1),
    ],
)
def test_on_fast_links_a_layer_exposes_what_no_matmul_covers(flags, expected):
    """tests/distributed/test_overlap.py counts the same on real ranks."""
    machine = replace(H100, latency=0.0, links=dict.fromkeys(PASSES, 1e15))
    candidate = candidate_of(run_of(f"{LLAMA_8B} --tp 8 --sequence-parallel --seq-length 8192 {flags}"), machine)
    with mock.patch("megalm.plan.communication.EXPOSED", 0.0):
        seconds = sum(layer_collectives(candidate, candidate.layer_kinds[0]))
    assert seconds / tp_collectives(candidate)[0] == pytest.approx(expected)


def gradient_traffic(run):
    """How many times, on average, a gradient crosses each link of a large ring."""
    model, elements = build_model(run), Counter()

    def counted(name):
        method = getattr(dist.ProcessGroup, name)
        return lambda group, tensors, *args: (
            elements.update({name: tensors[0].numel()}) or method(group, tensors, *args)
        )

    with mock.patch.multiple(dist.ProcessGroup, reduce=counted("reduce"), allreduce=counted("allreduce")):
        train_step(model, NextToken(run.seq_length), [pack(random_examples(1), model.mesh)], [1.0], 1, 1e-3)
    return (elements["reduce"] + 2 * elements["allreduce"]) / sum(spec.numel for spec in model.specs.values())


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "passes"), [("--dp 4 --zero-stage 2", 1), ("--dp 2 --zero-stage 2", 2)])
def test_deepspeed_moves_what_the_planner_counts(flags, passes):
    pytest.importorskip("deepspeed")
    run = run_of(f"--num-layers 2 --hidden-size 32 --num-attention-heads 4 --vocab-size 211 {flags}")
    assert PASSES[gradient_reduction(candidate_of(run, replace(H100, gpu=False)))] == passes
    assert on_ranks(run, gradient_traffic)[0] == pytest.approx(passes, rel=0.01)


@pytest.mark.slow
def test_overlap_comm_adds_no_traffic(tmp_path):
    pytest.importorskip("deepspeed")
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 2, "overlap_comm": true}}')
    model = "--num-layers 2 --hidden-size 32 --num-attention-heads 4 --vocab-size 211"
    run = run_of(f"{model} --dp 4 --deepspeed-config {tmp_path}/ds.json")
    assert on_ranks(run, gradient_traffic)[0] == pytest.approx(1, rel=0.01)
