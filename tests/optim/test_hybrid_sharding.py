"""--zero-group-size gives one process's result, and only one all-reduce of the shards leaves a group in a step."""

import json
import math
import random
from collections import Counter

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from megalm.data.batch import pack
from megalm.distributed.layout import Layout, counterparts, neighbours
from megalm.errors import UserError
from megalm.optim import buckets
from megalm.training.objective import NextToken
from megalm.training.step import train_step
from support.corpora import write_pair
from support.models import tiny_model
from support.muon import PlainMuon
from support.oracle import adamw_for, reference_steps
from support.ranks import run_ranks
from support.training import (
    assemble,
    assert_same,
    build_model,
    pieces_here,
    pretrain,
    random_examples,
    run_each,
    run_of,
)

pytest.importorskip("deepspeed")

slow = pytest.mark.slow
CLIP = 0.25
NATIVE, FIRST, SECOND, THIRD = "--zero-stage 1", "--deepspeed --zero-stage 1", "--zero-stage 2", "--zero-stage 3"
STAGES = [NATIVE, FIRST, SECOND, THIRD]
OFFLOADED = [f"{SECOND} --offload-optimizer", "--offload-optimizer --offload-parameters"]
TINY = "--arch llama --num-layers 4 --hidden-size 32 --num-attention-heads 4 --vocab-size 211 "


def check(folder, layouts, family="llama", optimizer="adam", batch=8, **options):
    examples = random_examples(3 * batch, masks=True)  # Three steps: stage 3 prefetches only once it has a trace.
    model = tiny_model(family, folder)
    rule = PlainMuon if optimizer == "muon" else adamw_for
    expected = reference_steps(model, examples, batch, CLIP, optimizer_for=rule)
    assert min(expected.norms) > CLIP
    common = f"--init-from {folder} --optimizer {optimizer} --clip-grad {CLIP} --global-batch-size {batch}"
    runs = [f"{common} --micro-batch-size 1 {layout}" for layout in layouts]
    for result in run_each(runs, examples, timeout=280, **options).values():
        assert_same(result, expected)


def test_two_groups_of_two(tmp_path):
    check(tmp_path, ["--dp 4 --zero-group-size 2"])


@slow
def test_each_stage_on_eight_ranks_with_gradient_accumulation(tmp_path):
    check(tmp_path, [f"--dp 8 --zero-group-size {size} {stage}" for size in (2, 4) for stage in STAGES], batch=16)


@slow
def test_with_muon_the_other_axes_and_offload(tmp_path):
    """Qwen2 ties its embeddings. AdamW still trains those, and the vectors."""
    layouts = [
        f"{NATIVE} --pp 2 --dp 4 --zero-group-size 2 --pipeline-schedule zero-bubble",
        f"{NATIVE} --tp 4 --dp 2 --zero-group-size 1",
        f"{SECOND} --cp 4 --pp 2 --zero-group-size 2",
        f"{THIRD} --tp 2 --sequence-parallel --cp 2 --dp 2 --zero-group-size 2",
        f"{THIRD} --tp 2 --pp 2 --dp 2 --zero-group-size 1",
        *(f"{stage} --pp 2 --dp 4 --zero-group-size 2" for stage in OFFLOADED),
    ]
    check(tmp_path, layouts, "qwen2", "muon")


@slow
def test_with_muon_and_experts(tmp_path):
    layouts = [
        "--dp 8 --ep 2 --zero-group-size 4",
        "--dp 8 --ep 4 --zero-group-size 2",  # A group holds only half of the experts, which so are not sharded.
        "--tp 2 --dp 4 --ep 2 --zero-group-size 2",
        f"--tp 2 --dp 4 --zero-group-size 2 {THIRD}",
    ]
    check(tmp_path, [f"--moe-router-load-balancing-type none {layout}" for layout in layouts], "mixtral", "muon")


@pytest.mark.gpu
def test_on_gpus(tmp_path):
    if torch.cuda.device_count() < 4:
        pytest.skip("needs 4 GPUs")
    check(tmp_path, [f"--dp 4 --zero-group-size 2 {stage}" for stage in STAGES + OFFLOADED], device="cuda")


@slow
@pytest.mark.parametrize(("precision", "unit", "scale"), [("bf16", 2**-8, 1.0), ("fp16", 2**-11, 1024.0)])
def test_sixteen_bits_follow_fp32(tmp_path, precision, unit, scale):
    """Only in 16 bits does stage 2 start its all-reduces during the backward pass."""
    examples = random_examples(8)
    expected = reference_steps(tiny_model("gpt2", tmp_path), examples, clip=CLIP)
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"overlap_comm": True}}))  # As on a GPU.
    common = f"--init-from {tmp_path} --clip-grad {CLIP} --{precision} --dp 4 --zero-group-size 2 --micro-batch-size 1"
    stages = [*STAGES, *OFFLOADED, f"{SECOND} --deepspeed-config {tmp_path}/ds.json"]
    for flags, result in run_each([f"{common} {stage}" for stage in stages], examples, scale).items():
        error = math.hypot(*((result.gradients[name] - each).norm() for name, each in expected.gradients.items()))
        assert result.losses == pytest.approx(expected.losses, rel=unit), flags
        assert result.norms == pytest.approx(expected.norms, rel=8 * unit) and error < 8 * unit * CLIP, flags


