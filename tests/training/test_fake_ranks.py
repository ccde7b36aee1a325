"""One rank of a large job, on the meta device: it has no numbers to read, so a wait for the device is an error."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.plan_probe import LiveTensors
from megalm.data.batch import pack
from megalm.distributed.context_parallel import ring
from megalm.tasks.pretrain.data import outline
from megalm.tasks.pretrain.task import NextToken
from megalm.training.model import Model
from megalm.training.start import find_start
from megalm.training.step import train_step
from megalm.training.trainer import mesh_for
from megalm_kernels.attention.dispatch import Settings
from support.fake import LLAMA_8B, row_of
from support.ranks import run_ranks
from support.training import run_of, settings_of


class Audit(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.mixed, self.products, self.reduced, self.largest = set(), set(), set(), 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result, name = operation(*args, **kwargs or {}), str(operation)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor) and leaf.dim()]
        if len({tensor.device for tensor in tensors}) > 1 and not name.startswith("megalm"):
            self.mixed.add(name)
        if name.startswith(("aten.mm", "aten.addmm.")):
            self.products.add(tensors[-1].dtype)
        if "reduce_scatter" in name and tensors[0].dim() == 1:
            self.reduced.add(tensors[0].dtype)
        if isinstance(result, torch.Tensor) and not any(
            result.untyped_storage() is t.untyped_storage() for t in tensors
        ):
            self.largest = max(self.largest, result.numel())
        return result


def become(rank, world):
    dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world)
    new_group = dist.new_group
    dist.new_group = lambda ranks, **_: new_group(ranks)  # The host's group must be fake too.


def two_steps(run, rank):
    become(rank, run.layout.world)
    model = Model(run.config, run.settings, mesh_for(run, torch.device("meta")))
    batches = [pack([row_of(run.seq_length, 3000)], model.mesh)] * 2
    with Audit() as audit:
        for step in (1, 2):
            outcome = train_step(model, NextToken(run.seq_length), batches, [1e6], step, 1e-4)
    assert outcome.grad_norm.is_meta and outcome.sums.is_meta
    return audit.mixed, audit.products, audit.reduced, audit.largest


@pytest.mark.parametrize(
    ("rank", "flags"),
    [
        (0, ""),
        (511, "--pipeline-schedule zero-bubble"),
        pytest.param(4, "--cp-comm-type p2p", marks=pytest.mark.slow),
        (130, "--pipeline-schedule interleaved --checkpoint-activations"),
    ],
)
def test_an_8b_step_on_512_ranks_never_waits_for_the_device(rank, flags):
    layout = "--tp 4 --cp 2 --pp 4 --dp 16 --sequence-parallel --global-batch-size 32 --seq-length 8192 --bf16"
    ((mixed, products, reduced, largest),) = run_ranks(1, two_steps, run_of(f"{LLAMA_8B} {layout} {flags}"), rank)
    assert (mixed, products, reduced) == (set(), {torch.bfloat16}, {torch.float32})
    assert largest <= 4096 * (128256 // 4)  # One block of logits.


class FakeMemory(LiveTensors):
    """DeepSpeed reads the norm and a few flags on the host, and gets harmless values for them."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is torch.ops.aten._local_scalar_dense.default:
            return 1.0 if args[0].is_floating_point() else False if args[0].dtype == torch.bool else 0
        return super().__torch_dispatch__(operation, types, args, kwargs)


def peak_of_a_step(run):
    become(0, run.layout.world)
    mesh = mesh_for(run, torch.device("cpu"))
    batch = pack([row_of(run.seq_length, 200_000)], mesh)
    if mesh.ring.size > 1:  # Working out the ring's calls reads the offsets, which fake tensors would not allow.
        ring.CPU_CALL_TOKENS = run.seq_length  # As on a GPU, no call is split.
        ring.plan(batch.segments, Settings(None, 1.0, 0.0, None, ""), mesh.ring, mesh.device)
    with FakeTensorMode(allow_non_fake_inputs=True), FakeMemory() as memory:
        model, updates = Model(run.config, run.settings, mesh), []
        model.backend.optimizer.register_step_post_hook(lambda *_: updates.append(True))
        train_step(model, NextToken(run.seq_length), [batch] * 2, [1e6], 1, 1e-4)
    assert updates
    return memory.peak


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "length", "gpus", "strategy"),
    [("prolong-512k", 2**19, 8, "Ulysses"), ("llama-8b-1m", 2**20, 32, "Ulysses 8 x ring attention 4")],
)
def test_a_long_recipes_step_fits_an_80_gb_gpu(tmp_path, name, length, gpus, strategy):
    """The estimate counts attention as fused, and the rest as the torch kernels."""
    pytest.importorskip("deepspeed")
    recipe = (Path(__file__).parents[2] / f"configs/{name}.yaml").read_text().splitlines()
    (tmp_path / "run.yaml").write_text(
        "\n".join(line for line in recipe if not line.startswith(("init-", "save", "keep", "export")))
    )
    settings = settings_of(f"--config {tmp_path}/run.yaml {LLAMA_8B} --bf16")
    run = outline(settings, find_start(settings), gpus)
    assert (run.seq_length, run.layout.cp, run.layout.cp_strategy) == (length, gpus, strategy)
    (peak,) = run_ranks(1, peak_of_a_step, run, preload=("deepspeed",), timeout=280)
    print(f"estimated peak: {peak / 1e9:.1f} GB")
    state, layer_inputs = 8.03e9 * 18 / gpus, 32 * length / gpus * 4096 * 2
    assert state + layer_inputs < peak < 72e9