@slow
def test_stage_2_reduces_to_owners_under_overlap_comm(tmp_path):
    """As on a GPU. A group of two all-reduces instead. The small bucket makes the embedding bypass it."""
    zero = {"stage": 2, "overlap_comm": True, "reduce_bucket_size": 4096}
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": zero}))
    flags = f"--dp 4 --deepspeed-config {tmp_path}/ds.json"
    check(tmp_path, [flags, f"{flags} --offload-optimizer"])


def step(model, micro_batches=1, loss_scale=1.0):
    batches = [pack(random_examples(1, seed=model.mesh.dp.rank), model.mesh)] * micro_batches
    return float(train_step(model, NextToken(32), batches, [100.0], 1, 1e-2, loss_scale).grad_norm)


def _overflowing_on_the_last_rank(runs):
    outcomes = []
    for run in runs:
        model = build_model(run)
        scales = (1.0, 2.0**40 if dist.get_rank() == run.layout.world - 1 else 1.0, 1.0)
        outcomes.append([(step(model, 2, scale), pieces_here(model)) for scale in scales])
    return outcomes


@slow
def test_an_overflow_in_one_group_is_skipped_by_all():
    runs = [run_of(f"{TINY} --fp16 --dp 4 --zero-group-size 2 {stage}") for stage in STAGES + OFFLOADED]
    for ranks in zip(*run_ranks(4, _overflowing_on_the_last_rank, runs, preload=("deepspeed",)), strict=True):
        assert all([math.isfinite(norm) for norm, _ in steps] == [True, False, True] for steps in ranks)
        before, skipped, after = (assemble([steps[number][1] for steps in ranks]) for number in range(3))
        torch.testing.assert_close(skipped, before, rtol=0, atol=0)
        assert not any(after["weight"][name].equal(weight) for name, weight in before["weight"].items())


class BytesLeaving(TorchDispatchMode):
    """Counts, by operation, the bytes of every collective that has a rank outside this rank's group of `size`."""

    def __init__(self, size):
        super().__init__()
        self.size = size
        self.counts = Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.namespace == "c10d":
            group = dist.ProcessGroup.unbox(next(value for value in args if isinstance(value, torch.ScriptObject)))
            if len({rank // self.size for rank in dist.get_process_group_ranks(group)}) > 1:
                tensors = args[0] if isinstance(args[0], list) else [args[0]]
                self.counts[operation.__name__] += sum(tensor.nbytes for tensor in tensors)
        return operation(*args, **kwargs or {})


def _traffic(run):
    """The bytes of a step of one micro-batch and of three, and how many of the latter left before the update."""
    model, counted, early = build_model(run), [], []
    update = model.backend.step
    model.backend.step = lambda *arguments: early.append(counted[-1].total()) or update(*arguments)
    for micro_batches in (1, 3):
        with BytesLeaving(run.layout.shards) as leaving:
            counted.append(leaving.counts)
            step(model, micro_batches)
    return counted, early[-1], sum(spec.numel for spec in model.specs.values())


def _traffic_of_each(runs):
    buckets.BUCKET_ELEMENTS = 1 << 12
    return [_traffic(run) for run in runs]


@slow
def test_one_all_reduce_of_the_shards_leaves_a_group_in_a_step():
    runs = [(size, stage, rest) for size, rest in ((2, "--bf16"), (4, "--optimizer muon")) for stage in STAGES]
    model = f"{TINY} --hidden-size 64 --ffn-hidden-size 64"  # The buckets pad each tensor to 64 elements.
    prepared = [run_of(f"{model} --dp 8 --zero-group-size {size} {stage} {rest}") for size, stage, rest in runs]
    by_rank = run_ranks(8, _traffic_of_each, prepared, preload=("deepspeed",), timeout=280)
    for (size, stage, rest), ranks in zip(runs, zip(*by_rank, strict=True), strict=True):
        overlapped = stage in (NATIVE, THIRD) or (stage == SECOND and rest == "--bf16")
        for (one, three), early, parameters in ranks:
            assert one == three and list(one) == ["allreduce_.default"], stage
            assert one.total() == pytest.approx(4 * parameters / size, rel=0.01), stage
            assert early > one.total() / 2 if overlapped else early == 0, stage


@slow
def test_a_checkpoint_is_written_once_by_all_groups_and_loads_on_any_layout(tmp_path):
    data = write_pair(tmp_path / "data", np.random.default_rng(0).integers(0, 20, (40, 30)).tolist())

    def run(name, layout=""):
        flags = f"{TINY} --seq-length 16 --global-batch-size 8 --train-iters 4 --lr 1e-2 --adam-eps 1e-3 --eval-iters 1"
        places = f"--data-path {data} --split 9,1,0 --save {tmp_path}/{name} --metrics-file {tmp_path}/{name}.jsonl"
        lines = pretrain(f"{flags} {places} --log-interval 1 {layout}")
        return [line[key] for line in lines for key in ("loss", "grad_norm", "eval_loss") if key in line]

    def stored_bytes(name):
        files = (tmp_path / name).glob("*/*.safetensors")
        last = max(path.parent for path in files)
        headers = {path: 8 + int.from_bytes(path.read_bytes()[:8], "little") for path in last.glob("*.safetensors")}
        return [path.stat().st_size - header for path, header in headers.items()]

    unbroken = run("unbroken")
    for layout in (f"--dp 4 {THIRD} --zero-group-size 2", "--tp 2", f"--dp 2 {SECOND} --zero-group-size 1"):
        run("moved", f"{layout} --exit-interval 1")
    assert len(unbroken) == 9 and run("moved", "--dp 4 --zero-group-size 2") == pytest.approx(unbroken, abs=1e-5)
    sizes = stored_bytes("moved")
    assert sum(sizes) == sum(stored_bytes("unbroken")) and len(sizes) == 4 and min(sizes) > sum(sizes) / 8


def test_the_two_reductions_cover_each_holder_once_and_shards_stay_together():
    draw = random.Random(0)
    for _ in range(100):
        tp, cp, dp, pp = (draw.choice([1, 2, 3, 4]) for _ in range(4))
        size, ep = (draw.choice([n for n in range(1, m + 1) if m % n == 0]) for m in (cp * dp, tp * cp * dp))
        layout = Layout(tp, cp, dp, pp, ep=ep, zero_group=size)
        for holders, count in ((layout.groups("cp", "dp"), size), (layout.edp_groups(), layout.expert_shards)):
            shards = {rank: ranks for ranks in neighbours(holders, count) for rank in ranks}
            assert all(ranks[0] // (tp * size) == ranks[-1] // (tp * size) for ranks in shards.values())
            for replicas in counterparts(holders, count):
                assert len({shards[rank].index(rank) for rank in replicas}) == 1
                assert tuple(rank for replica in replicas for rank in shards[replica]) in holders


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--dp 4 --cp 2 --num-distributed-optimizer-instances 4", 2),
        ("--dp 4 --use-distributed-optimizer --num-distributed-optimizer-instances 1", 4),
        ("--dp 4 --zero-group-size 3", "does not divide DP 4 x CP 1. Use 1, 2 or 4"),
        ("--dp 4 --num-distributed-optimizer-instances 8", "instances 8 does not divide"),
        ("--dp 4 --zero-group-size 2 --zero-stage 0", "Use --zero-stage 1 or more"),
        ("--dp 4 --zero-group-size 2 --num-distributed-optimizer-instances 4", "Give one of them"),
    ],
)
def test_flags(flags, expected):
    if isinstance(expected, int):
        assert run_of(TINY + flags).layout.shards == expected
    else:
        with pytest.raises(UserError, match=expected):
            run_of(TINY + flags)


@pytest.mark.parametrize(
    ("flags", "zero", "notice"),
    [
        ("--dp 4", {"stage": 3, "mics_shard_size": 2}, None),
        ("--dp 4", {"stage": 3, "mics_shard_size": 3}, "3 does not divide DP 4 x CP 1, so --zero-group-size is 4"),
        ("--dp 4", {"stage": 0, "mics_shard_size": 2}, "does nothing at ZeRO stage 0"),
        ("--dp 8 --num-experts 4 --ep 2 --zero-group-size 4", None, None),
        ("--dp 4 --num-experts 4 --ep 4 --zero-group-size 2", None, None),  # No expert has a second rank.
        ("--dp 8 --num-experts 4 --ep 4 --zero-group-size 4", None, "each of an expert's 2 ranks keeps all"),
        ("--dp 6 --num-experts 4 --ep 2 --zero-group-size 3", None, "each of an expert's 3 ranks keeps all"),
    ],
)
def test_sharding_that_differs_from_the_request_gets_a_notice(tmp_path, flags, zero, notice):
    if zero:
        (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": zero}))
        flags += f" --deepspeed-config {tmp_path}/ds.json"
    run = run_of(f"{TINY} --global-batch-size 24 {flags}")
    notices = [each for each in run.notices if "mics_shard_size" in each or "ZeRO groups" in each]
    assert [notice in each for each in notices] == ([True] if notice else [])
